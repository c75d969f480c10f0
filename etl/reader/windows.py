"""The windows that a rank holds: fetched in the order in which steps will need them, and dropped once passed."""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError, InputError
from etl.reader.catalog import Catalog
from etl.reader.collate import Part, Rows
from etl.reader.epoch.order import Lanes, Window
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Run, Step, Steps, share, turns, usual_lanes
from etl.reader.fetch import Fetcher
from etl.storage.columns import Column


@dataclass
class _Requested:
    """A window whose blocks have been requested. `opened` holds its rows and their order once they are needed."""

    window: Window
    requests: "list[Future[pa.RecordBatch]]"
    opened: tuple[Rows, np.ndarray] | None = None


@dataclass
class _Lane:
    held: deque[_Requested] = field(default_factory=deque)
    # The first row that no requested window holds.
    next_row: int = 0


class Windows:
    """Holds one open window for each lane and bucket that the rank reads, and about `Fetch.ahead_bytes` more."""

    def __init__(
        self,
        catalog: Catalog,
        columns: Sequence[Column],
        state: State,
        steps: Steps,
        ranks: Ranks,
        fetcher: Fetcher,
    ) -> None:
        self._store = catalog.store
        self._columns = columns
        self._lane_count = state.lanes
        self._steps = steps
        self._ranks = ranks
        self._fetcher = fetcher
        self._room_bytes = fetcher.ahead_bytes
        self._orders = {
            number: Lanes(bucket, number, state)
            for number, bucket in enumerate(catalog.buckets)
            if state.consumed[number] < bucket.rows
        }
        self._lanes: dict[int, dict[int, _Lane]] = {bucket: {} for bucket in self._orders}
        # (time, bucket, row, lane) of the next window of each lane.
        self._due: list[tuple[float, int, int, int]] = []
        for bucket in self._orders:
            for lane in usual_lanes(state.lanes, ranks.rank, ranks.world_size):
                self._lanes[bucket][lane] = _Lane()
                self._schedule(bucket, lane, turns(state.consumed[bucket], lane, state.lanes))

    def take(self, step: Step) -> list[Part]:
        """This rank's rows of a step. Steps must come in order."""
        runs = share(step, self._lane_count, self._ranks.rank, self._ranks.world_size)
        self._read_ahead()
        parts = [part for run in runs for part in self._parts(step.bucket, run)]
        for number, lane in self._lanes[step.bucket].items():
            passed = turns(step.stop, number, self._lane_count)
            self._drop(lane, passed)
            if lane.next_row < passed:
                self._schedule(step.bucket, number, passed)
        return parts

    def filler_row(self, step: Step) -> list[Part]:
        """One stored row of the step's bucket, for a rank that gets no rows in this step."""
        order = self._orders[step.bucket]
        row, lane = divmod(step.start, self._lane_count)
        block = order.window(lane, row).blocks[0]
        rows = self._rows([self._fetcher.wait(block, self._fetcher.request(block))], block.shard.path)
        return [(rows, np.zeros(1, np.int64))]

    def _parts(self, bucket: int, run: Run) -> Iterator[Part]:
        lane = self._lanes[bucket].setdefault(run.lane, _Lane())
        row = run.start
        while row < run.stop:
            self._drop(lane, row)
            if not lane.held:
                self._request(bucket, run.lane, row)
            held = lane.held[0]
            rows, picks = held.opened or self._open(bucket, held)
            stop = min(run.stop, held.window.stop)
            yield rows, picks[row - held.window.start : stop - held.window.start]
            row = stop

    def _open(self, bucket: int, held: _Requested) -> tuple[Rows, np.ndarray]:
        window = held.window
        self._room_bytes += window.size_bytes
        self._read_ahead()
        picks = self._orders[bucket].picks(window)
        blocks = list(map(self._fetcher.wait, window.blocks, held.requests))
        held.requests = []
        rows = self._rows(blocks, *(block.shard.path for block in window.blocks))
        rows.prefetch()
        held.opened = rows, picks
        return held.opened

    def _rows(self, blocks: list[pa.RecordBatch], *paths: str) -> Rows:
        try:
            return Rows(blocks, self._columns)
        except InputError as error:
            raise DatasetError(f"{self._store}: in {' or '.join(dict.fromkeys(paths))}: {error}") from None

    def _drop(self, lane: _Lane, before_row: int) -> None:
        while lane.held and lane.held[0].window.stop <= before_row:
            held = lane.held.popleft()
            if held.opened is None:
                self._room_bytes += held.window.size_bytes
                for request in held.requests:
                    request.cancel()

    def _read_ahead(self) -> None:
        while self._due and self._room_bytes > 0:
            _, bucket, row, lane = heapq.heappop(self._due)
            if row == self._lanes[bucket][lane].next_row:
                self._request(bucket, lane, row)

    def _request(self, bucket: int, lane: int, row: int) -> None:
        window = self._orders[bucket].window(lane, row)
        self._lanes[bucket][lane].held.append(
            _Requested(window, [self._fetcher.request(block) for block in window.blocks])
        )
        self._room_bytes -= window.size_bytes
        self._schedule(bucket, lane, window.stop)

    def _schedule(self, bucket: int, lane: int, row: int) -> None:
        self._lanes[bucket][lane].next_row = row
        while self._due and self._due[0][2] != self._lanes[self._due[0][1]][self._due[0][3]].next_row:
            heapq.heappop(self._due)
        if row < self._orders[bucket].rows(lane):
            time = self._steps.at(bucket, row * self._lane_count + lane).time
            heapq.heappush(self._due, (time, bucket, row, lane))
