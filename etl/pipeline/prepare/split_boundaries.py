"""The survey: a look at the split's column before the rows are prepared, where the split depends on all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.numbers.quantiles import Sketch
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext, SplitBoundaries
from etl.pipeline.prepare.read import RecordReader, request_of
from etl.pipeline.prepare.splits import split_draws, strata_of
from etl.progress import Progress
from etl.sources.units import Unit
from etl.spec.split import TRAIN

MOST_STRATA = 10_000
_TIME_BINS = 1 << 14
_TASKS_A_WORKER = 4


@dataclass(frozen=True)
class Stratum:
    """Uniform draws, of which only those near a bound are kept.

    Among n of them, the one at share q lies within 4 / sqrt(n) of q, but for a chance of 1e-13. More draws only narrow
    that, so the cut among all of them is exact.
    """

    count: int
    below: tuple[int, ...]
    near: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, drawn: np.ndarray, bounds: np.ndarray) -> "Stratum":
        return cls(len(drawn), (0,) * len(bounds), (drawn,) * len(bounds))._narrowed(bounds)

    def merge(self, other: "Stratum", bounds: np.ndarray) -> "Stratum":
        below = tuple(map(sum, zip(self.below, other.below, strict=True)))
        near = tuple(map(np.concatenate, zip(self.near, other.near, strict=True)))
        return Stratum(self.count + other.count, below, near)._narrowed(bounds)

    def cuts(self, bounds: np.ndarray) -> tuple[float, ...]:
        """For each bound, the least draw that comes after its share of the rows."""
        found = []
        for bound, below, near in zip(bounds.tolist(), self.below, self.near, strict=True):
            place = math.floor(bound * self.count + 0.5) - below
            ordered = [bound - self._reach, *np.sort(near).tolist(), bound + self._reach]
            found.append(ordered[min(max(place + 1, 0), len(ordered) - 1)])
        return tuple(found)

    @property
    def _reach(self) -> float:
        return 4 / math.sqrt(self.count)

    def _narrowed(self, bounds: np.ndarray) -> "Stratum":
        lows, highs = bounds - self._reach, bounds + self._reach
        below = tuple(
            known + int((own < low).sum()) for known, own, low in zip(self.below, self.near, lows, strict=True)
        )
        near = tuple(own[(own >= low) & (own <= high)] for own, low, high in zip(self.near, lows, highs, strict=True))
        return Stratum(self.count, below, near)


@dataclass
class _Seen:
    times: Sketch
    strata: dict[str, Stratum]

    def add(self, other: "_Seen", bounds: np.ndarray, column: str | None) -> "_Seen":
        self.times = self.times.merge(other.times, _TIME_BINS)
        for name, stratum in other.strata.items():
            self.strata[name] = self.strata[name].merge(stratum, bounds) if name in self.strata else stratum
        _check_count(len(self.strata), column)
        return self


def find_boundaries(
    context: BuildContext, units: Sequence[Unit], executor: Executor, progress: Progress
) -> SplitBoundaries:
    """The cut-offs of a split by time, or the strata's cuts."""
    reader = RecordReader(context, units[0])
    assert reader.assigner is not None
    if reader.assigner.split.cutoffs:
        return SplitBoundaries(times=reader.assigner.given_cutoffs)
    units = [unit for unit in units if any(file_range.file.split == TRAIN for file_range in unit.ranges)]
    count, bounds = min(len(units), _TASKS_A_WORKER * executor.budget.workers), reader.assigner.bounds
    parts = executor.run("survey", [partial(_survey, context, units[first::count]) for first in range(count)], progress)
    seen = reduce(lambda total, part: total.add(part, bounds, reader.basis), parts, _nothing())
    if reader.assigner.split.time is None:
        return SplitBoundaries(strata={name: stratum.cuts(bounds) for name, stratum in sorted(seen.strata.items())})
    if not len(seen.times.count):
        raise InputError(f"`split`: no row has a value of `{reader.basis}` that is plainly a time, as 2024-06-01 is.")
    return SplitBoundaries(times=tuple(seen.times.quantiles(bounds)[0].tolist()))


def _nothing() -> _Seen:
    return _Seen(Sketch.of(np.zeros(0), _TIME_BINS), {})


def _survey(context: BuildContext, units: Sequence[Unit]) -> _Seen:
    seen = _nothing()
    for unit in units:
        reader = RecordReader(context, unit)
        assigner, name = reader.assigner, reader.basis
        assert assigner is not None and name is not None  # noqa: PT018
        schema = pa.schema(field for field in context.schema if field.name in (name, *context.rule_inputs.names))
        for _, columns, ledger, keys, splits in reader.shaped(replace(request_of(context), schema=schema)):
            own, latest = ledger.kept & (splits == reader.train), _nothing()
            if assigner.split.time is not None:
                latest.times = Sketch.of(assigner.times(columns[name])[own], _TIME_BINS)
            else:
                names, places = strata_of(columns[name])
                _check_count(len(names), name)
                order = np.argsort(places[own], kind="stable")
                present, starts = np.unique(places[own][order], return_index=True)
                drawn = np.split(split_draws(keys[own], context.spec.seed)[order], starts[1:])
                latest.strata = {
                    names[n]: Stratum.of(each, assigner.bounds) for n, each in zip(present, drawn, strict=False)
                }
            seen.add(latest, assigner.bounds, name)
    return seen


def _check_count(count: int, column: str | None) -> None:
    if count > MOST_STRATA:
        raise InputError(
            f"`stratify`: column `{column}` has more than {MOST_STRATA:,} values. Stratify by a coarser one, "
            "which `derive` can make."
        )
