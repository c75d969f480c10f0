"""Decide which tasks have stalled, and which lag so far behind that a second attempt may overtake them.

A task makes progress while it reports or uses a processor, however long it takes, and while it waits its turn.
"""

import statistics
from collections import Counter, deque
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from etl.pipeline.cluster.survey import Place, Survey, WorkerStatus

MOST_ATTEMPTS = 3
_SLOWER = 3
_RECENT_TASKS = 200


class Patience(NamedTuple):
    """The times that follow from `--stall-timeout`."""

    stall_s: float

    @property
    def straggler_s(self) -> float:
        """No task is run a second time sooner."""
        return self.stall_s / 10

    @property
    def silence_s(self) -> float:
        """How long a worker may take to answer."""
        return min(max(self.straggler_s, 3), 30)

    @property
    def pulse_s(self) -> float:
        return min(self.stall_s / 8, 2)

    def is_healthy(self, worker: WorkerStatus) -> bool:
        return worker.status == "running" and worker.silent_s < self.silence_s


@dataclass
class Attempt:
    placed_at: float
    progress_at: float
    worker: str | None = None
    started_at: float | None = None


@dataclass
class Watched:
    """A task that has been sent and has no result yet."""

    weight: int
    attempts: dict[object, Attempt] = field(default_factory=dict)
    """By Dask's key, for those that are still under way."""
    sent: int = 0
    stalls: int = 0
    was_killed: bool = False
    failed_on: list[str] = field(default_factory=list)
    """The worker of each attempt that a store has failed."""


class Verdict(NamedTuple):
    number: int
    kind: Literal["stalled", "straggler", "stranded", "unplaced"]
    """A stranded task waits on a worker that will not start it. An unplaced one was meant for workers that are gone."""
    worker: str | None
    """The one that is waited for."""
    others: list[str]
    """Where to run the task next, or empty for anywhere."""


class StallDetector:
    def __init__(self, patience: Patience) -> None:
        self._patience = patience
        self._rates: deque[float] = deque(maxlen=_RECENT_TASKS)

    def finished(self, task: Watched, duration_s: float) -> None:
        self._rates.append(duration_s / max(task.weight, 1))

    def review(self, tasks: Mapping[int, Watched], survey: Survey, now: float) -> Iterator[Verdict]:
        healthy = {name: worker for name, worker in survey.workers.items() if self._patience.is_healthy(worker)}
        idle = +Counter({name: worker.threads - worker.tasks for name, worker in healthy.items()})
        rate = statistics.median(self._rates) if self._rates else None
        for number, task in tasks.items():
            places = [survey.places.get(key, Place("unknown", None)) for key in task.attempts]
            for attempt, place in zip(task.attempts.values(), places, strict=True):
                if place.worker != attempt.worker:
                    attempt.started_at = None if attempt.worker else attempt.started_at
                    attempt.worker, attempt.placed_at, attempt.progress_at = place.worker, now, now
                can_start = place.worker in healthy if place.worker else bool(healthy) or not survey.workers
                if attempt.started_at is None and place.state != "memory" and can_start:
                    attempt.progress_at = now
            attempts = list(task.attempts.values())
            used, worker = {attempt.worker for attempt in attempts}, attempts[0].worker
            if all(now - attempt.progress_at >= self._patience.stall_s for attempt in attempts):
                yield Verdict(number, "stalled", worker, sorted(healthy.keys() - used))
            elif healthy and all(place.state == "no-worker" for place in places):
                yield Verdict(number, "unplaced", None, [])
            elif len(attempts) >= MOST_ATTEMPTS or not healthy:
                continue
            elif all(own.worker and own.worker not in healthy and own.started_at is None for own in attempts):
                yield Verdict(number, "stranded", worker, sorted(healthy))
            elif idle and self._lags(task, rate, healthy, now) and (free := sorted(idle.keys() - used)):
                idle -= Counter(free[:1])
                yield Verdict(number, "stranded" if attempts[0].started_at is None else "straggler", worker, free[:1])

    def _lags(self, task: Watched, rate: float | None, healthy: Mapping[str, WorkerStatus], now: float) -> bool:
        first, *others = task.attempts.values()
        if others or first.worker is None:
            return False
        if first.started_at is None:
            return now - first.placed_at >= self._patience.straggler_s
        usual_s = self._patience.stall_s if rate is None else _SLOWER * rate * max(task.weight, 1)
        return now - first.started_at >= max(self._patience.straggler_s, usual_s * (first.worker in healthy))


def elsewhere(workers: Collection[str], failed_on: Collection[str], failing: Collection[str]) -> list[str]:
    """Where to retry a task that a store has failed, or empty for anywhere. A host's workers lose a store together."""
    untried, hosts = set(workers).difference(failed_on), {name.rpartition(":")[0] for name in failed_on}
    working = untried.difference(failing)
    return sorted({name for name in working if name.rpartition(":")[0] not in hosts} or working or untried)


def condition(address: str | None, survey: Survey, patience: Patience) -> str:
    """Where a task is and what is wrong there, for a message."""
    unhealthy = [name for name, worker in survey.workers.items() if not patience.is_healthy(worker)]
    if address not in survey.workers:
        if not unhealthy or len(unhealthy) < len(survey.workers):
            return "in the scheduler's queue"
        return f"in the queue, as no worker takes tasks. It waits {condition(unhealthy[0], survey, patience)}"
    worker = survey.workers[address]
    if worker.silent_s >= patience.silence_s:
        return f"on the worker at {address}, which has been silent for {worker.silent_s:.0f} s"
    paused = ", which Dask has paused because its memory is nearly full" * (worker.status == "paused")
    return f"on the worker at {address}{paused}"
