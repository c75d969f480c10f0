"""The windows that a weighted rank holds: requested as its steps are planned, and dropped once no step needs them."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import pyarrow as pa
import xxhash

from etl.reader.catalog import Catalog
from etl.reader.epoch.mixed import lanes_of
from etl.reader.epoch.order import Block, Lanes, Window
from etl.reader.epoch.state import Mix, Order, State
from etl.reader.fetch import Fetcher
from etl.reader.mixing.earlier import Unread, UnreadOfSource
from etl.reader.mixing.places import Read
from etl.reader.mixing.steps import MixedStep, MixedSteps
from etl.reader.rows import Part, Rows
from etl.storage.columns import Column

# Steps are planned ahead to find what to fetch: a few more with each that is taken, so that the first comes soon.
# Each holds a number for each source and lane, so with many of those there are fewer.
_STEPS_AT_ONCE, _FEWEST_STEPS_AHEAD, _NUMBERS_AHEAD = 16, 64, 1 << 13


@dataclass
class _Held:
    order: Lanes | UnreadOfSource
    window: Window
    requests: "list[Future[pa.RecordBatch]]"
    opened: tuple[Rows, np.ndarray] | None = None


# Rows `start` to `stop` of a window, for each source.
_Slices = list[list[tuple[_Held, int, int]]]


class MixedWindows:
    """Holds a window for each source, bucket and lane that the rank reads, and about `Fetch.ahead_bytes` more."""

    def __init__(self, catalog: Catalog, columns: Sequence[Column], state: State, mix: Mix, fetcher: Fetcher) -> None:
        self._catalog, self._columns, self._state, self._mix, self._fetcher = catalog, columns, state, mix, fetcher
        self._sources = list(catalog.sources.items())
        self._room_bytes = fetcher.ahead_bytes
        # By source and bucket: the latest pass and its order.
        self._orders: dict[tuple[int, int], tuple[int, Lanes | UnreadOfSource]] = {}
        self._unread: dict[int, Unread] = {}
        # By source, bucket, lane and whether the rows are borrowed: the latest window that was planned.
        self._latest: dict[tuple[int, int, int, bool], _Held] = {}
        # What is in memory anyway is not fetched again.
        self._windows: WeakValueDictionary[tuple[int, int, int, int], _Held] = WeakValueDictionary()
        self._blocks: WeakValueDictionary[tuple[str, int], Future[pa.RecordBatch]] = WeakValueDictionary()
        self._fillers: dict[int, Rows] = {}

    def read(self, steps: MixedSteps) -> Iterator[tuple[MixedStep, list[list[Part]]]]:
        """Yield each step with this rank's rows of each source."""
        coming, planned = iter(steps), deque[tuple[MixedStep, _Slices]]()
        most = max(_FEWEST_STEPS_AHEAD, _NUMBERS_AHEAD // (self._state.lanes * len(self._sources)))
        while True:
            for _ in range(_STEPS_AT_ONCE):
                if planned and (self._room_bytes <= 0 or len(planned) >= most):
                    break
                planned.extend((step, self._request(step)) for step in islice(coming, 1))
            if not planned:
                return
            step, slices = planned.popleft()
            yield step, [[self._part(*rows) for rows in source] for source in slices]

    def filler_row(self, step: MixedStep) -> list[Part]:
        """One stored row of the step's bucket, for a rank that gets no rows in this step."""
        if step.bucket not in self._fillers:
            weighted = (source for (_, source), part in zip(self._sources, self._mix.parts, strict=True) if part)
            block = Block(next(shard for source in weighted for shard in source.buckets[step.bucket].shards), 0)
            self._fillers[step.bucket] = Rows([self._fetcher.wait(block, self._block(block))[:1]], self._columns)
        return [(self._fillers[step.bucket], np.zeros(1, np.int64))]

    def _request(self, step: MixedStep) -> _Slices:
        return [
            [rows for lane, read in reads for rows in self._slices(source, step.bucket, lane, read)]
            for source, reads in enumerate(step.reads)
        ]

    def _slices(self, source: int, bucket: int, lane: int, read: Read) -> Iterator[tuple[_Held, int, int]]:
        order, row, key = self._order(source, bucket, read.repeat), read.start, (source, bucket, lane, read.borrowed)
        while row < read.stop:
            held = self._latest.get(key)
            if held is None or held.order is not order or not held.window.start <= row < held.window.stop:
                window = order.window(0, row)
                if (held := self._windows.get((source, bucket, read.repeat, window.start))) is None:
                    held = _Held(order, window, [self._block(piece.block) for piece in window.pieces])
                    self._windows[source, bucket, read.repeat, window.start] = held
                    self._room_bytes -= window.size_bytes
                self._latest[key] = held
            stop = min(read.stop, held.window.stop)
            yield held, row - held.window.start, stop - held.window.start
            row = stop

    def _order(self, source: int, bucket: int, repeat: int) -> Lanes | UnreadOfSource:
        known, order = self._orders.get((source, bucket), (None, None))
        if order is not None and known == repeat:
            return order
        (name, rows), state, mix = self._sources[source], self._state, self._mix
        if mix.earlier is not None and mix.earlier.epoch == repeat:
            if bucket not in self._unread:
                self._unread[bucket] = Unread(self._catalog, bucket, mix.earlier)
            order = UnreadOfSource(self._unread[bucket], source)
        else:
            sizes: dict[str, Any] = {"lanes": 1, "window_blocks": mix.window_blocks, "streams": mix.streams}
            chosen = Order(epoch=repeat, shuffle=state.shuffle, seed=state.seed, **sizes)
            # Keyed by its name, a source keeps its order when others are added.
            order = lanes_of(rows.buckets[bucket], xxhash.xxh3_64_intdigest(f"{name}/{bucket}".encode()), chosen)
        self._orders[source, bucket] = repeat, order
        return order

    def _block(self, block: Block) -> "Future[pa.RecordBatch]":
        if (request := self._blocks.get((block.shard.path, block.number))) is None:
            request = self._blocks[block.shard.path, block.number] = self._fetcher.request(block)
        return request

    def _part(self, held: _Held, start: int, stop: int) -> Part:
        if held.opened is None:
            window, pairs = held.window, list(zip(held.window.pieces, held.requests, strict=True))
            self._room_bytes += window.size_bytes
            blocks = [self._fetcher.wait(piece.block, request)[piece.start : piece.stop] for piece, request in pairs]
            # Kept are the blocks that the next window needs: those of streams, and all of a pass's first window, which
            # may be the whole pass.
            held.requests = [request for piece, request in pairs if piece.stream is not None or not window.start]
            held.opened = Rows(blocks, self._columns, window=True), held.order.picks(window)
        return held.opened[0], held.opened[1][start:stop]
