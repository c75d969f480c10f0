"""Send one step's tasks to Dask, a limited number at a time, and collect their progress, results and errors."""

import pickle
import queue
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import distributed
from distributed.protocol.pickle import dumps

from etl.errors import EtlError, StoreError
from etl.pipeline.cluster.connection import POLL_S, Connection
from etl.pipeline.cluster.executor import RETRIES
from etl.pipeline.cluster.reporting import reporter
from etl.progress import Progress

T = TypeVar("T")

MOST_TASKS_IN_FLIGHT = 50_000
_TASKS_PER_THREAD = 3
_REPORT_INTERVAL_S = 0.25
_STOP_WAIT_S = 60


def tasks_in_flight(threads: int) -> int:
    """The most tasks that the scheduler holds at once, for a cluster with `threads` worker threads in all."""
    return min(_TASKS_PER_THREAD * max(threads, 1), MOST_TASKS_IN_FLIGHT)


class Dispatch(Generic[T]):
    """Runs one step. A task is taken from `tasks` only when it is sent, so the sequence may make them on demand."""

    def __init__(self, connection: Connection, step: str, tasks: Sequence[Callable[[], T]]) -> None:
        self._connection, self._step, self._tasks = connection, step, tasks
        self._name = f"{step.replace(' ', '-')}-{uuid.uuid4().hex[:12]}"
        self._running: dict[int, tuple[distributed.Future, futures.Future[_Outcome]]] = {}
        self._finished: queue.SimpleQueue[int] = queue.SimpleQueue()

    def run(self, progress: Progress, weights: Sequence[int] | None, unit: str, poll: Callable[[], None]) -> list[T]:
        """Return the results, in order. `poll` is called often while waiting, and may raise."""
        connection, count = self._connection, len(self._tasks)
        counter = _ProgressCounter(weights, progress)
        results: list[Any] = [None] * count
        sent = 0
        progress.begin(self._step, count if weights is None else sum(weights), unit)
        try:
            self._send(connection.client.subscribe_topic, self._name, lambda event: counter.set(*event[1]))
            while sent < count or self._running:
                room = tasks_in_flight(sum(connection.threads.values())) - len(self._running)
                for _ in range(min(room, count - sent)):
                    counter.open(sent)
                    self._submit(sent)
                    sent += 1
                with suppress(queue.Empty):
                    number = self._finished.get(timeout=POLL_S)
                    results[number] = self._result(number)
                    counter.finish(number)
                connection.check()
                poll()
        finally:
            counter.close()
            progress.end()
            with suppress(Exception):  # the scheduler may be what failed
                connection.client.unsubscribe_topic(self._name)
        return results

    def stop(self) -> None:
        """Cancel the remaining tasks, and wait until the started ones have ended."""
        connection, left = self._connection, self.forget()
        deadline = time.monotonic() + _STOP_WAIT_S
        if left:
            with suppress(EtlError):
                connection.ask(partial(connection.client.cancel, left))
                held = partial(connection.client.run, _has_tasks, self._name, on_error="ignore")
                while any(connection.ask(held).values()) and time.monotonic() < deadline:
                    time.sleep(POLL_S / 4)

    def forget(self) -> list[distributed.Future]:
        """Stop waiting for the tasks that are left."""
        running, self._running = self._running.values(), {}
        for _, fetch in running:
            with suppress(RuntimeError):  # the client's loop may have closed
                fetch.cancel()
        return [future for future, _ in running]

    def _submit(self, number: int) -> None:
        # As bytes, so that the scheduler neither loads the task's libraries nor shows its credentials.
        call = (_execute, dumps(self._tasks[number]), self._name, number)
        future = self._send(self._connection.client.submit, *call, key=(self._name, number), retries=RETRIES)
        fetch = self._connection.start(partial(_fetch, future))
        self._running[number] = future, fetch
        fetch.add_done_callback(lambda _: self._finished.put(number))

    def _send(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        try:
            return method(*arguments, **options)
        except Exception:  # Dask raises a bare Exception for a client that has closed
            self._connection.check()
            raise

    def _result(self, number: int) -> T:
        future, fetch = self._running.pop(number)
        outcome = fetch.result()
        # Otherwise the worker holds the result until the next garbage collection here, and `stop` waits for that.
        future.release()
        if isinstance(outcome.error, distributed.KilledWorker):
            raise EtlError(
                f"Workers kept dying in the step `{self._step}`, most likely killed for lack of memory. "
                "Set --memory to what the machine really has free."
            )
        if isinstance(outcome.error, futures.CancelledError):
            raise self._connection.lost("it dropped the build's tasks")
        if outcome.error is not None:
            raise outcome.error
        return outcome.value


class _Outcome(NamedTuple):
    value: Any
    error: BaseException | None


class _AbandonedError(Exception):
    """The build that asked for this task has failed, or was killed."""


async def _fetch(future: distributed.Future) -> _Outcome:
    try:
        return _Outcome(*pickle.loads(await future))
    except Exception as error:
        # Unless the task raised it, an OSError is the connection breaking while its result was on the way.
        broken = isinstance(error, OSError) and future.status != "error"
        return _Outcome(None, futures.CancelledError() if broken else error)


def _execute(task: bytes, name: str, number: int) -> bytes:
    """Run a task on a worker. An error in the input is returned, not raised, so that Dask does not retry it."""
    done, reported_at = 0, time.monotonic()
    worker = distributed.get_worker()
    task_state = worker.state.tasks.get((name, number))

    def send(amount: int) -> None:
        nonlocal done, reported_at
        done += amount
        # Dask cannot interrupt a task, and only marks it.
        if task_state is not None and task_state.state == "cancelled":
            raise _AbandonedError
        if time.monotonic() - reported_at >= _REPORT_INTERVAL_S:
            reported_at = time.monotonic()
            worker.log_event(name, [number, done])

    token = reporter.set(send)
    try:
        return dumps((pickle.loads(task)(), None))
    except StoreError as error:
        # Dask logs the chain of causes, and a driver's own message may quote a signed address.
        error.__cause__ = error.__context__ = None
        raise
    except EtlError as error:
        error.__cause__ = error.__context__ = None
        return dumps((None, error))
    finally:
        reporter.reset(token)


def _has_tasks(name: str, dask_worker: distributed.Worker) -> bool:
    """Whether the worker runs a task of this step, or has yet to hear that it need not."""
    return any(isinstance(key, tuple) and key[0] == name for key in dask_worker.state.tasks)


class _ProgressCounter:
    """Adds up the tasks' progress. A task's reports come on another thread, and can arrive after its result."""

    def __init__(self, weights: Sequence[int] | None, progress: Progress) -> None:
        self._weights, self._progress = weights, progress
        self._open: dict[int, int] = {}
        self._total = 0
        self._lock = threading.RLock()

    def open(self, number: int) -> None:
        self._open[number] = 0

    def set(self, number: int, done: int) -> None:
        with self._lock:
            if number in self._open:
                gain = max(0, min(done, self._weight(number)) - self._open[number])
                self._open[number] += gain
                self._total += gain
                self._progress.advance(self._total)

    def finish(self, number: int) -> None:
        with self._lock:
            self.set(number, self._weight(number))
            del self._open[number]

    def close(self) -> None:
        with self._lock:
            self._open.clear()

    def _weight(self, number: int) -> int:
        return 1 if self._weights is None else self._weights[number]
