"""Edges from text files and from Parquet, in batches, with the records that are no edges set apart."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.graph.edges import EdgeBatch
from etl.sources.base import BadRecord, Part, Request
from etl.sources.edges.columns import NUMBER, EdgeColumns, Layout, named_layout, text_layout
from etl.sources.edges.fields import BLANKS, COMMENT, UNPAIRED, split_lines
from etl.sources.lines.decoded import UTF8, WRONG_ENCODING, transcoded
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet
from etl.sources.schema import plain
from etl.storage.arrays import offsets_of, to_arrow, to_numpy, validity
from etl.storage.filesystems import Options
from etl.vocabulary.values import canonical_text, canonical_type, from_bytes

_BLOCK_BYTES = 512 << 10
_SAMPLE_BYTES, _LONGEST_LINE_BYTES = 64 << 10, 1 << 20
_WEIGHT_KEY = r"""['"]weight['"]\s*:\s*"""


@dataclass(frozen=True)
class ReadEdges:
    edges: EdgeBatch
    bad: list[BadRecord]
    lines: int = 0
    """Of a text file, comments and blank ones included."""
    comments: int = 0


def is_parquet(file: SourceFile, options: Options) -> bool:
    return Parquet.recognises([file], file.read(0, 4, options))


class EdgeFile:
    """One file of edges. `layout` is None if it has none."""

    def __init__(
        self, file: SourceFile, columns: EdgeColumns, weighted: bool | None, options: Options, encoding: str = UTF8
    ) -> None:
        self._file, self._columns, self._options, self._encoding = file, columns, options, encoding
        self._text: TextFile | None = None
        self.layout: Layout | None
        if is_parquet(file, options):
            self._probe = Parquet().probe(file, 0, options)
            self.layout = named_layout(str(file), self._probe.schema.names, columns, weighted)
            self._check_types(self.layout)
        else:
            self._text = TextFile(file, options)
            self.layout = self._text_layout(self._text, weighted)

    def parts(self, part_bytes: int) -> list[Part]:
        if self.layout is None:
            return []
        return self._text.parts(part_bytes) if self._text else self._probe.parts

    def read(self, parts: Sequence[Part]) -> Iterator[ReadEdges]:
        """A bad record's position is its row in a Parquet file, or its line among those of these parts, from 1."""
        assert self.layout is not None
        if self._text is None:
            yield from self._read_parquet(self.layout, parts)
            return
        before, skipped = 0, self.layout.skipped_lines if parts[0].start == 0 else 0
        for block in self._whole_lines(self._text, parts[0].start, parts[-1].stop, _BLOCK_BYTES):
            read = _parse(transcoded(block, self._encoding), self.layout, self._columns.comments, before, skipped)
            before += read.lines
            yield read

    def _text_layout(self, text: TextFile, weighted: bool | None) -> Layout | None:
        sample = b""
        for block in self._whole_lines(text, 0, self._file.size_bytes, _SAMPLE_BYTES):
            sample += transcoded(block, self._encoding)
            # A few lines just after long comments would be a poor sample.
            if sample.count(b"\n") - sum(sample.count(b"\n" + mark.encode()) for mark in self._columns.comments) > 100:
                layout = text_layout(str(self._file), sample.decode(errors="replace"), self._columns, weighted)
                if layout is not None:
                    return layout
            if len(sample) > _LONGEST_LINE_BYTES:
                break
        layout = text_layout(str(self._file), sample.decode(errors="replace"), self._columns, weighted)
        if layout is None and len(sample) > _LONGEST_LINE_BYTES:
            raise InputError(f"{self._file}: the first MiB holds only comments. Is `comments` right for this file?")
        return layout

    def _whole_lines(self, text: TextFile, start: int, stop: int, block_bytes: int) -> Iterator[bytes]:
        """The lines that begin in a range of bytes, several at a time, each with its line feed."""
        # The range's first line is the one after the first line feed from the byte before it on.
        offset, held, seeking = max(0, start - 1), b"", start > 0
        if start == 0 and text.can_be_cut and stop < self._file.size_bytes:
            offset = 3 * (self._file.read(0, 3, self._options) == b"\xef\xbb\xbf")
        for block in text.blocks(block_bytes, offset, stop):
            held += block
            if seeking and (end := held.find(b"\n") + 1):
                offset, held, seeking = offset + end, held[end:], False
            if not seeking:
                if stop < self._file.size_bytes:
                    if offset >= stop:
                        return
                    if end := held.find(b"\n", stop - offset - 1) + 1:
                        yield held[:end]
                        return
                if end := held.rfind(b"\n") + 1:
                    yield held[:end]
                    offset, held = offset + end, held[end:]
            if len(held) > _LONGEST_LINE_BYTES:
                raise InputError(f"{self._file}: a line is longer than 1 MiB. An edge list has one edge a line.")
        if held and not seeking:
            yield held + b"\n"

    def _check_types(self, layout: Layout) -> None:
        for field in map(self._probe.schema.field, (layout.source, layout.target)):
            if canonical_type(plain(field.type)) is None:
                raise InputError(f"{self._file}: column `{field.name}` holds {field.type}, not the names of nodes.")
        if layout.weight is not None:
            field = self._probe.schema.field(layout.weight)
            tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_string)
            if not any(test(plain(field.type)) for test in tests):
                raise InputError(f"{self._file}: column `{field.name}` holds {field.type}, not weights.")

    def _read_parquet(self, layout: Layout, parts: Sequence[Part]) -> Iterator[ReadEdges]:
        fields = [self._probe.schema.field(i) for i in (layout.source, layout.target, layout.weight) if i is not None]
        request = Request(pa.schema(fields), 4 * _BLOCK_BYTES, storage_options=self._options)
        for records in Parquet().read(self._file, parts, request):
            columns = [records.rows.column(field.name).cast(plain(field.type)) for field in fields]
            ends = [pc.fill_null(canonical_text(column).view(pa.binary()), b"") for column in columns[:2]]
            sieve = _Sieve(np.ones(records.rows.num_rows, np.bool_), records.positions)
            yield ReadEdges(sieve.edges(ends[0], ends[1], columns[2] if columns[2:] else None), sieve.bad)


