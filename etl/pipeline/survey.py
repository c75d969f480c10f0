"""The survey: a look at the split's column before the rows are prepared, where the split depends on all of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.quantiles import Sketch
from etl.pipeline.cluster import Cluster
from etl.pipeline.intake import Intake, request_of
from etl.pipeline.job import Cuts, Job
from etl.pipeline.splits import split_draws, strata_of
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


def survey(job: Job, units: Sequence[Unit], cluster: Cluster, progress: Progress) -> Cuts:
    """The cut-offs of a split by time, or the strata's cuts."""
    intake = Intake(job, units[0])
    assert intake.divider is not None
    if intake.divider.split.cutoffs:
        return Cuts(times=intake.divider.given_cutoffs)
    units = [unit for unit in units if any(stretch.file.split == TRAIN for stretch in unit.stretches)]
    count, bounds = min(len(units), _TASKS_A_WORKER * cluster.budget.workers), intake.divider.bounds
    parts = cluster.run("survey", [partial(_survey, job, units[first::count]) for first in range(count)], progress)
    seen = reduce(lambda total, part: total.add(part, bounds, intake.basis), parts, _nothing())
    if intake.divider.split.time is None:
        return Cuts(strata={name: stratum.cuts(bounds) for name, stratum in sorted(seen.strata.items())})
    if not len(seen.times.count):
        raise InputError(f"`split`: no row has a value of `{intake.basis}` that is plainly a time, as 2024-06-01 is.")
    return Cuts(times=tuple(seen.times.quantiles(bounds)[0].tolist()))


def _nothing() -> _Seen:
    return _Seen(Sketch.of(np.zeros(0), _TIME_BINS), {})


def _survey(job: Job, units: Sequence[Unit]) -> _Seen:
    seen = _nothing()
    for unit in units:
        intake = Intake(job, unit)
        divider, name = intake.divider, intake.basis
        assert divider is not None and name is not None  # noqa: PT018
        schema = pa.schema(field for field in job.schema if field.name in (name, *job.rule_inputs.names))
        for _, columns, ledger, keys, splits in intake.shaped(replace(request_of(job), schema=schema)):
            own, latest = ledger.kept & (splits == intake.train), _nothing()
            if divider.split.time is not None:
                latest.times = Sketch.of(divider.times(columns[name])[own], _TIME_BINS)
            else:
                names, places = strata_of(columns[name])
                _check_count(len(names), name)
                order = np.argsort(places[own], kind="stable")
                present, starts = np.unique(places[own][order], return_index=True)
                drawn = np.split(split_draws(keys[own], job.spec.seed)[order], starts[1:])
                latest.strata = {
                    names[n]: Stratum.of(each, divider.bounds) for n, each in zip(present, drawn, strict=False)
                }
            seen.add(latest, divider.bounds, name)
    return seen


def _check_count(count: int, column: str | None) -> None:
    if count > MOST_STRATA:
        raise InputError(
            f"`stratify`: column `{column}` has more than {MOST_STRATA:,} values. Stratify by a coarser one, "
            "which `derive` can make."
        )
