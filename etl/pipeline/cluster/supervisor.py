"""Watch over a step: say what it waits for, restart workers that Dask has paused, and give up on a task that hangs."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from etl.errors import EtlError
from etl.pipeline.cluster.connection import Connection
from etl.pipeline.cluster.stalls import MOST_ATTEMPTS, StallDetector, Verdict, Watched, condition, elsewhere
from etl.pipeline.cluster.survey import Survey, is_computing
from etl.sources.units import Unit

_PAUSE_S = 5
# Between two heartbeats a worker is not silent, and its own timers would pass for the task's work.
_MISSED_HEARTBEATS_S = 1.5


class StallError(EtlError):
    """A task has made no progress in any of its attempts."""


class Supervisor:
    def __init__(
        self, connection: Connection, step: str, tasks: Sequence[Callable[[], Any]], note: Callable[[str], None]
    ) -> None:
        self._connection, self._patience = connection, connection.patience
        self._step, self._tasks, self._note = step, tasks, note
        self._detector = StallDetector(self._patience)
        self._reviewed_at = self._advanced_at = time.monotonic()
        self._done = self._finished = 0
        self._paused_since: dict[str, float] = {}
        self._restarted: dict[str | None, int] = {}
        """By nanny: how many tasks had finished when its worker was last restarted."""
        self._asked: dict[str, Future[Any]] = {}
        self._named: set[str | None] = set()
        self._failing: dict[str, bool] = {}
        """By worker that a store has failed: whether no task has succeeded there since."""

    def finished(self, task: Watched, duration_s: float, worker: str) -> None:
        self._detector.finished(task, duration_s)
        self._finished += 1
        if worker in self._failing:
            self._failing[worker] = False

    def store_failed(self, number: int, task: Watched, worker: str, error: Exception) -> list[str]:
        """The workers on which to try the task again. One note for each worker."""
        if worker not in self._failing:
            self._note(f"{self._task(number)} failed on the worker at {worker} ({error}). Trying it again.")
        self._failing[worker] = True
        task.failed_on.append(worker)
        failing = [name for name, still in self._failing.items() if still]
        return elsewhere(self._connection.threads, task.failed_on, failing)

    def review(self, tasks: Mapping[int, Watched], done: int) -> list[Verdict]:
        """The tasks to send again, given how much of the step is `done`. Cheap enough to call often."""
        if not tasks or time.monotonic() - self._reviewed_at < self._patience.pulse_s:
            return []
        survey = self._connection.survey([key for task in tasks.values() for key in task.attempts])
        now = self._reviewed_at = time.monotonic()
        self._restart_paused(survey, now)
        self._ask_nannies(tasks, survey, now)
        verdicts = list(self._detector.review(tasks, survey, now))
        self._explain(verdicts, tasks, survey)
        if done != self._done or any(own.kind == "stalled" for own in verdicts):
            self._done, self._advanced_at = done, now
        elif now - self._advanced_at >= self._patience.stall_s + 2 * self._patience.pulse_s:
            self._advanced_at, number = now, min(tasks)
            worker = next(iter(tasks[number].attempts.values())).worker
            self._note(f"{self._task(number)} is still under way, {condition(worker, survey, self._patience)}.")
        return verdicts

    def _explain(self, verdicts: Sequence[Verdict], tasks: Mapping[int, Watched], survey: Survey) -> None:
        """One note for each worker and finding. Raises StallError for a task's last stall."""
        told = set()
        for number, kind, worker, others in verdicts:
            task, where = tasks[number], condition(worker, survey, self._patience)
            task.stalls += kind == "stalled"
            stalled = f"has made no progress for {self._patience.stall_s:g} s {where}"
            if task.stalls >= MOST_ATTEMPTS:
                remedy = "Give the workers more memory" if "paused" in where else "Look at that worker's log"
                raise StallError(
                    f"{self._task(number)} {stalled}. It has stalled {task.stalls} times. "
                    f"{remedy}, or raise --stall-timeout if the task must wait so long."
                )
            if (kind, worker) in told or kind == "unplaced":
                continue
            told.add((kind, worker))
            if kind == "stalled":
                self._note(f"{self._task(number)} {stalled}. Trying it again{' elsewhere' * bool(others)}.")
            elif kind == "straggler":
                self._note(f"{self._task(number)} lags behind {where}. Running it a second time on {others[0]}.")
            elif worker not in self._named:
                self._named.add(worker)
                self._note(f"{self._task(number)} waits {where}. Running it elsewhere.")

    def _task(self, number: int) -> str:
        units = [given for given in getattr(self._tasks[number], "args", ()) if isinstance(given, Unit)]
        files = list(dict.fromkeys(str(span.file) for unit in units for span in unit.ranges))
        more = f" and {len(files) - 1:,} more" if files[1:] else ""
        reads = f", which reads {files[0]}{more}," if files else ""
        return f"{self._step}: task {number + 1:,} of {len(self._tasks):,}{reads}"

    def _ask_nannies(self, tasks: Mapping[int, Watched], survey: Survey, now: float) -> None:
        """A silent worker that computes is making progress. The answers are read at a later review."""
        silent_s = max(self._patience.stall_s / 3, _MISSED_HEARTBEATS_S)
        answered = {name: self._asked.pop(name) for name, asked in list(self._asked.items()) if asked.done()}
        computing = {name for name, asked in answered.items() if not asked.exception() and asked.result().get(name)}
        for attempt in (own for task in tasks.values() for own in task.attempts.values()):
            worker = survey.workers.get(name := attempt.worker or "")
            attempt.progress_at = now if name in computing else attempt.progress_at
            if worker and worker.nanny and worker.silent_s > silent_s and name not in self._asked:
                ask = partial(self._connection.client.run, is_computing, workers=[name], nanny=True, on_error="ignore")
                self._asked[name] = self._connection.start(ask)

    def _restart_paused(self, survey: Survey, now: float) -> None:
        """Dask resumes a worker once its memory falls, which an idle one's never does. It has nothing to lose."""
        paused = [name for name, worker in survey.workers.items() if worker.status == "paused" and worker.is_empty]
        self._paused_since = {name: self._paused_since.get(name, now) for name in paused}
        for name, since in self._paused_since.items():
            nanny = survey.workers[name].nanny
            if now - since < min(_PAUSE_S, self._patience.straggler_s) or self._restarted.get(nanny) == self._finished:
                continue
            self._restarted[nanny], self._paused_since[name] = self._finished, float("inf")
            action = "Restarting it" if nanny else "It has no nanny to restart it"
            self._note(f"Dask has paused the worker at {name}, whose memory is nearly full. {action}.")
            if nanny:
                restart = self._connection.client.restart_workers
                self._connection.start(partial(restart, [name], raise_for_error=False))
