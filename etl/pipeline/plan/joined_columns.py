"""Bind the joins while planning, so that the rules and the features can take joined columns for the source's own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from etl.implicit import with_added
from etl.joins.bound import BoundJoins
from etl.joins.joiner import JoinState
from etl.joins.names import late_columns
from etl.joins.options import SOURCE
from etl.joins.tables import RawColumns
from etl.joins.times import text_times
from etl.parsing.amounts import NumberFormat
from etl.parsing.number_formats import Examples
from etl.parsing.times import NO_TIME
from etl.pipeline.joins.plan import JoinPlan
from etl.pipeline.joins.visible import JoinRecord, layout_of
from etl.pipeline.joins.work import block_of_table, for_block
from etl.pipeline.plan.forgotten_times import check_forgotten_times, check_whole_days
from etl.pipeline.plan.number_columns import rule_formats, with_formats
from etl.pipeline.plan.probe_findings import merged_parse_options, notes_on
from etl.pipeline.plan.table_changes import definitions_of
from etl.pipeline.plan.tables import ListedTable, ListedTables
from etl.pipeline.plan.text_numbers import Columns, TextNumbers
from etl.rows.expression import column_tokens
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import RowTransforms
from etl.sources.base import Probing
from etl.sources.schema import SourceSchema
from etl.sources.selection import no_rows_error


class JoinedColumns(SourceSchema):
    """The source's columns, and then those that joins and aggregates offer. Raises RuleError."""

    def __init__(
        self, tables: ListedTables, source: SourceSchema, text: TextNumbers, formats: Mapping[str, NumberFormat]
    ) -> None:
        assert tables.options is not None
        self._tables, self._options, self._source, self._probing = tables, tables.options, source, text.probing
        self._texts, self._raw = {SOURCE: text}, {SOURCE: _raw(source, tables.tables[SOURCE].function, text, formats)}
        for table in (table for table in tables.joined if table.name != SOURCE):
            if not (columns := table.columns(self._probing)).names:
                raise no_rows_error(table.files)
            probes, probing = table.probes(self._probing), table.probing(self._probing)
            self._texts[table.name] = TextNumbers(table.reading.format, table.files, probes, probing)
            self._raw[table.name] = _raw(columns, table.function, self._texts[table.name], {})
        self._offered = BoundJoins(self._options, self._raw, None)
        check_forgotten_times(self._options, self._raw)
        check_whole_days(self._options, self._offered)
        self.joined = self._offered.names
        self.text: TextNumbers = _JoinedText(text.source, text.files, text.probes, text.probing, self)

    @property
    def names(self) -> list[str]:
        return with_added(self._source.names, self.joined)

    def select(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema(
            self._offered.field(name) if name in self.joined else self._source.select([name]).field(0) for name in names
        )

    def plan(self, wanted: Collection[str], earlier: JoinRecord | None) -> JoinPlan:
        """The plan for computing the `wanted` joined columns. `earlier` is the record of the previous version."""
        options, filters, probing = self._options, self._tables.filters, self._probing
        served = BoundJoins(options, self._raw, wanted)
        if served.scale and served.scale.unit == "us" and served.scale.zoned is None:
            options = options.model_copy(update={"zoned": self._first_time_has_zone(served)})
            served = BoundJoins(options, self._raw, wanted)
        tables = [self._tables.tables[name] for name in served.tables]
        others = [(table, served.tables[table.name].inputs) for table in tables if table.name != SOURCE]
        state = JoinState.of(
            served,
            missing={table.name: _missing(table, inputs) for table, inputs in others},
            habits={
                table.name: merged_parse_options(inputs.names, table.probes(probing), {}) for table, inputs in others
            },
        )
        # `transform` keeps every row, and so must not ask for the columns that only filters read.
        filtering = options.model_copy(update={"source": options.source.model_copy(update={"filter": filters})})
        built = BoundJoins(filtering, self._raw, wanted) if filters else served
        present = {(file.split, file.name) for file in self._tables.tables[SOURCE].files}
        return JoinPlan(
            definitions_of(self._tables, JoinState.of(built)),
            state.model_dump(mode="json"),
            {table.name: table.units(probing, served.tables[table.name]) for table in tables},
            earlier.of_files(present) if earlier and earlier.layout == layout_of(built) else None,
            list(dict.fromkeys(note for table, inputs in others for note in _notes(table, inputs, probing))),
        )

    def examples(self, columns: Columns, *, whole: bool) -> dict[str, Examples]:
        """The texts of a joined column are looked for in its table. No rule that needs a joined column runs here."""
        late, found = {*self.joined, *late_columns(columns.rules, self.joined)}, {}
        filters = tuple(text for text in columns.rules.filter if late.isdisjoint(column_tokens(text)))
        wanted = {SOURCE: replace(columns, rules=columns.rules.model_copy(update={"filter": filters}))}
        for name in columns.names:
            table, column = self._offered.origin(name) if name in self.joined else (SOURCE, name)
            if column is None:
                found[name] = Examples()
                continue
            look = wanted[SOURCE] if name not in self.joined else self._in_table(table, columns.vectors)
            text = self._texts[table]
            found[name] = (text.scan if whole else text.sample)(replace(look, names=[column]))[column]
        return found

    def _in_table(self, name: str, vectors: bool) -> Columns:
        table, function = self._offered.tables[name], self._tables.tables[name].function
        return Columns([], vectors, table.inputs, table.rules, table.transforms.inputs, function)

    def _first_time_has_zone(self, joins: BoundJoins) -> bool | None:
        """Where all times are text, the first of them says whether they have zones."""
        definitions = definitions_of(self._tables, JoinState.of(joins))
        for name, table in joins.tables.items():
            time = (self._options.source if name == SOURCE else self._options.tables[name]).time
            for unit in self._tables.tables[name].units(self._probing, table).units if time else ():
                for _, columns, _, _ in definitions.chunks(table, unit):
                    micros, zoned = text_times(columns[time or ""].cast(pa.string()))
                    if (micros != NO_TIME).any():
                        return bool(zoned[(micros != NO_TIME).argmax()])
        return None


@dataclass(frozen=True)
class _JoinedText(TextNumbers):
    columns: JoinedColumns

    def sample(self, columns: Columns) -> dict[str, Examples]:
        return self.columns.examples(columns, whole=False)

    def scan(self, columns: Columns) -> dict[str, Examples]:
        return self.columns.examples(columns, whole=True)


def _raw(
    columns: SourceSchema, function: RowFunction | None, text: TextNumbers, earlier: Mapping[str, NumberFormat]
) -> RawColumns:
    def bind(rules: Rules) -> RowTransforms:
        formats = rule_formats(rules, columns, function, text, earlier)
        return RowTransforms(rules, columns.names, lambda names: with_formats(columns.select(names), formats), function)

    return RawColumns(columns.names, columns.select, bind)


def _missing(table: ListedTable, inputs: pa.Schema) -> dict[str, tuple[str, ...]]:
    return {field.name: texts for field in inputs if (texts := table.reading.format.missing_values(field))}


def _notes(table: ListedTable, inputs: pa.Schema, probing: Probing) -> Iterator[str]:
    block = block_of_table(table.name)
    notes = (for_block(block, note) for note in notes_on(inputs.names, table.probes(probing)))
    return (f"In `{table.name}`: {note}" for note in notes)
