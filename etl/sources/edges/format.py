"""Edge lists, read by the CSV and Parquet readers. `steps.walks` makes walks of the edges."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Annotated, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import InputError, listed
from etl.options import Count, OptionError, Options, Real
from etl.sources.base import BadRecord, Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.csv.blocks import Span, blocks_of
from etl.sources.edges.columns import EdgeColumns, Layout, bad_edge, named_layout, text_layout
from etl.sources.edges.values import SCHEMA, check_types, edge_records
from etl.sources.lines.decoded import Encoding, TextFormat, decoded_lines
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.lines.ranges import ByteRange, scan_ranges
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet
from etl.sources.range_file import fetch
from etl.storage.filesystems import Options as StorageOptions

Bias = Annotated[Real, Field(ge=1e-100, le=1e100)]
Share = Annotated[Real, Field(ge=0, lt=1)]

# The reason of the `BadRecord` by which a comment line is reported. Such a record is counted, and not rejected.
COMMENT = "comment lines"
# Marks a position as a row of a Parquet file, since one source may have text files too.
_ROW = 1 << 38


class Walks(Options):
    length: Annotated[Count, Field(ge=2, le=1 << 16)] = 80
    """Nodes in a walk, the first included."""
    per_node: Count = 10
    """Walks that start at each node."""
    p: Bias = 1.0
    """The return parameter: the step back to the previous node is weighted by 1/p."""
    q: Bias = 1.0
    """The in-out parameter: a step to a node that is no neighbour of the previous one is weighted by 1/q."""
    directed: bool = False
    """Whether an edge leads only from its source to its target."""
    weighted: bool | None = None
    """Whether to use weights. By default they are used if the files clearly have them."""
    duplicates: Literal["max", "sum"] = "max"
    """An edge listed several times becomes one, with the largest of its weights or their sum. No weight counts as 1."""
    self_loops: Literal["keep", "drop"] = "keep"
    """What becomes of an edge from a node to itself. The node stays either way."""


class Holdout(Options):
    """Edges that no walk takes, for link prediction. Their splits hold a `pair` of nodes and a `label`."""

    validation: Share = 0.0
    """The share of the edges that is drawn for this split. One that is a node's last is walked all the same."""
    test: Share = 0.0
    """The share of the edges that is drawn for the split `test`."""
    negatives: Annotated[Real, Field(ge=0, le=10_000)] = 1.0
    """For each held-out edge, so many random pairs of nodes that have no edge."""

    @model_validator(mode="after")
    def _leaves_edges(self) -> Self:
        if not 0 < self.validation + self.test < 1:
            raise ValueError("`validation` and `test` must add up to more than 0 and less than 1, as in `test: 0.1`")
        return self

    @property
    def shares(self) -> dict[str, float]:
        return {split: share for split, share in (("validation", self.validation), ("test", self.test)) if share}


