"""The format of a spec's `sources`. It reads each file in its own source's format, and applies that source's rules.

The rest of the pipeline so sees one source, whose columns are those that the rules leave, and `source`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import pyarrow as pa
from pydantic import Field

from etl.features.ledger import Ledger
from etl.implicit import IMPLICIT, is_implicit
from etl.joins.options import SOURCE
from etl.pipeline.joins.work import errors_of_block, for_block
from etl.pipeline.plan.source_entry import ProbedSource, bare
from etl.rows.transforms import RowTransforms
from etl.sources.base import BadRecord, Format, Probe, Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.common_types import common_types, in_common_form
from etl.sources.schema import conform, known_types
from etl.sources.source_file import SourceFile, files_by_source, without_source
from etl.sources.units import Chunk, Marker, RuledFormat, Unit, split_origins
from etl.storage.arrays import to_arrow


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
            schema=pa.schema(bare(field) for field in fields.values()),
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
