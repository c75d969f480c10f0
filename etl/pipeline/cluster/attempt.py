"""One attempt at a task, on a worker.

The task gets a thread of its own. Dask's thread sends its signs of life, and can leave it behind if it hangs.
"""

import pickle
import re
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from contextvars import copy_context
from typing import Any, NamedTuple

import distributed
import psutil
from distributed.protocol.pickle import dumps
from distributed.utils import sync, thread_state

from etl.errors import EtlError
from etl.pipeline.cluster.preflight import Checks, first_finding
from etl.pipeline.cluster.reporting import reporter
from etl.pipeline.cluster.stalls import Patience
from etl.storage.cancellation import Cancelled, is_cancelled, stop_if_cancelled

Key = tuple[str, int, int]
"""The step's name in Dask, the task's number, and the attempt's."""

_REPORT_INTERVAL_S = 0.25
_LONGEST_STOP_S = 60
_THREAD_NAME = "etl-task"
_UNRELATED = re.compile(f"{_THREAD_NAME}|Dask-|Profile")


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None
    duration_s: float = 0
    worker: str = ""


class _Lease:
    """A task's right to use the stores. A worker that was frozen or cut off has not heard that it was overtaken."""

    def __init__(self, worker: distributed.Worker, key: Key, length_s: float) -> None:
        self._worker, self._key, self._length_s = worker, key, length_s
        self._task, self._renewed_at = worker.state.tasks.get(key), time.monotonic()

    def is_revoked(self) -> bool:
        """Dask cannot interrupt a task, and only marks it."""
        return self._worker.status.name in ("closing", "closed") or bool(self._task and self._task.state == "cancelled")

    def has_ended(self) -> bool:
        """Asks the scheduler once the lease is old, and waits for its answer."""
        if not self.is_revoked() and time.monotonic() - self._renewed_at > self._length_s:
            try:
                states = sync(self._worker.loop, self._worker.scheduler.get_task_status, keys=[self._key])
            except OSError:
                return True
            if states[self._key] != "processing":
                return True
            self._renewed_at = time.monotonic()
        return self.is_revoked()


def execute(task: bytes, key: Key, checks: Checks, topic: str, patience: Patience) -> bytes:
    """Run a task, and publish how it is getting on while it runs."""
    worker, started = distributed.get_worker(), time.monotonic()
    lease, result, pulse_s = _Lease(worker, key, patience.straggler_s / 2), Future[bytes](), patience.pulse_s
    done = reports = 0

    def report(amount: int) -> None:
        nonlocal done, reports
        done, reports = done + amount, reports + 1
        stop_if_cancelled()

    def run(dask_state: dict[str, Any]) -> None:
        # A user's function may call `get_worker` or `get_client`, which need this and the context.
        vars(thread_state).update(dask_state)
        reporter.set(report)
        is_cancelled.set(lease.has_ended)
        try:
            value, error = _outcome(task, checks, worker.address)
            result.set_result(dumps(Outcome(value, error, time.monotonic() - started, worker.address)))
        except Cancelled:
            result.set_exception(distributed.Reschedule())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(
        target=copy_context().run, args=[run, dict(vars(thread_state))], name=_THREAD_NAME, daemon=True
    )
    thread.start()
    seen, usage, sent_at, wanted_at = 0, None, started, started
    while not wait([result], min(pulse_s, _REPORT_INTERVAL_S)).done:
        now = time.monotonic()
        wanted_at = wanted_at if lease.is_revoked() else now
        if reports != seen or now - sent_at >= pulse_s:
            before, usage = usage, None if reports != seen else _processor_times(thread, worker.thread_id)
            is_active, seen, sent_at = usage is None or usage != before, reports, now
            worker.log_event(topic, [*key, done, now - started, is_active])
            if lease.is_revoked() and (not is_active or now - wanted_at > _LONGEST_STOP_S):
                raise distributed.Reschedule
    return result.result()


def has_tasks(name: str, dask_worker: distributed.Worker) -> bool:
    """Whether the worker runs a task of this step, or has yet to hear that it need not."""
    return any(isinstance(key, tuple) and key[0] == name for key in dask_worker.state.tasks)


def _outcome(task: bytes, checks: Checks, address: str) -> tuple[Any, EtlError | None]:
    """Our own errors are returned, not raised. Dask would retry bad input, and a store's failure on the same worker."""
    if finding := first_finding(checks):
        return None, EtlError(f"The worker at {address} {finding}")
    try:
        call = pickle.loads(task)
    except (ImportError, AttributeError) as error:
        return None, EtlError(f"The worker at {address} cannot load a task: {error}. Install the same code everywhere.")
    try:
        return call(), None
    except EtlError as error:
        # Dask logs the chain of causes, and a driver's own message may quote a signed address.
        error.__cause__ = error.__context__ = None
        return None, error


def _processor_times(task: threading.Thread, event_loop: int) -> dict[int, float]:
    """By thread and child process, for all that may be working for the task: not Dask's own, nor other tasks."""
    unrelated = {
        thread.native_id
        for thread in threading.enumerate()
        if thread is not task and (thread.ident == event_loop or _UNRELATED.search(thread.name))
    }
    process = psutil.Process()
    times = {own.id: own.user_time + own.system_time for own in process.threads() if own.id not in unrelated}
    for child in process.children(recursive=True):
        with suppress(psutil.Error):  # it has just ended
            times[child.pid] = sum(child.cpu_times()[:4])
    return times
