"""Scan the split's column before the rows are prepared, for splits whose boundaries depend on all rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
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

_MAX_STRATA = 10_000
_TIME_BINS = 1 << 14
_TASKS_PER_WORKER = 4


@dataclass(frozen=True)
class Stratum:
    """The uniform draws of one stratum's rows. Only the draws near a bound are kept.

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
        windows = list(zip(self.near, bounds - self._reach, bounds + self._reach, strict=True))
        below = tuple(
            count + int((drawn < low).sum()) for count, (drawn, low, _) in zip(self.below, windows, strict=True)
        )
        near = tuple(drawn[(drawn >= low) & (drawn <= high)] for drawn, low, high in windows)
        return Stratum(self.count, below, near)


@dataclass
class _Scan:
    times: Sketch = field(default_factory=lambda: Sketch.of(np.zeros(0), _TIME_BINS))
    strata: dict[str, Stratum] = field(default_factory=dict)

    def add(self, other: "_Scan", bounds: np.ndarray, column: str | None) -> "_Scan":
        self.times = self.times.merge(other.times, _TIME_BINS)
        for name, stratum in other.strata.items():
            self.strata[name] = self.strata[name].merge(stratum, bounds) if name in self.strata else stratum
        _check_count(len(self.strata), column)
        return self


def find_boundaries(
    context: BuildContext, units: Sequence[Unit], executor: Executor, progress: Progress
) -> SplitBoundaries:
    """Find the cut-offs of a split by time, or each stratum's cuts for a stratified split."""
    reader = RecordReader(context, units[0])
    assert reader.assigner is not None
    if reader.assigner.split.cutoffs:
        return SplitBoundaries(times=reader.assigner.given_cutoffs)
    units = [unit for unit in units if any(file_range.file.split == TRAIN for file_range in unit.ranges)]
    count, bounds = min(len(units), _TASKS_PER_WORKER * executor.budget.workers), reader.assigner.bounds
    tasks = [partial(_scan, context, units[first::count]) for first in range(count)]
    parts = executor.run("split pre-scan", tasks, progress)
    seen = reduce(lambda total, part: total.add(part, bounds, reader.source_column), parts, _Scan())
    if reader.assigner.split.time is None:
        return SplitBoundaries(strata={name: stratum.cuts(bounds) for name, stratum in sorted(seen.strata.items())})
    if not len(seen.times.count):
        raise InputError(
            f"`split`: no row has a value of `{reader.source_column}` that is plainly a time, as 2024-06-01 is."
        )
    return SplitBoundaries(times=tuple(seen.times.quantiles(bounds)[0].tolist()))


def _scan(context: BuildContext, units: Sequence[Unit]) -> _Scan:
    seen = _Scan()
    for unit in units:
        reader = RecordReader(context, unit)
        assigner, name = reader.assigner, reader.source_column
        assert assigner is not None and name is not None  # noqa: PT018
        schema = pa.schema(column for column in context.schema if column.name in (name, *context.rule_inputs.names))
        for _, columns, ledger, keys, splits in reader.transformed(replace(request_of(context), schema=schema)):
            training, latest = ledger.kept & (splits == reader.train), _Scan()
            if assigner.split.time is not None:
                latest.times = Sketch.of(assigner.times(columns[name])[training], _TIME_BINS)
            else:
                names, places = strata_of(columns[name])
                _check_count(len(names), name)
                order = np.argsort(places[training], kind="stable")
                present, starts = np.unique(places[training][order], return_index=True)
                drawn = np.split(split_draws(keys[training], context.spec.seed)[order], starts[1:])
                for place, stratum_draws in zip(present, drawn, strict=False):
                    latest.strata[names[place]] = Stratum.of(stratum_draws, assigner.bounds)
            seen.add(latest, assigner.bounds, name)
    return seen


def _check_count(count: int, column: str | None) -> None:
    if count > _MAX_STRATA:
        raise InputError(
            f"`stratify`: column `{column}` has more than {_MAX_STRATA:,} values. Stratify by a coarser one, "
            "which `derive` can make."
        )