class Edges(EdgeColumns, TextFormat):
    """A graph as text or Parquet with one edge a record. The rows of the dataset are walks, in the column `walk`."""

    walks: Walks = Walks()
    """The graph's kind, and how it is walked."""
    holdout: Holdout | None = None

    @model_validator(mode="after")
    def _weights_wanted(self) -> Self:
        if self.weight_column is not None and self.walks.weighted is False:
            raise OptionError("weight_column", "it would be ignored, since `walks` has `weighted: false`.")
        return self

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return all(suffix_of(file) in ("edgelist", "edges", "edg") for file in files)

    def select(self, files: list[SourceFile], storage_options: StorageOptions) -> list[SourceFile]:
        if others := sorted({file.split for file in files} - {"train"}):
            raise InputError(
                f"A graph has one source, and this one also has {listed(others)}. List only the edges to be walked; "
                "`holdout` can then set some of them aside, and `split` can divide the walks."
            )
        return files

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions & (_ROW - 1), np.where(positions & _ROW, "row", "line").tolist()

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        options = probing.storage_options
        binary = for_each_file("plan", partial(_is_parquet, options), files, probing)
        texts = [file for file, is_binary in zip(files, binary, strict=True) if not is_binary]
        encodings = dict(zip((file.uri for file in texts), self.find_encodings(texts, probing), strict=True))
        probes = for_each_file("plan", partial(self._probe, encodings, probing.part_bytes, options), files, probing)
        weighted = {len(probe.schema) > 2: file for file, probe in zip(files, probes, strict=True) if probe.parts}
        if len(weighted) > 1:
            raise InputError(
                f"{weighted[True]} has weights and {weighted[False]} has none. Give both weights, or set "
                "`weighted: false` under `walks`."
            )
        return _cut_at_lines(files, probes, probing)

    def _probe(
        self, encodings: dict[str, Encoding], part_bytes: int, options: StorageOptions, file: SourceFile
    ) -> Probe:
        """A part's detail is the layout, and then the Parquet columns to read or the number of the first line."""
        layout: Layout | None
        if (encoding := encodings.get(file.uri)) is None:
            probe = Parquet().probe(file, part_bytes, options)
            layout = named_layout(str(file), probe.schema.names, self, self.walks.weighted)
            columns = pa.schema(map(probe.schema.field, layout.indexes))
            check_types(file, columns)
            parts, notes = [part._replace(detail=(layout, columns)) for part in probe.parts], {}
        else:
            text, notes = TextFile(_EdgeList(**vars(file)), options), encoding.notes
            layout = text_layout(text, encoding.name, self, self.walks.weighted)
            parts = [part._replace(detail=(layout, 1)) for part in text.parts(part_bytes)] if layout else []
        return Probe(pa.schema(list(SCHEMA)[: len(layout.indexes) if layout and parts else 2]), parts, notes=notes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        layout, detail = parts[0].detail
        if (dialect := layout.dialect) is None:
            for records in Parquet().read(file, parts, replace(request, schema=detail)):
                yield edge_records(records.rows.select(detail.names).columns, records.positions | _ROW, [], layout)
            return
        text = TextFile(_EdgeList(**vars(file)), request.storage_options)
        span = Span(parts[0].start, parts[-1].stop, detail)
        comment = re.compile(f"\n{dialect.comment_pattern}".encode() if self.comments else b"(?!)")
        if span.start == 0 and dialect.header_end > 1:
            above = [
                bad_edge(line, COMMENT if comment.match(f"\n{line.text}".encode()) else "line above the header")
                for line in islice(decoded_lines(text, dialect.encoding), dialect.header_end - 1)
                if line.text.replace(dialect.delimiter, "").strip()
            ]
            yield Records(pa.RecordBatch.from_pylist([], request.schema), np.zeros(0, np.int64), above)
        for block in blocks_of(text, dialect, span, layout.indexes, request.chunk_bytes):
            comments = [BadRecord(block.end_line - 1, COMMENT, "") for _ in comment.finditer(b"\n" + block.text)]
            yield edge_records(block.columns, block.lines, [*block.bad, *comments], layout)


def _is_parquet(options: StorageOptions, file: SourceFile) -> bool:
    return Parquet.recognises([file], file.read(0, 4, options))


class _EdgeList(SourceFile):
    def check_line(self, size_bytes: int) -> None:
        if size_bytes > 1 << 20:
            raise InputError(f"{self}: a line is longer than 1 MiB. An edge list has one edge a line.")


def _cut_at_lines(files: Sequence[SourceFile], probes: list[Probe], probing: Probing) -> list[Probe]:
    """Move the cuts between the parts of text files to line ends, and number the lines.

    Counting line feeds is all the scan that edges need, since an edge is one line and its types are known.
    """
    ranges = {
        number: [ByteRange(files[number], part.start, part.stop) for part in probe.parts[:-1]]
        for number, probe in enumerate(probes)
        if probe.parts[1:] and probe.parts[0].detail[0].dialect
    }
    count = partial(_line_feeds, probing.storage_options)
    counts = iter(scan_ranges("count lines", [(span, count) for spans in ranges.values() for span in spans], probing))
    for number, spans in ranges.items():
        layout, line, cuts = probes[number].parts[0].detail[0], 1, [(0, 1)]
        for lines, offset in islice(counts, len(spans)):
            line += lines
            if lines and line > layout.dialect.header_end:
                cuts.append((offset, line))
        pairs = pairwise([*cuts, (files[number].size_bytes, 0)])
        parts = [Part(start, stop, stop - start, detail=(layout, first)) for (start, first), (stop, _) in pairs]
        probes[number] = replace(probes[number], parts=parts)
    return probes


def _line_feeds(options: StorageOptions, span: ByteRange) -> tuple[int, int]:
    """The number of line feeds in a range, and the offset after the last."""
    data = fetch(span.file, span.start, span.stop - span.start, options)
    return data.count(b"\n"), span.start + data.rfind(b"\n") + 1
