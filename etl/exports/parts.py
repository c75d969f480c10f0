"""Which stored rows go into which file, and how a task reads them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import pyarrow as pa

from etl.errors import DatasetError
from etl.storage.manifest import Shard, Span
from etl.storage.shard import parse_block, parse_index
from etl.storage.store import Store

_REQUEST_BYTES = 8 << 20


class Piece(NamedTuple):
    """Consecutive rows of a shard."""

    shard: Shard
    start: int
    stop: int


class Group(NamedTuple):
    """Shards whose rows may share a file."""

    folder: str
    shards: list[Shard]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)


@dataclass(frozen=True)
class Part:
    """The rows of one file, and one task."""

    folder: str
    number: int
    """Within its folder."""
    serial: int
    """Within its split."""
    pieces: tuple[Piece, ...]

    @property
    def split(self) -> str:
        return self.pieces[0].shard.split

    @property
    def rows(self) -> int:
        return sum(piece.stop - piece.start for piece in self.pieces)

    def key(self, row: int) -> str:
        """A name for a row of its file, which no other in the split has."""
        return f"{self.serial:05}_{row:07}"


def by_bucket(shards: Sequence[Shard]) -> list[list[Shard]]:
    ordered = sorted(shards, key=lambda shard: shard.bucket)
    return [list(own) for _, own in groupby(ordered, lambda shard: shard.bucket)]


def cut(groups: Sequence[Group], stored_bytes: float, multiple: int) -> list[Part]:
    """One split's files, each from about `stored_bytes` of shards at most.

    A group's files are equal to within a row, and so are any two runs of as many files, which is how ranks share them.
    Their number is a multiple of `multiple`, unless that would leave one empty.
    """
    parts: list[Part] = []
    for group in groups:
        rows, needed = group.rows, sum(shard.size_bytes for shard in group.shards) / stored_bytes
        count = min(int(-(-needed // multiple)), rows // multiple) * multiple or rows
        first = parts[-1].number + 1 if parts and parts[-1].folder == group.folder else 0
        sizes = [stop - start for start, stop in pairwise(rows * n // count for n in range(count + 1))]
        for number, pieces in enumerate(_dealt(group.shards, sizes), first):
            parts.append(Part(group.folder, number, len(parts), pieces))
    return parts


def read(store: Store, schema: pa.Schema, pieces: Sequence[Piece]) -> Iterator[pa.RecordBatch]:
    """The pieces' rows, a verified block at a time."""
    for shard, start, stop in pieces:
        place, index = store.place(shard.path), shard.index
        try:
            spans = parse_index(store.read(shard.path, index.offset, index.offset + index.size_bytes), shard, place)
            number = start // shard.block_rows
            for request in _requests(spans[number : -(-stop // shard.block_rows)]):
                offset = request[0].offset
                data = memoryview(store.read(shard.path, offset, request[-1].offset + request[-1].size_bytes))
                for span in request:
                    own = data[span.offset - offset :][: span.size_bytes]
                    block, before = parse_block(own, shard, number, span, schema, place), number * shard.block_rows
                    yield block[max(start - before, 0) : stop - before]
                    number += 1
        except FileNotFoundError:
            raise DatasetError(f"{place}: the file is missing.") from None


def _dealt(shards: Sequence[Shard], sizes: Sequence[int]) -> Iterator[tuple[Piece, ...]]:
    current = start = 0
    for left in sizes:
        pieces = []
        while left:
            stop = min(start + left, shards[current].rows)
            pieces.append(Piece(shards[current], start, stop))
            left -= stop - start
            current, start = (current + 1, 0) if stop == shards[current].rows else (current, stop)
        yield tuple(pieces)


def _requests(spans: Sequence[Span]) -> Iterator[list[Span]]:
    request: list[Span] = []
    for span in spans:
        if request and span.offset + span.size_bytes - request[0].offset > _REQUEST_BYTES:
            yield request
            request = []
        request.append(span)
    yield request
