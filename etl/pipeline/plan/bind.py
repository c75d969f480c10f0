"""Bind a spec to the source's columns: what is read, what the rules make of it, and each feature's encoder."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import pyarrow as pa

from etl.curation.curation import Curation
from etl.features.base import Assets, ColumnsFeature, Encoder
from etl.features.chunk import no_rows
from etl.features.ids import IdEncoder
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder
from etl.features.protocols import CountsIds, ReservesNames, row_lengths
from etl.implicit import ImplicitName, explicit, with_added
from etl.joins.options import SOURCE
from etl.options import OptionError
from etl.parsing.amounts import NumberFormat
from etl.parsing.number_formats import NoNumberFormat
from etl.pipeline.dedup.rules import DedupRule
from etl.pipeline.finish.pack import documents_column
from etl.pipeline.fit.checks import check_names
from etl.pipeline.joins.plan import JoinPlan
from etl.pipeline.joins.visible import JoinRecord
from etl.pipeline.plan.curation import CuratedColumns, bind_curation
from etl.pipeline.plan.deciding_columns import check_deciding_columns
from etl.pipeline.plan.joined_columns import JoinedColumns
from etl.pipeline.plan.number_columns import Formats, feature_formats, rule_formats, with_formats
from etl.pipeline.plan.tables import ListedTables, words_in_joins
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.rows.expression import column_tokens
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
    """`hints` say why a column has its type. A feature without `assets` has an error that is noted already."""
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
    _check_combinations(spec, encoders, problems)
    _check_weights(spec, encoders, problems)
    _check_shared(encoders, problems)
    _check_id_columns(id_columns, encoders, problems)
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


def mentioned_names(spec: Spec) -> list[str]:
    """Words of the spec that may name columns. If a name occurs in two cases, the later wins."""
    conditions = [*spec.derive.values(), *spec.filter, (spec.downsample and spec.downsample.where) or ""]
    named: list[str] = [
        *spec.map,
        *([spec.quality.column] if spec.quality else ()),
        *(spec.decontaminate.searched if spec.decontaminate else ()),
        *(name for rule in spec.dedup for name in rule.named),
        *(name for _, name in spec.deciding_columns),
        *((spec.function and spec.function.columns) or ()),
    ]
    for feature in spec.features.values():
        named += [*feature.traits.default_columns, *feature.named_columns()]
    return [*words_in_joins(spec), *(word for text in conditions for word in column_tokens(text)), *named]


def words_in_rules(rules: Rules) -> list[str]:
    conditions = [*rules.derive.values(), *rules.filter]
    named = [*rules.map, *((rules.function and rules.function.columns) or ())]
    return [*(word for text in conditions for word in column_tokens(text)), *named]


def _check_weights(spec: Spec, encoders: list[Encoder], problems: Problems) -> None:
    name = spec.downsample and spec.downsample.weight
    if any(column == name for _, column in spec.deciding_columns) or any(
        encoder.name != name and name in encoder.inputs.names for encoder in encoders
    ):
        problems.add(("downsample", "weight"), f"a column is named `{name}` too. Give `weight` another name.")


def _check_shared(encoders: list[Encoder], problems: Problems) -> None:
    first: dict[str | None, tuple[str, object]] = {}
    for encoder in encoders:
        for rule in (rule for rule in encoder.vocabularies if rule.shared):
            limits = replace(rule, name="", grows=True)
            if (other := first.setdefault(rule.shared, (encoder.name, limits)))[1] != limits:
                problems.add(
                    ("features", encoder.name, "shared"),
                    f"feature `{encoder.name}` shares a vocabulary with `{other[0]}`, so it needs the same "
                    "`min_count`, `max_size` and `oov_buckets`.",
                )


def _check_combinations(spec: Spec, encoders: list[Encoder], problems: Problems) -> None:
    for encoder in [encoder for encoder in encoders if encoder.needs.splits_records][1:]:
        problems.add(("features", encoder.name), "only one feature can split records into several rows.")
    for encoder in encoders:
        clash = f"{encoder.name}_length"
        if clash in spec.features and _length_varies(encoder):
            problems.add(
                ("features", clash), f"`{clash}` is the batch key for the lengths of `{encoder.name}`. Rename it."
            )
        packed = spec.pack is not None and spec.pack.feature == encoder.name
        reserved = encoder.reserved_names(packed=packed) if isinstance(encoder, ReservesNames) else []
        for name in [*reserved, documents_column(encoder.name)] if packed else reserved:
            if name in spec.features:
                problems.add(("features", name), f"feature `{encoder.name}` needs the name `{name}`. Rename this one.")
        if spec.pack and not packed and (reason := _why_not_in_packs(encoder, spec.pack.feature)):
            problems.add(("features", encoder.name), reason)
        if spec.bucket and encoder.name in spec.bucket.names and not _length_varies(encoder):
            problems.add(
                ("bucket", spec.bucket.key), f"feature `{encoder.name}` has no length that varies to bucket by."
            )


def _why_not_in_packs(encoder: Encoder, packed: str) -> str | None:
    """A pack holds each document's other features as lists of their stored values, which a batch has as they are."""
    if _length_varies(encoder):
        return f"its length varies, so it cannot go with `pack`. Only `{packed}` may."
    if isinstance(encoder, LoadingEncoder):
        return "images and clips cannot go with `pack`. `bucket` cuts the padding too."
    if isinstance(encoder, IdEncoder) and encoder.one_hot:
        return "one-hot vectors cannot go with `pack`. Use `encoding: id`."
    return None


def _check_id_columns(given: Sequence[str], encoders: list[Encoder], problems: Problems) -> None:
    for encoder in encoders:
        if isinstance(encoder, CountsIds) and encoder.id_column not in given:
            problems.add(
                ("features", encoder.name),
                f"feature `{encoder.name}`: this source does not say what the ids in `{encoder.id_column}` stand for. "
                "`type: copy` keeps them as they are.",
            )


def _length_varies(encoder: Encoder) -> bool:
    prepared = encoder.prepare(no_rows(encoder.inputs), Ledger(0))
    return row_lengths(encoder, prepared.flatten() if encoder.needs.splits_records else prepared) is not None
