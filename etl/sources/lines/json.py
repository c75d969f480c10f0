"""JSON Lines and JSON arrays, plain or compressed. Each file is one or the other by its content, not by its name."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import InputError
from etl.sources.base import BadRecord, Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.lines.decoded import BLOCK_BYTES, TextFormat, excerpt
from etl.sources.lines.file import TextFile, split_positions, suffix_of, text_start
from etl.sources.lines.json_fields import FieldNames, Fields, FileSample, field_types, sample_file, scan_fields
from etl.sources.lines.json_records import Parsed, parse_range
from etl.sources.lines.json_types import as_text, column_of, parents_of, type_of, unnest
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

FieldType = Literal["string", "integer", "float", "boolean", "json", "list[string]", "list[integer]", "list[float]"]

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_()}
_TYPES = _SCALARS | {f"list[{name}]": pa.list_(kind) for name, kind in _SCALARS.items()} | {"json": pa.string()}
_NUMBERS = {(0, "integer"), (0, "float")}
_START = re.compile(r'\s*(\[\s*)?\{\s*"')


class Json(TextFormat):
    """JSON Lines or a JSON array of objects, also compressed with gzip, zstd or bzip2."""

    types: dict[str, FieldType] = Field(default_factory=dict)
    """Types in place of those that the values suggest. A record that differs is rejected."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        named = all(suffix_of(file) in ("json", "jsonl", "ndjson") for file in files)
        return named or bool(_START.match(text_start(head)))

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        words = {*probing.mentioned, *probing.known.names}
        sample = partial(self._sample, probing.part_bytes, probing.storage_options, FieldNames(words))
        samples = for_each_file("plan", sample, files, probing)
        found = [sample.fields for sample in samples]
        if not probing.sampled:
            # Without a spec, any field may be read.
            words = words or {"*", *(name for fields in found for name in fields.kinds)}
            found = scan_fields(samples, words - self.types.keys(), probing)
        types = field_types(found, probing.known) | {name: _TYPES[kind] for name, kind in self.types.items()}
        numeric = {name for fields in found for name, kinds in fields.kinds.items() if kinds & _NUMBERS}
        schemas: dict[tuple[str, ...], pa.Schema] = {}
        probes = []
        for file, sampled, fields in zip(files, samples, found, strict=True):
            if (names := tuple(fields.kinds | self.types)) not in schemas:
                schemas[names] = pa.schema((name, types[name]) for name in names)
            hints = _hints(file, fields, numeric - self.types.keys())
            probes.append(Probe(schemas[names], sampled.parts, hints, sampled.encoding.notes))
        return probes

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text = TextFile(file, request.storage_options)
        # As Python objects, records take several times their size in the file.
        block_bytes = min(request.chunk_bytes, BLOCK_BYTES)
        seen, roots = set(request.schema.names), parents_of(request.schema.names)
        for parsed in parse_range(text, parts[0].detail, block_bytes, parts[0].start, parts[-1].stop):
            unnest(parsed.records, roots)
            for name in sorted(set[str]().union(*parsed.records) - seen):
                if request.would_read(name):
                    raise _unplanned_field(file, parsed, name)
                seen.add(name)
            for first in range(0, max(1, len(parsed.records)), request.chunk_rows):
                rows = slice(first, first + request.chunk_rows)
                chunk = Parsed(parsed.records[rows], parsed.positions[rows], [] if first else parsed.bad)
                yield self._records(file, chunk, request)

    def _sample(self, part_bytes: int, options: Options, wanted: FieldNames, file: SourceFile) -> FileSample:
        text = TextFile(file, options)
        # JSON is UTF-8 by its standard, and often all ASCII, so a search for other text would read most corpora twice.
        return sample_file(text, self.find_encoding(text, BLOCK_BYTES), part_bytes, wanted)

    def _records(self, file: SourceFile, parsed: Parsed, request: Request) -> Records:
        columns, wrong_types = {}, dict[int, BadRecord]()
        for name, kind in zip(request.schema.names, request.schema.types, strict=True):
            values = [record.get(name) for record in parsed.records]
            if (column := column_of(values, kind)) is None:
                declared = self.types.get(name)
                for row, value in enumerate(values):
                    if kind == pa.string() and declared != "string":
                        if type(value) not in (dict, list) or declared == "json" or name in request.nested:
                            values[row] = as_text(value)
                            continue
                    elif column_of([value], kind) is not None:
                        continue
                    wanted = declared or ("a single value" if kind == pa.string() else kind)
                    detail = f"`{name}` holds {excerpt(json.dumps(value))}, not {wanted}"
                    wrong_types.setdefault(row, BadRecord(parsed.positions[row], "field of the wrong type", detail))
                    values[row] = None
                column = column_of(values, kind)
            # An all-null field is left out if a Hive partition folder can supply its value.
            if column is not None and (column.null_count < len(column) or f"{name}=" not in file.name):
                columns[name] = column
        rows = pa.RecordBatch.from_pydict(columns or {"": pa.nulls(len(parsed.records))})
        positions = np.array(parsed.positions, np.int64)
        if wrong_types:
            kept = np.delete(np.arange(len(positions)), list(wrong_types))
            rows, positions = rows.take(kept), positions[kept]
        return Records(rows, positions, [*parsed.bad, *wrong_types.values()])


def _hints(file: SourceFile, fields: Fields, numeric: set[str]) -> dict[str, str]:
    return {
        name: f"It is text because {file} holds {json.dumps(text, ensure_ascii=False)} in it. With "
        f"`types: {{{name}: float}}` under `source` such records are rejected."
        for name, text in fields.first_texts.items()
        if name in numeric
    }


def _unplanned_field(file: SourceFile, parsed: Parsed, name: str) -> InputError:
    """The error for a field that a feature reads but the spec does not name, so planning did not look for it."""
    row = next(row for row, record in enumerate(parsed.records) if name in record)
    value, kind = parsed.records[row][name], type_of([record.get(name) for record in parsed.records])
    choice = next((key for key, declared in _TYPES.items() if declared == kind), "json")
    choice = "json" if choice == "string" and type(value) in (dict, list) else choice
    [number], [unit] = split_positions(np.array([parsed.positions[row]]))
    return InputError(
        f"{file}, {unit} {number}: the field `{name}` first appears here, and the spec would read it. "
        f"Declare it under `source`, as in `types: {{{json.dumps(name)}: {json.dumps(choice)}}}`."
    )
