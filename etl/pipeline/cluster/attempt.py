"""One attempt at a task, on a worker.

The task gets a thread of its own. Dask's thread sends its signs of life, and can leave it behind if it hangs.
"""

import pickle
import re
import threading
import time
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any, NamedTuple

import distributed
import psutil
from distributed.protocol.pickle import dumps

from etl.errors import EtlError, StoreError
from etl.pipeline.cluster.preflight import Checks, first_finding
from etl.pipeline.cluster.reporting import reporter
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


def execute(task: bytes, key: Key, checks: Checks, topic: str, pulse_s: float) -> bytes:
    """Run a task, and publish how it is getting on at least every `pulse_s`."""
    worker, started = distributed.get_worker(), time.monotonic()
    task_state, result = worker.state.tasks.get(key), Future[bytes]()
    done = reports = 0

    def cancelled() -> bool:
        # Dask cannot interrupt a task, and only marks it.
        return (task_state is not None and task_state.state == "cancelled") or worker.status.name in (
            "closing",
            "closed",
        )

    def report(amount: int) -> None:
        nonlocal done, reports
        done, reports = done + amount, reports + 1
        stop_if_cancelled()

    def run() -> None:
        reporter.set(report)
        is_cancelled.set(cancelled)
        try:
            result.set_result(dumps(Outcome(*_outcome(task, checks, worker.address), time.monotonic() - started)))
        except Cancelled:
            result.set_exception(distributed.Reschedule())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name=_THREAD_NAME, daemon=True)
    thread.start()
    seen, usage, sent_at, wanted_at = 0, None, started, started
    while not wait([result], min(pulse_s, _REPORT_INTERVAL_S)).done:
        now = time.monotonic()
        wanted_at = wanted_at if cancelled() else now
        if reports != seen or now - sent_at >= pulse_s:
            before, usage = usage, None if reports != seen else _processor_times(thread, worker.thread_id)
            is_active, seen, sent_at = usage is None or usage != before, reports, now
            worker.log_event(topic, [*key, done, now - started, is_active])
            if cancelled() and (not is_active or now - wanted_at > _LONGEST_STOP_S):
                raise distributed.Reschedule
    return result.result()


def has_tasks(name: str, dask_worker: distributed.Worker) -> bool:
    """Whether the worker runs a task of this step, or has yet to hear that it need not."""
    return any(isinstance(key, tuple) and key[0] == name for key in dask_worker.state.tasks)


def _outcome(task: bytes, checks: Checks, address: str) -> tuple[Any, EtlError | None]:
    """An error in the input is returned, not raised, so that Dask does not retry it."""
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
        if isinstance(error, StoreError):
            raise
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
