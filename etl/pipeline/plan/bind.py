"""Bind a spec to the source's columns: what is read, what the rules make of it, and each feature's encoder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import pyarrow as pa

from etl.curation.curation import Curation
from etl.features.base import Assets, ColumnsFeature, Encoder
from etl.features.loading import LoadingEncoder
from etl.implicit import ImplicitName, explicit, with_added
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.parsing.amounts import NumberFormat
from etl.parsing.number_formats import NoNumberFormat
from etl.pipeline.dedup.rules import DedupRule
from etl.pipeline.fit.checks import check_names
from etl.pipeline.joins.plan import JoinPlan
from etl.pipeline.joins.visible import JoinRecord
from etl.pipeline.plan.curation import CuratedColumns, bind_curation
from etl.pipeline.plan.deciding_columns import check_deciding_columns
from etl.pipeline.plan.feature_checks import check_combinations, check_id_columns, check_shared, check_weights
from etl.pipeline.plan.joined_columns import JoinedColumns
from etl.pipeline.plan.number_columns import Formats, feature_formats, rule_formats, with_formats
from etl.pipeline.plan.tables import ListedTables
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms, RuleError
from etl.sources.schema import SourceSchema
from etl.spec.model import Spec
from etl.spec.problems import Problems


@dataclass(frozen=True)
class Binding:
    schema: pa.Schema
    """The source columns that are read."""
    transforms: RowTransforms
    encoders: list[Encoder]
    notes: list[str]
    available: list[str]
    """The names of all source columns, and of those that joins offer."""
    curation: Curation
    dedup: tuple[DedupRule, ...]
    joins: JoinPlan | None = None

    def field(self, name: str) -> pa.Field:
        """A column as the features see it: from the rules, from a join or from the source."""
        if name in self.transforms.made:
            return pa.field(name, self.transforms.made[name])
        return (self.joins.joins.schema if self.joins and name in self.joined else self.schema).field(name)

    @property
    def joined(self) -> set[str]:
        """The columns that joins add, and those that the rules make of them."""
        added = set(self.joins.joins.schema.names if self.joins else ())
        return added | {name for name, origins in self.transforms.origins.items() if added & origins}


@dataclass(frozen=True)
class PinnedColumns:
    """The columns that an earlier build chose. A pattern is not expanded again, so a batch keeps its shape."""

    features: Mapping[str, list[str]]
    rules: list[str] | None = None
    feature_formats: Mapping[str, NumberFormat] = field(default_factory=dict)
    """By column of text that a feature read as numbers: their format. New files must agree."""
    rule_formats: Mapping[str, NumberFormat] = field(default_factory=dict)


def bind(
    spec: Spec,
    id_columns: Sequence[str],
    columns: SourceSchema,
    assets: Mapping[str, Assets],
    function: RowFunction | None,
    pinned: PinnedColumns,
    hints: Mapping[str, str],
    problems: Problems,
    text: TextNumbers,
    tables: ListedTables,
    record: JoinRecord | None,
) -> Binding:
    """Bind the spec, or raise SpecError.

    `hints` say why a column has its type. A feature that is not in `assets` has an error in `problems` already.
    """
    with _reported(problems):
        joins = JoinedColumns(tables, columns, text, pinned.rule_formats) if tables.options else None
    columns, text, joined = (joins, joins.text, joins.joined) if joins else (columns, text, [])
    formats = rule_formats(spec, columns, function, text, pinned.rule_formats, joined)
    transforms = bound_rules(spec, columns, joined, function, pinned, formats, problems)
    made, notes = dict(transforms.made), []
    # No pattern of a feature takes the source's name.
    available = [ImplicitName(n) if spec.sources and n == SOURCE else n for n in with_added(columns.names, made)]
    if spec.downsample:
        made[spec.downsample.weight] = pa.float32()

    def select(names: Sequence[str]) -> pa.Schema:
        return pa.schema(
            pa.field(name, made[name]) if name in made else columns.select([name]).field(0) for name in names
        )

    inputs = {}
    for name, feature in spec.features.items():
        try:
            chosen = feature.inputs([name] if spec.downsample and name == spec.downsample.weight else available)
            earlier = set(pinned.features.get(name, chosen))
            # A column that tells how to read a row, such as a clip's `offset`, is taken whenever it first appears.
            gains = earlier <= set(chosen) and not isinstance(feature, ColumnsFeature)
            if name in pinned.features and earlier <= {*available, *made} and not gains:
                if later := [column for column in chosen if column not in pinned.features[name]]:
                    notes.append(f"Feature `{name}` leaves out the new column `{later[0]}` until `update: refit`.")
                chosen = pinned.features[name]
            if name in assets:
                inputs[name] = select(chosen)
        except OptionError as error:
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message}")
    by_feature = feature_formats(spec, inputs, transforms, function, text, pinned.feature_formats)
    encoders = []
    for name, schema in inputs.items():
        feature, formats = spec.features[name], by_feature[name]
        try:
            for column, found in formats.items():
                if isinstance(found, NoNumberFormat):
                    raise OptionError(getattr(feature, "input_key", "column"), f"column `{column}` {found}")
            encoders.append(feature.encoder(name, with_formats(schema, formats), assets[name]))
        except OptionError as error:
            hint = next(
                (hints[column] for column in schema.names if column in hints and f"`{column}`" in error.message), ""
            )
            problems.add(("features", name, error.key), f"feature `{name}`: {error.message} {hint}".rstrip())
    wanted = [name for encoder in encoders for name in encoder.inputs.names]
    wanted += check_deciding_columns(
        spec, available, transforms, joined, lambda name: select([name]).field(0), problems
    )
    from_joins = {*joined, *(name for name, origins in transforms.origins.items() if not origins.isdisjoint(joined))}
    quotable = {n for own in encoders if not spec.features[own.name].traits.categorical for n in own.inputs.names}
    files = {own.name: own.file_inputs for own in encoders if isinstance(own, LoadingEncoder)}
    curation, dedup = bind_curation(spec, CuratedColumns(available, from_joins, select, quotable, files), problems)
    wanted += curation.columns
    problems.check()
    check_combinations(spec, encoders, problems)
    check_weights(spec, encoders, problems)
    check_shared(encoders, problems)
    check_id_columns(id_columns, encoders, problems)
    read = dict.fromkeys([*(name for name in wanted if name not in made), *transforms.inputs.names])
    with _reported(problems):
        plan = joins.plan([name for name in read if name in joined], record) if joins else None
    check_names(spec.checks, encoders, plan.joins.links if plan else (), problems)
    problems.check()
    if plan:
        read = dict.fromkeys([*(name for name in read if name not in joined), *plan.joins.inputs[SOURCE].names])
    notes += plan.notes if plan else ()
    return Binding(columns.select(read), transforms, encoders, notes, explicit(columns.names), curation, dedup, plan)


@contextmanager
def _reported(problems: Problems) -> Iterator[None]:
    try:
        yield
    except RuleError as error:
        problems.add(error.path, str(error))
        problems.check()


def bound_rules(
    spec: Rules,
    columns: SourceSchema,
    joined: Sequence[str],
    function: RowFunction | None,
    pinned: PinnedColumns,
    formats: Formats,
    problems: Problems,
) -> RowTransforms:
    unparsable = {name: found for name, found in formats.items() if isinstance(found, NoNumberFormat)}
    available = columns.names if pinned.rules is None else pinned.rules
    try:
        transforms = RowTransforms(
            spec, available, lambda names: with_formats(columns.select(names), formats), function, joined=joined
        )
    except RuleError as error:
        causes = [f" Column `{name}` {finding}" for name, finding in unparsable.items() if name in error.message]
        problems.add(error.path, str(error) + "".join(causes))
        problems.check()
        raise
    for name, finding in unparsable.items():
        # A function may have made numbers of the column.
        if transforms.made.get(name, pa.string()) == pa.string():
            key = "filter" if spec.filter else "derive" if spec.derive else "downsample"
            problems.add((key,), f"a rule computes with column `{name}`, which {finding}")
    return transforms
