"""The rows that an unweighted epoch had left of each source, when it was resumed under weights."""

from bisect import bisect_right
from collections import Counter
from contextlib import closing
from dataclasses import replace

import numpy as np

from etl.reader.catalog import Catalog
from etl.reader.epoch.mixed import lanes_of
from etl.reader.epoch.order import Piece, Window, turns
from etl.reader.epoch.pools import Pool, pools_of
from etl.reader.epoch.state import Earlier
from etl.reader.fetch import Fetch, Fetcher, FetchState
from etl.reader.rows import Rows


class Unread:
    """One bucket's unread windows in the unweighted order, lane after lane."""

    def __init__(self, catalog: Catalog, bucket: int, earlier: Earlier) -> None:
        self.lanes = lanes_of(catalog.buckets[bucket], bucket, earlier)
        own = [source.buckets[bucket] for source in catalog.sources.values()]
        self._sources = {id(shard): number for number, part in enumerate(own) for shard in part.shards}
        # Each window's lane and first unread row, and for each source its rows before each window.
        self.starts: list[tuple[int, int]] = []
        self.edges = [[0] for _ in own]
        # For each lane that stopped within a pool: the rows of it that were read, by their place before the sorting.
        self._read: dict[int, np.ndarray] = {}
        pools = pools_of(catalog.bucket_rows, earlier).get(bucket)
        for lane in range(earlier.lanes):
            row = turns(earlier.consumed[bucket], lane, earlier.lanes)
            if pools and (first := (pool := pools.at(earlier.consumed[bucket])).rows(lane, earlier.lanes).start) < row:
                self._read[lane] = first + self._sorted(catalog, pool, lane, earlier.lanes)[: row - first]
                row = first
            while row < self.lanes.rows(lane):
                window = self.lanes.window(lane, row)
                counts = self._counts(window, row)
                self.starts.append((lane, row))
                for source, edges in enumerate(self.edges):
                    edges.append(edges[-1] + counts[source])
                row = window.stop

    def source_of(self, piece: Piece) -> int:
        return self._sources[id(piece.block.shard)]

    def rows(self, window: Window, row: int) -> tuple[np.ndarray, np.ndarray]:
        """The source of each row of the window's pieces, and which of those are unread from the lane's `row` on."""
        sizes = [piece.stop - piece.start for piece in window.pieces]
        sources = np.repeat([self.source_of(piece) for piece in window.pieces], sizes)
        unread = np.setdiff1d(np.arange(row, window.stop), self._read.get(window.lane, np.empty(0, np.int64)))
        return sources, self.lanes.picks(window)[unread - window.start]

    def _sorted(self, catalog: Catalog, pool: Pool, lane: int, lanes: int) -> np.ndarray:
        """The order of a lane's rows in a pool. Only their blocks tell their lengths."""
        rows, columns, lengths = pool.rows(lane, lanes), catalog.length_columns, []
        with closing(Fetcher(catalog, FetchState(Fetch()))) as fetcher:
            while rows:
                window = self.lanes.window(lane, rows.start)
                requests = [(piece, fetcher.request(piece.block)) for piece in window.pieces]
                blocks = [fetcher.wait(piece.block, request)[piece.start : piece.stop] for piece, request in requests]
                picks = self.lanes.picks(window)[rows.start - window.start :][: len(rows)]
                lengths.append(Rows(blocks, columns, window=True).longest(columns, picks))
                rows = rows[len(picks) :]
        return pool.order(np.concatenate(lengths), lane, lanes)

    def _counts(self, window: Window, row: int) -> Counter[int]:
        counts = Counter[int]()
        for piece in window.pieces:
            counts[self.source_of(piece)] += piece.stop - piece.start
        if counts.total() == window.stop - row and window.lane not in self._read:
            return counts
        sources, picks = self.rows(window, row)
        return Counter(dict(enumerate(np.bincount(sources[picks]).tolist())))


class UnreadOfSource:
    """One source's rows of those windows, as the single lane of a pass."""

    def __init__(self, unread: Unread, source: int) -> None:
        self._unread, self._source = unread, source

    def window(self, lane: int, row: int) -> Window:
        unread, edges = self._unread, self._unread.edges[self._source]
        number = bisect_right(edges, row) - 1
        whole = unread.lanes.window(*unread.starts[number])
        pieces = tuple(piece for piece in whole.pieces if unread.source_of(piece) == self._source)
        size_bytes = sum(p.block.shard.size_bytes * (p.stop - p.start) // p.block.shard.rows for p in pieces)
        return replace(
            whole, start=edges[number], stop=edges[number + 1], pieces=pieces, first=number, size_bytes=size_bytes
        )

    def picks(self, window: Window) -> np.ndarray:
        lane, row = self._unread.starts[window.first]
        sources, picks = self._unread.rows(self._unread.lanes.window(lane, row), row)
        own = sources == self._source
        return (np.cumsum(own) - 1)[picks[own[picks]]]


def unread_rows(catalog: Catalog, earlier: Earlier) -> list[list[int]]:
    """By source and bucket."""
    buckets = [Unread(catalog, number, earlier) if rows else None for number, rows in enumerate(catalog.bucket_rows)]
    return [[own.edges[source][-1] if own else 0 for own in buckets] for source in range(len(catalog.sources))]