def _parse(block: bytes, layout: Layout, comments: str, before: int, skipped: int) -> ReadEdges:
    data = np.frombuffer(block, np.uint8)
    stops = np.flatnonzero(data == ord("\n"))
    starts_comment = np.zeros(256, np.bool_)
    starts_comment[list(comments.encode())] = True
    wanted = np.array([i for i in (layout.source, layout.target, layout.weight) if i is not None])
    mark = BLANKS if layout.delimiter == "whitespace" else ord(str(layout.delimiter))
    heaps, offsets, widths = split_lines(data, stops, mark, layout.spaces_too, starts_comment, wanted)
    sources, targets, *rest = (from_bytes(heap, own, pa.binary()) for heap, own in zip(heaps, offsets, strict=True))

    def line(row: int) -> str:
        return f"{block[stops[row - 1] + 1 if row else 0 : stops[row]].decode(errors='replace').strip()!r:.120}"

    numbers = np.arange(before + 1, before + len(stops) + 1)
    sieve = _Sieve((widths != 0) & (widths != COMMENT) & (numbers != skipped), numbers)
    sieve.reject(numbers < skipped, "line above the header", line)
    sieve.reject(widths == UNPAIRED, "unpaired quote", line)
    count = len(layout.names)
    sieve.reject(widths > count, "too many fields", lambda row: f"{line(row)} has {widths[row]}, not {count}")
    sieve.reject((widths <= max(layout.source, layout.target)), "missing node", line)
    if layout.has_header:
        names = (layout.names[layout.source].encode(), layout.names[layout.target].encode())
        repeats = pc.and_(pc.equal(sources, names[0]), pc.equal(targets, names[1]))
        sieve.reject(to_numpy(repeats), "repeated header", line)
    weights = rest[0] if rest else None
    if weights is not None and layout.attributes:
        # NetworkX takes an edge without the attribute to weigh 1.
        named = pc.replace_substring_regex(weights, rf"^\{{.*?{_WEIGHT_KEY}(np\.\w+\()?([^,)}}]*).*$", r"\2")
        weights = pc.replace_substring_regex(named, r"^\{.*\}$", "1")
    return ReadEdges(sieve.edges(sources, targets, weights), sieve.bad, len(stops), int((widths == COMMENT).sum()))


class _Sieve:
    """Sets records aside, each for the first reason that applies."""

    def __init__(self, kept: np.ndarray, positions: np.ndarray) -> None:
        self.bad: list[BadRecord] = []
        self._kept, self._positions = kept, positions

    def reject(self, rows: np.ndarray, reason: str, detail: Callable[[int], str]) -> None:
        found = np.flatnonzero(rows & self._kept)
        self.bad += [BadRecord(int(self._positions[row]), reason, detail(row)) for row in found.tolist()]
        self._kept[found] = False

    def edges(self, sources: pa.Array, targets: pa.Array, given: pa.Array | None) -> EdgeBatch:
        """The sound edges, from names as bytes and weights as numbers or text."""
        for names, end in ((sources, "source"), (targets, "target")):
            self.reject(np.diff(offsets_of(names)) == 0, "missing node", lambda _: f"the {end} is empty")  # noqa: B023
            self.reject(_not_utf8(names), WRONG_ENCODING, partial(_undecodable, names))
        weights = None if given is None else self._weights(given)
        self.bad.sort()
        if not self._kept.all():
            sources, targets = (names.filter(to_arrow(self._kept)) for names in (sources, targets))
            weights = None if weights is None else weights[self._kept]
        return EdgeBatch(sources.view(pa.string()), targets.view(pa.string()), weights)

    def _weights(self, given: pa.Array) -> np.ndarray:
        def shown(row: int) -> str:
            value = given[row].as_py()
            return f"{value.decode(errors='replace') if isinstance(value, bytes) else str(value)!r:.80}"

        present = validity(given)
        if pa.types.is_binary(given.type) or pa.types.is_string(given.type):
            present = present & (np.diff(offsets_of(given)) > 0)
            numbers = _parsed(given.view(pa.binary()))
        else:
            numbers = given.cast(pa.float64(), safe=False)
        weights = np.where(validity(numbers), to_numpy(numbers), np.nan)
        self.reject(~present, "missing weight", lambda _: "")
        self.reject(np.isnan(weights), "weight is not a number", shown)
        self.reject(weights < 0, "negative weight", shown)
        self.reject(np.isinf(weights), "infinite weight", shown)
        return weights


def _parsed(texts: pa.Array) -> pa.Array:
    """Numbers, and nulls where the text is none."""
    with suppress(pa.ArrowInvalid):
        return texts.cast(pa.float64())
    sound = pc.match_substring_regex(texts, rf"^({NUMBER}|[+-]?(?i:inf|infinity))$")
    return pc.replace_substring_regex(pc.if_else(sound, texts, None), r"^\+", "").cast(pa.float64())


def _undecodable(names: pa.Array, row: int) -> str:
    return f"{names[row].as_py()!r:.80} is not valid in the file's encoding, and `encoding` names another"


def _not_utf8(names: pa.Array) -> np.ndarray:
    with suppress(pa.ArrowInvalid):
        names.cast(pa.string())
        return np.zeros(len(names), np.bool_)
    return np.array([name.decode(errors="ignore").encode() != name for name in names.to_pylist()])
