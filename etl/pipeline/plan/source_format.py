"""The format of a spec's `sources`. It reads each file in its own source's format, and applies that source's rules.

The rest of the pipeline so sees one source, whose columns are those that the rules leave, and `source`.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from typing import Any

import pyarrow as pa
from pydantic import Field

from etl.errors import InputError
from etl.features.ledger import Ledger
from etl.features.state import SourceState
from etl.implicit import IMPLICIT, is_implicit, names_of
from etl.joins.options import SOURCE
from etl.parsing.words import CODES
from etl.pipeline.joins.work import errors_of_block, for_block
from etl.pipeline.plan.bind import PinnedColumns, bound_rules, words_in_rules
from etl.pipeline.plan.number_columns import rule_formats
from etl.pipeline.plan.text_numbers import TextNumbers
from etl.rows.function import RowFunction
from etl.rows.numeric_text import formats_of
from etl.rows.transforms import RowTransforms
from etl.sources.base import BadRecord, Format, Probe, Probing, Request
from etl.sources.common_types import common_types, in_common_form
from etl.sources.file_column import probe_files
from etl.sources.nested import root_of
from etl.sources.schema import SourceSchema, conform, known_types
from etl.sources.selection import no_rows_error
from etl.sources.source_file import SourceFile, files_by_source, without_source
from etl.sources.units import Chunk, Marker, RuledFormat, Unit, read_unit, split_origins
from etl.spec.model import SourceEntry
from etl.spec.problems import Problems
from etl.storage.arrays import to_arrow
from etl.storage.records import schema_from_text


@dataclass(frozen=True)
class Entry:
    """An entry of `sources`, with its format and its function."""

    name: str
    options: SourceEntry = field(repr=False)
    format: Format
    function: RowFunction | None
    problems: Problems
    earlier: SourceState | None
    """What the previous version found, if this source is read as it was then."""

    @property
    def block(self) -> str:
        return f"sources.{self.name}"

    def probed(self, files: list[SourceFile], probing: Probing) -> "ProbedSource":
        earlier, rules = self.earlier or SourceState(), self.options
        codes = {name for name, options in earlier.habits.items() if CODES in options}
        probing = replace(
            probing,
            storage_options=rules.storage_options,
            known=schema_from_text(earlier.columns) if earlier.columns else pa.schema([]),
            mentioned=[*probing.mentioned, *words_in_rules(rules)],
            categorical=probing.categorical and probing.categorical._replace(codes=codes),
            habits=earlier.habits,
        )
        with errors_of_block(self.block):
            probes = probe_files(self.format, files, probing)
            columns = SourceSchema(files, [probe.schema for probe in probes], known_types(probing.known, probes))
            if not columns.names:
                raise no_rows_error(files)
            inputs = schema_from_text(earlier.rule_inputs) if earlier.rule_inputs else None
            text = TextNumbers(self.format, files, probes, probing)
            formats = rule_formats(rules, columns, self.function, text, formats_of(inputs or ()))
        pinned = PinnedColumns({}, None if inputs is None else names_of(inputs))
        transforms = bound_rules(rules, columns, (), self.function, pinned, formats, self.problems)
        if SOURCE in transforms.made and SOURCE not in columns.names:
            self.problems.add((), f"the column `{SOURCE}` holds the source's name, so no rule of it can make one.")
        self.problems.check()
        return ProbedSource(self, files, probes, probing, columns, transforms)


@dataclass(frozen=True)
class _Layout:
    """What reading a source's files needs. Each of their parts carries it."""

    columns: pa.Schema
    """The files' own."""
    rule_inputs: pa.Schema
    made: frozenset[str]

    def fields_behind(self, wanted: pa.Schema) -> dict[str, pa.Field]:
        """What is read from the files to give these columns. A file may have one that planning did not see."""
        own = {field.name: field for field in (*self.columns, *self.rule_inputs)}
        passed = (field for field in wanted if root_of(field.name, self.made) is None)
        fields = {field.name: own.get(field.name, field) for field in (*passed, *self.rule_inputs)}
        # Without a column, rows could not be counted.
        return fields or dict(list(own.items())[:1])


@dataclass(frozen=True)
class ProbedSource:
    """Some files of one source, as its own format sees them."""

    entry: Entry
    files: list[SourceFile]
    probes: list[Probe]
    probing: Probing
    columns: SourceSchema
    transforms: RowTransforms

    @cached_property
    def layout(self) -> _Layout:
        fields = []
        for name in self.columns.names:
            with suppress(InputError):  # files may disagree on a column that is not read
                fields += self.columns.select([name])
        return _Layout(pa.schema(fields), self.transforms.inputs, frozenset({*self.transforms.made, SOURCE}))

    @cached_property
    def offered(self) -> dict[str, pa.DataType]:
        """The columns after the source's rules."""
        own = {field.name: field.type for field in self.layout.columns}
        hidden = {name for name in own if name not in self.layout.made and root_of(name, self.layout.made)}
        return {name: own[name] for name in own if name not in hidden} | self.transforms.made | {SOURCE: pa.string()}

    @property
    def renamed(self) -> dict[str, str]:
        """By column of the files: the name under which `derive` passes it on unchanged."""
        pairs = ((name, text, self.transforms.origins[name]) for name, text in self.entry.options.derive.items())
        return {
            own: name for name, text, origins in pairs for own in origins if text.strip(' "').lower() == own.lower()
        }

    def read_for(self, wanted: pa.Schema) -> pa.Schema:
        """The files' own columns that are read to give these."""
        fields = self.layout.fields_behind(wanted).values()
        return pa.schema(_bare(field) for field in fields if field.name in self.columns.names)


