"""The windows that a rank holds: fetched in the order in which steps will need them, and dropped once passed."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.reader.catalog import Catalog
from etl.reader.epoch.mixed import lanes_of
from etl.reader.epoch.order import Block, Piece, Window, turns
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Leftovers, Run, Step, Steps, share, usual_lanes
from etl.reader.fetch import Fetcher
from etl.reader.rows import Part, Rows, Scratch, are_numbers
from etl.storage.columns import Column

# A window of numbers is gathered at once, and sliced, if it makes this many batches. With fewer, most would lie
# across windows. With more, a batch that is kept would keep too much memory beside its own.
_FEWEST_SLICES, _MOST_SLICES = 2, 16


@dataclass
class _Requested:
    """A window whose blocks have been requested. `opened` holds its rows and their order once they are needed."""

    window: Window
    requests: "list[Future[pa.RecordBatch]]"
    opened: Part | None = None


class _Sorted(NamedTuple):
    """A lane's rows of a pool. In their new order, each has the number of its window and its index there."""

    span: range
    windows: Sequence[Rows]
    numbers: np.ndarray
    picks: np.ndarray

    def parts(self, start: int, stop: int) -> Iterator[Part]:
        numbers, picks = (own[start - self.span.start : stop - self.span.start] for own in (self.numbers, self.picks))
        changes = np.flatnonzero(numbers[1:] != numbers[:-1]) + 1
        for first, end in pairwise([0, *changes.tolist(), len(picks)]):
            yield self.windows[numbers[first]], picks[first:end]


@dataclass
class _Lane:
    held: deque[_Requested] = field(default_factory=deque)
    # The first row that no requested window holds.
    next_row: int = 0
    # For each stream, its latest block and the request for it.
    current: "dict[int, tuple[Block, Future[pa.RecordBatch]]]" = field(default_factory=dict)
    pool: _Sorted | None = None


