"""The steps of a weighted epoch, and one rank's rows of each."""

import heapq
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from etl.reader.epoch import shuffle
from etl.reader.epoch.order import turns
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import Mix, Place, State
from etl.reader.epoch.steps import Step, share
from etl.reader.mixing.places import Read, dealt, fill_lanes, lane_rows, take
from etl.reader.mixing.plan import Portion, Table, apportion


class MixedStep(NamedTuple):
    """A step of one bucket. `stop` counts the bucket's rows in this epoch, these included."""

    bucket: int
    stop: int
    # For each source, this rank's rows, each with its lane.
    reads: Sequence[Sequence[tuple[int, Read]]]
    # The places after the step.
    places: tuple[tuple[Place, ...], ...]

    def advance(self, consumed: list[int]) -> None:
        consumed[self.bucket] = self.stop


class MixedSteps:
    """What remains of a plan, from a state's places on."""

    def __init__(self, sizes: Table, plan: Sequence[Sequence[Portion]], state: State, mix: Mix, ranks: Ranks) -> None:
        self._sizes, self._state, self.mix, self._ranks = sizes, state, mix, ranks
        # The rows that will have been taken of each source and bucket when the plan ends.
        self._ends = [list(begun) for begun in mix.begun]
        # For each stretch, its portions that are not finished, each with the rows that it has left by source.
        self._stretches: list[list[tuple[Portion, list[int]]]] = [[] for _ in plan]
        for stretch, unfinished in zip(plan, self._stretches, strict=True):
            for portion in stretch:
                left = []
                for rows, ends, places in zip(portion.rows, self._ends, mix.places, strict=True):
                    ends[portion.bucket] += rows
                    left.append(max(0, min(rows, ends[portion.bucket] - places[portion.bucket].taken)))
                if any(left):
                    unfinished.append((portion, left))

    def __len__(self) -> int:
        return sum(portion.steps - _steps_done(portion, left) for own in self._stretches for portion, left in own)

    def __iter__(self) -> Iterator[MixedStep]:
        places, consumed = list(self.mix.places), list(self._state.consumed)
        for number, stretch in enumerate(self._stretches):
            for _, bucket, counts in heapq.merge(*(self._timed(number, *portion) for portion in stretch)):
                step = Step(0, bucket, consumed[bucket], consumed[bucket] + sum(counts))
                step.advance(consumed)
                reads = self._take(step, counts, places)
                yield MixedStep(bucket, step.stop, reads, tuple(places))

    def _timed(self, stretch: int, portion: Portion, left: list[int]) -> Iterator[tuple[float, int, list[int]]]:
        """Yield the portion's even steps, each as its time in the stretch, its bucket and its rows by source."""
        state, total = self._state, sum(portion.rows)
        key = shuffle.derive(0, state.seed, state.epoch, portion.bucket, shuffle.STEP, stretch)
        for number in range(_steps_done(portion, left), portion.steps):
            later = total - (number + 1) * total // portion.steps
            due = [rest * total - rows * later for rest, rows in zip(left, portion.rows, strict=True)]
            counts = apportion(sum(left) - later, due, total, left)
            left = [rest - count for rest, count in zip(left, counts, strict=True)]
            jitter = shuffle.fraction(shuffle.derive(key, number)) if state.shuffle else 0.5
            yield (number + jitter) / portion.steps, portion.bucket, counts

    def _take(self, step: Step, counts: list[int], places: list[tuple[Place, ...]]) -> list[list[tuple[int, Read]]]:
        """Move `places` past a step, and return this rank's rows of it."""
        bucket, lanes = step.bucket, self._state.lanes
        here = [
            dealt(own[bucket], sizes[bucket], ends[bucket], lanes) if count else own[bucket]
            for own, sizes, ends, count in zip(places, self._sizes, self._ends, counts, strict=True)
        ]
        if lanes == 1:
            wanted = {source: [count] for source, count in enumerate(counts) if count}
        else:
            room = lane_rows(step.start, step.stop - step.start, lanes)
            wanted = {source: rows.tolist() for source, rows in fill_lanes(counts, here, room).items()}
        runs = share(step, lanes, self._ranks.rank, self._ranks.world_size)
        spans = {}
        for run in runs:
            first = turns(step.start, run.lane, lanes)
            in_lane = tuple(wanted[source][run.lane] if count else 0 for source, count in enumerate(counts))
            spans[run.lane] = _spans(in_lane, run.start - first, run.stop - first)
        found: list[list[tuple[int, Read]]] = [[] for _ in counts]
        for source, rows in wanted.items():
            place, reads = take(here[source], self._sizes[source][bucket], self._ends[source][bucket], rows, spans)
            places[source] = (*places[source][:bucket], place, *places[source][bucket + 1 :])
            found[source] = [(lane, read) for lane in spans for read in _cut(reads[lane], *spans[lane][source])]
        return found


@lru_cache(64)
def interleaved(counts: tuple[int, ...]) -> np.ndarray:
    """An order for the sources' rows, laid end to end, that spreads each source evenly and keeps its own order."""
    return np.argsort(np.concatenate([(np.arange(count) + 0.5) / (count or 1) for count in counts]), kind="stable")


def _spans(counts: tuple[int, ...], start: int, stop: int) -> list[tuple[int, int]]:
    """Which of each source's rows are rows `start` to `stop` of a lane's step. Ranks that share a lane get a mix."""
    if stop - start == sum(counts):
        return [(0, count) for count in counts]
    sources = np.repeat(np.arange(len(counts)), counts)[interleaved(counts)]
    starts, stops = (np.bincount(sources[:edge], minlength=len(counts)).tolist() for edge in (start, stop))
    return list(zip(starts, stops, strict=True))


def _cut(reads: Sequence[Read], start: int, stop: int) -> Iterator[Read]:
    for read in reads:
        rows = read.stop - read.start
        if max(0, start) < min(rows, stop):
            yield Read(read.repeat, read.start + max(0, start), read.start + min(rows, stop), read.borrowed)
        start, stop = start - rows, stop - rows


def _steps_done(portion: Portion, left: Sequence[int]) -> int:
    total = sum(portion.rows)
    return -((sum(left) - total) * portion.steps // total)
