"""JSON Lines and JSON arrays, plain or compressed. Each file is one or the other by its content, not by its name."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field
from pydantic_core import from_json

from etl.errors import InputError
from etl.sources.base import BadRecord, Format, Part, Probe, Records, Request
from etl.sources.json_values import as_text, column_of, spread_objects, type_of
from etl.sources.lines import LONGEST_RECORD_BYTES, Lines, TextFile, line_places, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

FieldType = Literal["string", "integer", "float", "boolean", "json", "list[string]", "list[integer]", "list[float]"]

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "float": pa.float64(), "boolean": pa.bool_()}
_TYPES = _SCALARS | {f"list[{name}]": pa.list_(kind) for name, kind in _SCALARS.items()} | {"json": pa.string()}
# Types are learned from a file's start, and from a few places further on.
_SAMPLE_BYTES, _SPOTS, _SPOT_BYTES = 256 << 10, 3, 16 << 10
_START = re.compile(r'\s*(\[\s*)?\{\s*"')
# An array, or objects that are spread over several lines each.
_DOCUMENT = re.compile(r"\s*(\[|\{[ \t\r]*\n\s*\")")
_SPACE = re.compile(r"[ \t\r\n]*")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]|[\udc80-\udcff]")


@dataclass
class _Parsed:
    records: list[dict[str, Any]] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    bad: list[BadRecord] = field(default_factory=list)
    size_bytes: int = 0

    def add(self, value: Any, position: int) -> None:
        if type(value) is dict:
            self.records.append(value)
            self.positions.append(position)
        else:
            self.bad.append(BadRecord(position, "not a JSON object", _excerpt(json.dumps(value))))


class Json(Format):
    """JSON Lines or a JSON array of objects, also compressed with gzip, zstd or bzip2."""

    position_unit: ClassVar[str] = "line"

    types: dict[str, FieldType] = Field(default_factory=dict)
    """Types of fields that a sample of the file would miss or mistake. A record that differs is rejected."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        named = all(suffix_of(file) in ("json", "jsonl", "ndjson") for file in files)
        return named or bool(_START.match(text_start(head)))

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return line_places(positions)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        text = TextFile(file, storage_options)
        document = bool(_DOCUMENT.match(text.head))
        sample = _Parsed()
        for parsed in _values(text, _SAMPLE_BYTES) if document else map(_parse, text.lines(_SAMPLE_BYTES)):
            sample.records += parsed.records
            sample.bad += parsed.bad[:1]
            sample.size_bytes += parsed.size_bytes
            if sample.size_bytes >= _SAMPLE_BYTES:
                break
        if sample.bad and not sample.records:
            first = sample.bad[0]
            raise InputError(
                f"{file}, line {first.position}: {first.reason} ({first.detail}), and no object follows. "
                "Move the file away, or choose the files with a pattern such as `*.jsonl`."
            )
        if text.can_be_cut and not document and sample.size_bytes < file.size_bytes:
            for spot in range(1, _SPOTS + 1):
                start = max(0, file.size_bytes * spot // _SPOTS - _SPOT_BYTES)
                for lines in text.lines_within(4 * _SPOT_BYTES, start, start + _SPOT_BYTES, numbered=False):
                    sample.records += _parse(lines).records
        spread_objects(sample.records, None)
        names = dict.fromkeys([*(name for record in sample.records for name in record), *self.types])
        fields = [
            (name, _TYPES[self.types[name]] if name in self.types else type_of([r.get(name) for r in sample.records]))
            for name in names
        ]
        empty = not sample.records and sample.size_bytes < _SAMPLE_BYTES
        return Probe(pa.schema(fields), [] if empty else text.parts(None if document else part_bytes))

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text = TextFile(file, request.storage_options)
        # As Python objects, records take several times their size in the file.
        block_bytes = min(request.chunk_bytes, 1 << 20)
        if _DOCUMENT.match(text.head):
            batches = _values(text, block_bytes)
        else:
            batches = map(_parse, text.lines_within(block_bytes, parts[0].start, parts[-1].stop))
        harmless = set(request.schema.names)
        roots = {name.partition(".")[0] for name in harmless if "." in name}
        for parsed in batches:
            spread_objects(parsed.records, roots)
            for name in sorted(set[str]().union(*parsed.records) - harmless):
                if request.would_read(name):
                    row = next(row for row, record in enumerate(parsed.records) if name in record)
                    raise self._surprise(file, parsed, row, name, "was in none of the lines that were sampled")
                harmless.add(name)
            for first in range(0, max(1, len(parsed.records)), request.chunk_rows):
                here = slice(first, first + request.chunk_rows)
                some = _Parsed(parsed.records[here], parsed.positions[here], [] if first else parsed.bad)
                yield self._records(file, some, request)

    def _records(self, file: SourceFile, parsed: _Parsed, request: Request) -> Records:
        columns, misfits = {}, dict[int, BadRecord]()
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
                    elif declared is None:
                        raise self._surprise(file, parsed, row, name, f"held {kind} in the lines that were sampled")
                    detail = f"`{name}` holds {_excerpt(json.dumps(value))}, not {declared or 'a single value'}"
                    misfits.setdefault(row, BadRecord(parsed.positions[row], "field of the wrong type", detail))
                    values[row] = None
                column = column_of(values, kind)
            # A field that no record here has may be a partition's.
            if column is not None and (column.null_count < len(column) or f"{name}=" not in file.name):
                columns[name] = column
        rows = pa.RecordBatch.from_pydict(columns or {"": pa.nulls(len(parsed.records))})
        positions = np.array(parsed.positions, np.int64)
        if misfits:
            kept = np.delete(np.arange(len(positions)), list(misfits))
            rows, positions = rows.take(kept), positions[kept]
        return Records(rows, positions, [*parsed.bad, *misfits.values()])

    def _surprise(self, file: SourceFile, parsed: _Parsed, row: int, name: str, finding: str) -> InputError:
        value = parsed.records[row][name]
        kind = type_of([record.get(name) for record in parsed.records])
        choice = next((key for key, own in _TYPES.items() if own == kind), "json")
        choice = "json" if choice == "string" and type(value) in (dict, list) else choice
        [number], [unit] = line_places(np.array([parsed.positions[row]]))
        return InputError(
            f"{file}, {unit} {number}: the field `{name}` {finding}, and here it is {_excerpt(json.dumps(value))}. "
            f"Declare it under `source`, as in `types: {{{json.dumps(name)}: {json.dumps(choice)}}}`. "
            "Records that differ from a declared type are rejected."
        )


def _parse(lines: Lines) -> _Parsed:
    parsed = _Parsed(size_bytes=int(lines.offsets[-1] - lines.offsets[0]) + len(lines.texts[-1]) + 1)
    for line, position in zip(lines.texts, lines.positions.tolist(), strict=True):
        try:
            parsed.add(from_json(line, cache_strings="keys"), position)
        except ValueError as error:
            if line.startswith(codecs.BOM_UTF8):  # of files that were joined
                again = _parse(Lines([line[3:]], np.zeros(1, np.int64), np.array([position])))
                parsed.records += again.records
                parsed.positions += again.positions
                parsed.bad += again.bad
            elif line.strip():
                parsed.bad.append(_malformed(line, position, error))
    return parsed


def _malformed(line: bytes, position: int, error: ValueError) -> BadRecord:
    try:
        shown = line.decode()
    except UnicodeDecodeError as fault:
        return BadRecord(position, "not UTF-8", f"byte {fault.start + 1} of {_excerpt(line.decode(errors='replace'))}")
    return BadRecord(position, "malformed JSON", f"{str(error).replace('line 1 ', '')}: {_excerpt(shown)}")


def _values(text: TextFile, block_bytes: int) -> Iterator[_Parsed]:
    """The items of an array, or objects that follow one another. After a fault there is no telling where the next
    one starts, so it ends the build. A position is an item's first line, or one more than the last item's."""
    blocks, decoder = text.blocks(block_bytes), codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decode = json.JSONDecoder().raw_decode
    held, at, line, position, ended = "", 0, 1, 0, False
    # What may come next, of `[`, `,`, `]`, `v` for a value and `.` for the end.
    allowed, in_array = "[v", False
    parsed = _Parsed()
    while True:
        start = _SPACE.match(held, at).end()  # type: ignore[union-attr]
        line, at, fault = line + held.count("\n", at, start), start, ""
        if at < len(held) and held[at] in "[,]" and held[at] in allowed:
            in_array, allowed = True, {"[": "v]", ",": "v", "]": "."}[held[at]]
            at += 1
            continue
        if at < len(held) and "v" not in allowed:
            expected = "a comma or `]`" if "," in allowed else "the end of the file, after the array"
            raise InputError(f"{text.file}, line {line}: expected {expected}, and found {_excerpt(held[at : at + 40])}")
        if at < len(held):
            try:
                value, end = decode(held, at)
            except json.JSONDecodeError as error:
                fault = f"line {line + held.count(chr(10), at, error.pos)}: not valid JSON ({error.msg})"
                # Unless the fault is in the last token, more text cannot mend it.
                if error.pos < len(held) - 16 and not error.msg.startswith("Unterminated"):
                    raise InputError(f"{text.file}, {fault}.") from None
            except RecursionError:
                raise InputError(f"{text.file}, line {line}: the value is nested too deeply.") from None
            else:
                if end < len(held) - 16 or ended:
                    position = max(line, position + 1)
                    _add_checked(parsed, value, held[at:end], position)
                    line, at, allowed = line + held.count("\n", at, end), end, ",]" if in_array else "v."
                    continue
        if ended and (fault or "." not in allowed):
            raise InputError(f"{text.file}, {fault or f'line {line}: the array is not closed'}. Is the file cut off?")
        if parsed.size_bytes:
            yield parsed
            parsed = _Parsed()
        if ended:
            return
        if len(held) - at > LONGEST_RECORD_BYTES:
            raise InputError(f"{text.file}, line {line}: a record is larger than {LONGEST_RECORD_BYTES >> 20} MiB.")
        # What is held at least doubles, so that a long record is parsed only a few times.
        more = [held[at:]]
        while not ended and sum(map(len, more[1:])) <= len(more[0]):
            block = next(blocks, None)
            ended = block is None
            more.append(decoder.decode(block or b"", final=ended))
        held, at = "".join(more), 0


def _add_checked(parsed: _Parsed, value: Any, source: str, position: int) -> None:
    """Python's parser lets half a surrogate pair through, which no Arrow string can hold."""
    parsed.size_bytes += len(source)
    if _SURROGATE.search(source):
        data = source.encode(errors="surrogateescape")
        try:
            from_json(data)
        except ValueError as error:
            parsed.bad.append(_malformed(data, position, error))
            return
    parsed.add(value, position)


def _excerpt(text: str) -> str:
    text = text.strip().encode(errors="replace").decode()
    return text if len(text) <= 120 else f"{text[:120]}..."
