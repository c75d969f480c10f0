"""Send one step's tasks to Dask, a limited number at a time, and collect their progress, results and errors."""

import pickle
import queue
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

import distributed
from distributed.protocol.pickle import dumps

from etl.errors import EtlError, StoreError
from etl.pipeline.cluster.attempt import Key, Outcome, execute, has_tasks
from etl.pipeline.cluster.connection import POLL_S, Connection
from etl.pipeline.cluster.executor import RETRIES
from etl.pipeline.cluster.preflight import WorkerPreflight
from etl.pipeline.cluster.progress_counter import ProgressCounter
from etl.pipeline.cluster.stalls import Attempt, Watched
from etl.pipeline.cluster.supervisor import Supervisor
from etl.progress import Progress

T = TypeVar("T")

MOST_TASKS_IN_FLIGHT = 50_000
_TASKS_PER_THREAD = 3
_STOP_WAIT_S = 60


def tasks_in_flight(threads: int) -> int:
    """The most tasks that the scheduler holds at once, for a cluster with `threads` worker threads in all."""
    return min(_TASKS_PER_THREAD * max(threads, 1), MOST_TASKS_IN_FLIGHT)


class Dispatch(Generic[T]):
    """Runs one step. A task is taken from `tasks` only when it is sent, so the sequence may make them on demand."""

    def __init__(
        self,
        connection: Connection,
        step: str,
        tasks: Sequence[Callable[[], T]],
        preflight: WorkerPreflight | None,
        note: Callable[[str], None],
    ) -> None:
        self._connection, self._step, self._tasks, self._preflight = connection, step, tasks, preflight
        self._name = f"{step.replace(' ', '-')}-{uuid.uuid4().hex[:12]}"
        self._supervisor = Supervisor(connection, step, tasks, note)
        self._open: dict[int, Watched] = {}
        self._running: dict[Any, tuple[distributed.Future, futures.Future[Outcome]]] = {}
        self._finished: queue.SimpleQueue[Key] = queue.SimpleQueue()

    def run(self, progress: Progress, weights: Sequence[int] | None, unit: str) -> list[T]:
        """Return the results, in order."""
        connection, count = self._connection, len(self._tasks)
        counter = ProgressCounter(weights, progress)
        results: list[Any] = [None] * count
        sent = 0
        progress.begin(self._step, count if weights is None else sum(weights), unit)
        try:
            self._send(
                connection.client.subscribe_topic, connection.topic, lambda event: self._hear(counter, *event[1])
            )
            while sent < count or self._open:
                room = tasks_in_flight(sum(connection.threads.values())) - len(self._open)
                for _ in range(min(room, count - sent)):
                    counter.open(sent)
                    self._open[sent] = Watched(counter.weight(sent))
                    self._submit(sent)
                    sent += 1
                with suppress(queue.Empty):
                    key = self._finished.get(timeout=POLL_S)
                    if key in self._running and (outcome := self._outcome(key)):
                        results[key[1]] = outcome.value
                        counter.finish(key[1])
                connection.check()
                if self._preflight:
                    self._preflight.check_workers()
                for verdict in self._supervisor.review(self._open, counter.total) if self._finished.empty() else ():
                    if verdict.kind in ("stalled", "unplaced"):
                        self._cancel(verdict.number)
                    self._submit(verdict.number, verdict.others)
        finally:
            counter.close()
            progress.end()
            with suppress(Exception):  # the scheduler may be what failed
                connection.client.unsubscribe_topic(connection.topic)
        return results

    def stop(self) -> None:
        """Cancel the remaining tasks, and wait until the started ones have ended."""
        connection, left = self._connection, self.forget()
        deadline = time.monotonic() + _STOP_WAIT_S
        if left:
            with suppress(EtlError):
                connection.ask(partial(connection.client.cancel, left))
                held = partial(has_tasks, self._name)
                while True in connection.ask_workers(held).values() and time.monotonic() < deadline:
                    time.sleep(POLL_S / 4)

    def forget(self) -> list[distributed.Future]:
        """Stop waiting for the tasks that are left."""
        running, self._running = self._running.values(), {}
        for _, fetch in running:
            with suppress(RuntimeError):  # the client's loop may have closed
                fetch.cancel()
        return [future for future, _ in running]

    def _submit(self, number: int, workers: Sequence[str] = ()) -> None:
        connection, task, watched = self._connection, self._tasks[number], self._open[number]
        if self._preflight and not number:
            self._preflight.require_code_of(task)
            self._preflight.check_workers()
        key, checks = (self._name, number, watched.sent), dict(self._preflight.checks) if self._preflight else {}
        # As bytes, so that the scheduler neither loads the task's libraries nor shows its credentials.
        call = partial(execute, dumps(task), key, checks, connection.topic, connection.patience)
        watched.attempts[key], watched.sent = Attempt(time.monotonic(), time.monotonic()), watched.sent + 1
        future = self._send(connection.client.submit, call, key=key, retries=RETRIES, workers=list(workers) or None)
        fetch = connection.start(partial(_fetch, future))
        self._running[key] = future, fetch
        fetch.add_done_callback(lambda _: self._finished.put(key))

    def _send(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception:  # Dask raises a bare Exception for a client that has closed
            self._connection.check()
            raise

    def _hear(
        self, counter: ProgressCounter, name: str, number: int, sent: int, done: int, run_s: float, is_active: bool
    ) -> None:
        """Take an attempt's sign of life, on the client's thread."""
        if (task := self._open.get(number)) and (attempt := task.attempts.get((name, number, sent))):
            attempt.started_at = time.monotonic() - run_s
            attempt.progress_at = time.monotonic() if is_active else attempt.progress_at
            counter.set(number, done)

    def _cancel(self, number: int) -> None:
        attempts = self._open[number].attempts
        while attempts:
            future, fetch = self._running.pop(attempts.popitem()[0])
            fetch.cancel()
            future.release()

    def _outcome(self, key: Key) -> Outcome | None:
        """The task's result, or None if this attempt has failed and another may still succeed."""
        (future, fetch), task = self._running.pop(key), self._open[key[1]]
        del task.attempts[key]
        outcome = fetch.result()
        # Otherwise the worker holds the result until the next garbage collection here, and `stop` waits for that.
        future.release()
        if (error := outcome.error) is None:
            self._cancel(key[1])
            self._supervisor.finished(self._open.pop(key[1]), outcome.duration_s, outcome.worker)
            return outcome
        if task.attempts and isinstance(error, StoreError | distributed.KilledWorker):
            return None
        if isinstance(error, StoreError) and len(task.failed_on) < RETRIES:
            self._submit(key[1], self._supervisor.store_failed(key[1], task, outcome.worker, error))
            return None
        if isinstance(error, distributed.KilledWorker) and self._preflight and not task.was_killed:
            # When a cluster's jobs end together, Dask hands a task from one dead worker to the next, and blames it.
            task.was_killed = True
            self._submit(key[1])
            return None
        if isinstance(error, distributed.KilledWorker):
            raise EtlError(
                f"Workers kept dying in the step `{self._step}`, most likely killed for lack of memory. "
                "Set --memory to what the machine really has free."
            )
        if isinstance(error, futures.CancelledError):
            raise self._connection.lost("it dropped the build's tasks")
        raise error


async def _fetch(future: distributed.Future) -> Outcome:
    try:
        return pickle.loads(await future)
    except Exception as error:
        # Unless the task raised it, an OSError is the connection breaking while its result was on the way.
        broken = isinstance(error, OSError) and future.status != "error"
        return Outcome(None, futures.CancelledError() if broken else error)
