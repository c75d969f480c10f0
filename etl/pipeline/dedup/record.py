"""The record of a version's deduplication: the order of the source's files, and where their signatures are.

A row's place is its file's number in that order and its position, packed as an origin is. A file keeps its rank from
build to build, and new files come last, so that a new row never displaces a stored one unless the spec asks for it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from etl.pipeline.dedup.blocks import BlockFile
from etl.sources.base import Format
from etl.sources.units import POSITION_BITS, split_origins
from etl.storage.records import FileRef, Record

FileKey = tuple[str, str]
"""A source file's split and name."""

# A task holds the verdicts of a span, which has so many bytes of signatures, or up to twice that. The driver holds
# a record of each span, so after `STEADY_SPANS` they grow with the signatures before them, up to `SPAN_ROWS` rows.
SPAN_BYTES, STEADY_SPANS, SPAN_ROWS = 4 << 20, 4096, 1 << 24


class Piece(NamedTuple):
    """The signatures of consecutive rows of one source file."""

    signatures: BlockFile
    start: int
    rows: int
    position: int
    """The first row's position in the source file."""
    size_bytes: int


class Span(Record):
    """A range of places, from `first` to the next span's."""

    first: int
    # Each with the number of its file.
    pieces: tuple[tuple[int, Piece], ...]
    verdicts: BlockFile | None = None
    listed: FileRef | None = None
    # By file number: a digest of which of its rows are dropped, and why.
    digests: dict[int, int] = {}  # noqa: RUF012

    @property
    def rows(self) -> int:
        return sum(piece.rows for _, piece in self.pieces)


class DedupRecord(Record):
    # A digest of all but the signatures that decides the verdicts.
    settings: str
    files: tuple[FileKey, ...]
    uris: tuple[str, ...]
    # Under `sources`: the name of each file's source.
    sources: tuple[str, ...] = ()
    spans: tuple[Span, ...]
    # The places of the survivors of the largest clusters.
    largest: tuple[int, ...] = ()

    def pieces(self) -> dict[FileKey, list[Piece]]:
        found: dict[FileKey, list[Piece]] = {key: [] for key in self.files}
        for number, piece in (pair for span in self.spans for pair in span.pieces):
            found[self.files[number]].append(piece)
        return found

    def digests(self) -> dict[FileKey, int]:
        found = dict.fromkeys(self.files, 0)
        for number, digest in (pair for span in self.spans for pair in span.digests.items()):
            found[self.files[number]] ^= digest
        return found

    def named(self) -> Iterator[FileRef]:
        yield from dict.fromkeys(piece.signatures for span in self.spans for _, piece in span.pieces)
        yield from (span.verdicts for span in self.spans if span.verdicts)

    def for_tasks(self) -> "DedupRecord":
        """A smaller copy of the record, with only what tasks need to drop duplicates."""
        spans = tuple(Span(first=span.first, pieces=(), verdicts=span.verdicts) for span in self.spans)
        return self.model_copy(update={"spans": spans})

    def describe(self, source: Format, place: int) -> str:
        [row], [unit] = self.places(source, np.array([place], np.uint64))
        return f"{self.uris[place >> POSITION_BITS]}, {unit} {row}"

    def places(self, source: Format, places: np.ndarray) -> tuple[np.ndarray, list[str]]:
        """Each row's number in its file, and what that number counts, as the file's own format gives them."""
        numbers, positions = split_origins(places)
        distinct, inverse = np.unique(numbers, return_inverse=True)
        names = np.array([self.sources[number] if self.sources else "" for number in distinct.tolist()])
        rows, units = positions.astype(np.int64), np.empty(len(places), object)
        for name in set(names.tolist()):
            own = (names == name)[inverse]
            rows[own], units[own] = source.format_of(name).places(rows[own])
        return rows, units.tolist()


def cut_spans(files: Sequence[FileKey], pieces: Mapping[FileKey, Sequence[Piece]]) -> list[Span]:
    """Divide the signatures into spans. Adding files changes no earlier span but the last."""
    groups: list[list[tuple[int, Piece]]] = []
    before_bytes = size_bytes = rows = 0
    for number, key in enumerate(files):
        for piece in sorted(pieces.get(key, ()), key=lambda piece: piece.position):
            if not groups or size_bytes >= max(SPAN_BYTES, before_bytes // STEADY_SPANS) or rows >= SPAN_ROWS:
                groups.append([])
                before_bytes, size_bytes, rows = before_bytes + size_bytes, 0, 0
            groups[-1].append((number, piece))
            size_bytes, rows = size_bytes + piece.size_bytes, rows + piece.rows
    return [Span(first=held[0][0] << POSITION_BITS | held[0][1].position, pieces=tuple(held)) for held in groups]