class Windows:
    """Holds one open window for each lane and bucket that the rank reads, or those of a pool that it has begun.

    It holds about `Fetch.ahead_bytes` more.
    """

    def __init__(
        self,
        catalog: Catalog,
        columns: Sequence[Column],
        state: State,
        steps: Steps,
        ranks: Ranks,
        fetcher: Fetcher,
    ) -> None:
        self._length_columns, names = catalog.length_columns if steps.pools else [], {own.name for own in columns}
        self._columns = [*columns, *(own for own in self._length_columns if own.name not in names)]
        self._may_slice = state.lanes == ranks.world_size and are_numbers(self._columns)
        self._scratch = Scratch()
        self._lane_count = state.lanes
        self._taken: list[Part] = []
        self._steps = steps
        self._ranks = ranks
        self._fetcher = fetcher
        self._room_bytes = fetcher.ahead_bytes
        self._orders = {
            number: lanes_of(bucket, number, state)
            for number, bucket in enumerate(catalog.buckets)
            if state.consumed[number] < bucket.rows
        }
        self._lanes: dict[int, dict[int, _Lane]] = {bucket: {} for bucket in self._orders}
        # (time, bucket, row, lane) of the next window of each lane.
        self._due: list[tuple[float, int, int, int]] = []
        for bucket in self._orders:
            for lane in usual_lanes(state.lanes, ranks.rank, ranks.world_size):
                self._lanes[bucket][lane] = _Lane()
                self._schedule(
                    bucket, lane, turns(self._first_needed(bucket, state.consumed[bucket]), lane, state.lanes)
                )

    def take(self, step: Step | Leftovers) -> tuple[int, list[Part]]:
        """This rank's bucket and rows of a step. Steps must come in order, and each ends the use of the last's rows."""
        for rows, picks in self._taken:
            rows.release(picks)
        self._taken = []
        if isinstance(step, Leftovers):
            return self._leftover(step)
        runs = share(step, self._lane_count, self._ranks.rank, self._ranks.world_size)
        self._read_ahead()
        parts = [part for run in runs for part in self._parts(step.bucket, run)]
        self._taken = [part for part in parts if part[0].apart]
        needed = self._first_needed(step.bucket, step.stop)
        for number, lane in self._lanes[step.bucket].items():
            passed = turns(needed, number, self._lane_count)
            if lane.pool and lane.pool.span.stop <= passed:
                lane.pool = None
            self._drop(lane, passed)
            if lane.next_row < passed:
                self._schedule(step.bucket, number, passed)
        return step.bucket, parts

    def filler_row(self, step: Step | Leftovers) -> list[Part]:
        """One stored row of the step's bucket, for a rank that gets no rows in this step."""
        bucket, position = step.rows[0] if isinstance(step, Leftovers) else (step.bucket, step.start)
        row, lane = divmod(position, self._lane_count)
        block = self._orders[bucket].window(lane, row).pieces[0].block
        rows = Rows([self._fetcher.wait(block, self._fetcher.request(block))], self._columns)
        return [(rows, np.zeros(1, np.int64))]

    def _leftover(self, step: Leftovers) -> tuple[int, list[Part]]:
        if self._ranks.rank >= len(step.rows):
            return step.rows[0][0], []
        bucket, position = step.rows[self._ranks.rank]
        row, lane = divmod(position, self._lane_count)
        return bucket, list(self._parts(bucket, Run(lane, row, row + 1)))

    def _first_needed(self, bucket: int, position: int) -> int:
        """Any row of a pool may come at a position of it."""
        pools = self._steps.pools.get(bucket)
        return pools.at(position).edges[0] if pools else position

    def _parts(self, bucket: int, run: Run) -> Iterator[Part]:
        lane, row = self._lanes[bucket].setdefault(run.lane, _Lane()), run.start
        if bucket not in self._steps.pools:
            yield from self._shuffled(bucket, run)
            return
        while row < run.stop:
            if lane.pool is None or row not in lane.pool.span:
                lane.pool = self._sorted(bucket, run.lane, row)
            stop = min(run.stop, lane.pool.span.stop)
            yield from lane.pool.parts(row, stop)
            row = stop

    def _sorted(self, bucket: int, lane: int, row: int) -> _Sorted:
        pool = self._steps.pools[bucket].at(row * self._lane_count + lane)
        span = pool.rows(lane, self._lane_count)
        windows, picks = zip(*self._shuffled(bucket, Run(lane, span.start, span.stop)), strict=True)
        lengths = [rows.longest(self._length_columns, own) for rows, own in zip(windows, picks, strict=True)]
        order = pool.order(np.concatenate(lengths), lane, self._lane_count)
        numbers = np.repeat(np.arange(len(picks)), list(map(len, picks)))
        return _Sorted(span, windows, numbers[order], np.concatenate(picks)[order])

    def _shuffled(self, bucket: int, run: Run) -> Iterator[Part]:
        """A run's rows before any sorting, window by window."""
        lane, row = self._lanes[bucket][run.lane], run.start
        while row < run.stop:
            self._drop(lane, row)
            if not lane.held:
                self._request(bucket, run.lane, row)
            held = lane.held[0]
            rows, picks = held.opened or self._open(bucket, held, run.stop - run.start)
            stop = min(run.stop, held.window.stop)
            yield rows, picks[row - held.window.start : stop - held.window.start]
            row = stop

    def _open(self, bucket: int, held: _Requested, batch_rows: int) -> Part:
        window = held.window
        self._room_bytes += window.size_bytes
        self._read_ahead()
        picks = self._orders[bucket].picks(window)
        blocks = [
            _cut(self._fetcher.wait(piece.block, request), piece)
            for piece, request in zip(window.pieces, held.requests, strict=True)
        ]
        held.requests = []
        if self._may_slice and _FEWEST_SLICES * batch_rows <= len(picks) <= _MOST_SLICES * batch_rows:
            held.opened = Rows.in_order(blocks, self._columns, picks, self._scratch), range(len(picks))
        else:
            held.opened = Rows(blocks, self._columns, window=True), picks
        return held.opened

    def _drop(self, lane: _Lane, before_row: int) -> None:
        while lane.held and lane.held[0].window.stop <= before_row:
            held = lane.held.popleft()
            if held.opened is None:
                self._room_bytes += held.window.size_bytes
                for request in set(held.requests).difference(*(later.requests for later in lane.held)):
                    request.cancel()

    def _read_ahead(self) -> None:
        while self._due and self._room_bytes > 0:
            _, bucket, row, lane = heapq.heappop(self._due)
            if row == self._lanes[bucket][lane].next_row:
                self._request(bucket, lane, row)

    def _request(self, bucket: int, lane: int, row: int) -> None:
        window, own = self._orders[bucket].window(lane, row), self._lanes[bucket][lane]
        own.held.append(_Requested(window, [self._request_block(own, piece) for piece in window.pieces]))
        self._room_bytes -= window.size_bytes
        self._schedule(bucket, lane, window.stop)

    def _request_block(self, lane: _Lane, piece: Piece) -> "Future[pa.RecordBatch]":
        """A stream's block is fetched once, however many windows take rows of it."""
        if piece.stream is None:
            return self._fetcher.request(piece.block)
        block, request = lane.current.get(piece.stream, (None, None))
        if request is None or request.cancelled() or block != piece.block:
            request = self._fetcher.request(piece.block)
            lane.current[piece.stream] = piece.block, request
        return request

    def _schedule(self, bucket: int, lane: int, row: int) -> None:
        self._lanes[bucket][lane].next_row = row
        while self._due and self._due[0][2] != self._lanes[self._due[0][1]][self._due[0][3]].next_row:
            heapq.heappop(self._due)
        if row < self._orders[bucket].rows(lane):
            time = self._steps.time(bucket, row * self._lane_count + lane)
            heapq.heappush(self._due, (time, bucket, row, lane))


def _cut(block: pa.RecordBatch, piece: Piece) -> pa.RecordBatch:
    return block if piece.stop - piece.start == block.num_rows else block[piece.start : piece.stop]