@dataclass(frozen=True, kw_only=True)
class _SourceProbe(Probe):
    source: ProbedSource
    known: pa.Schema


def known_after(known: pa.Schema, probes: Sequence[Probe]) -> pa.Schema:
    """The last version's columns, with the types that they need beside these files."""
    return probes[0].known if probes and isinstance(probes[0], _SourceProbe) else known_types(known, probes)


def probed_sources(probes: Sequence[Probe]) -> dict[str, ProbedSource]:
    """By name. Empty for the probes of any other format."""
    return {probe.source.entry.name: probe.source for probe in probes if isinstance(probe, _SourceProbe)}


class Sources(RuledFormat):
    entries: Mapping[str, Any] = Field(repr=False)
    """Each `Entry`, by name."""
    file_columns: frozenset[str]
    """The columns whose values a feature takes for files."""

    def format_of(self, source: str) -> Format:
        return self.entries[source].format

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        sources = [
            self.entries[name].probed(list(map(without_source, own)), probing)
            for name, own in files_by_source(files).items()
        ]
        earlier = dict(zip(probing.known.names, probing.known.types, strict=True))
        kinds, *columns = common_types([earlier, *(own.offered for own in sources)], self.file_columns)
        known = pa.schema(field.with_type(kinds[field.name]) for field in probing.known)
        probes = {own.entry.name: _probes_of(own, types, known) for own, types in zip(sources, columns, strict=True)}
        return [next(probes[file.source]) for file in files]

    def read_unit(self, unit: Unit, request: Request, marker: Marker | None = None) -> Iterator[Chunk]:
        if not (unit := unit.without_skipped()).ranges:
            return
        file, (layout, _) = unit.ranges[0].file, unit.ranges[0].parts[0].detail
        entry, ruled = self.entries[file.source], set(layout.rule_inputs.names)
        fields = {field.name: field for field in (marker.schema if marker else ())}
        fields |= layout.fields_behind(request.schema)
        passed = set(request.schema.names) - layout.made
        texts = {name for name, field in fields.items() if field.type == pa.string()}
        own_request = replace(
            request,
            schema=pa.schema(_bare(field) for field in fields.values()),
            dictionaries=(request.dictionaries & passed & texts) - ruled,
            storage_options=entry.options.storage_options,
            nested=request.nested | (fields.keys() - passed),
            would_read=lambda name: name not in layout.made and request.would_read(name),
        )
        transforms = RowTransforms.for_inputs(entry.options, layout.rule_inputs, entry.function)
        with errors_of_block(entry.block):
            for chunk in read_unit(entry.format, _own_unit(unit), own_request):
                chunk = marker.add(chunk) if marker else chunk
                ledger, names = Ledger(len(chunk.origins)), chunk.rows.schema.names
                columns = transforms.apply(dict(zip(names, chunk.rows.columns, strict=True)), ledger)
                if SOURCE in request.schema.names:
                    columns[SOURCE] = pa.repeat(entry.name, len(chunk.origins))
                marks = [field for field in chunk.rows.schema if field.name not in fields]
                columns |= {
                    f.name: in_common_form(columns[f.name], f.type) for f in request.schema if f.name in columns
                }
                rows = pa.RecordBatch.from_pydict(columns)
                rows = conform(rows, file, pa.schema([*request.schema, *marks]), request.dictionaries)
                yield _without_dropped(replace(chunk, rows=rows), ledger)


def _probes_of(source: ProbedSource, kinds: Mapping[str, pa.DataType], known: pa.Schema) -> Iterator[Probe]:
    implicit = {field.name for field in source.layout.columns if is_implicit(field)} - source.layout.made
    schema = pa.schema(pa.field(name, kinds[name], metadata=IMPLICIT if name in implicit else None) for name in kinds)
    for probe in source.probes:
        parts = [part._replace(detail=(source.layout, part.detail)) for part in probe.parts]
        hints = {name: for_block(source.entry.block, hint) for name, hint in probe.hints.items()}
        yield _SourceProbe(schema, parts, hints, source=source, known=known)


def _bare(field: pa.Field) -> pa.Field:
    """The field without what rules have noted on it."""
    return field.with_metadata(IMPLICIT) if is_implicit(field) else field.remove_metadata()


def _own_unit(unit: Unit) -> Unit:
    ranges = [
        replace(
            span, file=without_source(span.file), parts=[part._replace(detail=part.detail[1]) for part in span.parts]
        )
        for span in unit.ranges
    ]
    return replace(unit, ranges=ranges)


def _without_dropped(chunk: Chunk, ledger: Ledger) -> Chunk:
    if ledger.kept.all():
        return chunk
    bad = list(chunk.bad)
    for rejection in ledger.rejections:
        numbers, positions = split_origins(chunk.origins[rejection.rows])
        details = rejection.details()
        pairs = zip(positions.tolist(), repeat(details) if isinstance(details, str) else details, strict=False)
        records = (BadRecord(position, rejection.reason, detail) for position, detail in pairs)
        bad += zip(numbers.tolist(), records, strict=True)
    filtered = [(reason, chunk.origins[rows]) for reason, rows in ledger.filtered_rows]
    return Chunk(chunk.rows.filter(to_arrow(ledger.kept)), chunk.origins[ledger.kept], bad, filtered)
