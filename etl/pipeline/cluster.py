"""The Dask cluster that a build runs on: a local one, started and stopped here, or the user's own."""

import atexit
import logging
import os
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib.machinery import ModuleSpec
from typing import Any, Self, TypeVar

import dask
import distributed

from etl.errors import EtlError, InputError, StoreError
from etl.pipeline.budget import Budget, local_budget, shared_budget
from etl.progress import Progress

T = TypeVar("T")

_RETRIES = 2
_WAIT_FOR_WORKERS_S = 600
_REPORT_INTERVAL_S = 0.25
_TASKS_AHEAD = 3

_WORKER_ENVIRONMENT = {
    # One allocator for Arrow and NumPy, so that each reuses what the other freed. It keeps freed memory rather
    # than fault it in again, which Dask's own setting would make a large share of the work.
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_ARENA_MAX": "1",
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_SETTINGS = {
    "distributed.nanny.pre-spawn-environ": _WORKER_ENVIRONMENT,
    # Tasks keep to their own budget. Dask can neither see nor spill what they hold, so a pause would last forever.
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}

_reporter: ContextVar[Callable[[int], None] | None] = ContextVar("reporter", default=None)


def report(amount: int) -> None:
    """Called in a task: this much more of its weight is done."""
    if reporter := _reporter.get():
        reporter(amount)


class Cluster:
    """Runs tasks. Nothing starts until the first is asked for, so a faulty spec costs no start-up."""

    def __init__(
        self,
        *,
        workers: int | None = None,
        memory: int | str | None = None,
        scheduler: str | None = None,
        client: distributed.Client | None = None,
    ) -> None:
        if sum(choice is not None for choice in (workers, scheduler, client)) > 1:
            raise InputError("Give only one of --workers, --scheduler and a client: each chooses the cluster.")
        self._memory = memory
        self._scheduler = scheduler
        self._client = client
        self._is_ours = scheduler is None and client is None
        self._budget = local_budget(workers, memory) if self._is_ours else None
        self._stack = ExitStack()
        self._running: list[distributed.Future] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stack.close()
        if self._is_ours or self._scheduler:
            self._client = None

    @property
    def client(self) -> distributed.Client:
        if self._client is None:
            self._client = self._start() if self._is_ours else self._connect()
        return self._client

    @property
    def budget(self) -> Budget:
        if self._budget is None:
            try:
                self.client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS_S)
            except TimeoutError:
                raise EtlError(f"No worker joined the cluster within {_WAIT_FOR_WORKERS_S} s.") from None
            workers = self.client.run(_worker_size).values()
            self._budget = shared_budget(list(workers), self._memory)
        return self._budget

    def run(
        self,
        step: str,
        tasks: Sequence[Callable[[], T]],
        progress: Progress,
        weights: Sequence[int] | None = None,
        unit: str = "tasks",
    ) -> list[T]:
        """The tasks' results, in order. Only a few a worker are with the scheduler at any time."""
        if not tasks:
            return []
        client, topic = self.client, f"etl-{uuid.uuid4().hex}"
        tally = _Tally(weights or [1] * len(tasks), progress)
        results: dict[int, T] = {}
        numbers: dict[distributed.Future, int] = {}
        waiting = iter(enumerate(tasks))
        finished = distributed.as_completed(loop=client.loop)

        def submit() -> None:
            if (entry := next(waiting, None)) is not None:
                key = (f"{step.replace(' ', '-')}-{topic[4:12]}", entry[0])
                future = client.submit(_Task(entry[1], topic, entry[0]), key=key, retries=_RETRIES)
                numbers[future] = entry[0]
                finished.add(future)

        progress.begin(step, sum(tally.weights), unit)
        client.subscribe_topic(topic, lambda event: tally.set(*event[1]))
        try:
            for _ in range(_TASKS_AHEAD * self.budget.workers):
                submit()
            for future in finished:
                number = numbers.pop(future)
                results[number] = _result(future, step)
                tally.set(number, tally.weights[number])
                submit()
        finally:
            self._running = list(numbers)
            tally.close()
            progress.end()
            with suppress(Exception):  # the scheduler may be what failed
                client.unsubscribe_topic(topic)
        return [results[number] for number in range(len(tasks))]

    def everywhere(self, tidy: Callable[[], None]) -> None:
        """Call a function here and in every worker that can still be reached."""
        if self._client is not None:
            with suppress(Exception):
                self._client.run(tidy, on_error="ignore")
        tidy()

    def stop_tasks(self) -> None:
        """After a failure: see that no task is still writing. Dask cannot interrupt one, but its process can end."""
        if self._is_ours:
            self.close()
        elif self._running:
            with suppress(Exception):
                distributed.wait(self._running, timeout=60)
        self._running = []

    def _start(self) -> distributed.Client:
        enter = self._stack.enter_context
        enter(_restored_environment())
        enter(_without_main_module())
        enter(_without_dask_chatter())
        enter(dask.config.set(_SETTINGS))
        cluster = enter(
            distributed.LocalCluster(
                n_workers=self.budget.workers,
                threads_per_worker=1,
                processes=True,
                memory_limit=0,
                host="127.0.0.1",
                dashboard_address="127.0.0.1:0",
                worker_dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                local_directory=enter(tempfile.TemporaryDirectory(prefix="etl-", ignore_cleanup_errors=True)),
                silence_logs=logging.CRITICAL,
            )
        )
        client = enter(distributed.Client(cluster, set_as_default=False))
        client.run(_set_up_worker)
        return client

    def _connect(self) -> distributed.Client:
        try:
            return self._stack.enter_context(distributed.Client(self._scheduler, set_as_default=False))
        except (OSError, ValueError) as error:
            raise EtlError(f"{self._scheduler}: no Dask scheduler answers here ({error}).") from None


class _Task:
    """A call that Dask does not look into. A fault in the input comes back as a value, since a retry cannot help."""

    def __init__(self, call: Callable[[], Any], topic: str, number: int) -> None:
        self._call, self._topic, self._number = call, topic, number

    def __call__(self) -> Any:
        done, reported_at = 0, time.monotonic()
        worker = distributed.get_worker()

        def send(amount: int) -> None:
            nonlocal done, reported_at
            done += amount
            if time.monotonic() - reported_at >= _REPORT_INTERVAL_S:
                reported_at = time.monotonic()
                worker.log_event(self._topic, [self._number, done])

        token = _reporter.set(send)
        try:
            return _Outcome(self._call(), None)
        except StoreError:
            raise
        except EtlError as error:
            return _Outcome(None, error)
        finally:
            _reporter.reset(token)


class _Outcome:
    def __init__(self, value: Any, error: EtlError | None) -> None:
        self.value, self.error = value, error


class _Tally:
    """How much of each task is done. A task's own reports can arrive after its result."""

    def __init__(self, weights: Sequence[int], progress: Progress) -> None:
        self.weights = weights
        self._done = [0] * len(weights)
        self._progress = progress

    def set(self, number: int, done: int) -> None:
        self._done[number] = max(self._done[number], min(done, self.weights[number]))
        self._progress.advance(sum(self._done))

    def close(self) -> None:
        self._progress = Progress()


def _result(future: distributed.Future, step: str) -> Any:
    try:
        outcome = future.result()
    except distributed.KilledWorker:
        raise EtlError(
            f"Workers kept dying in the step `{step}`, most likely killed for lack of memory. "
            "Set --memory to what the machine really has free."
        ) from None
    if outcome.error is not None:
        raise outcome.error
    return outcome.value


def _set_up_worker() -> None:
    # Unloading the libraries in good order takes seconds, and a worker that has closed holds nothing of value.
    atexit.register(os._exit, 0)
    # Ctrl-C reaches every process, and each worker would print a traceback. The driver stops them instead.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _worker_size(dask_worker: distributed.Worker) -> tuple[int, int]:
    return dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or 0


@contextmanager
def _restored_environment() -> Iterator[None]:
    """Dask passes variables to its workers by setting them in this process."""
    before = {name: os.environ.get(name) for name in [*_WORKER_ENVIRONMENT, "PYTHONHASHSEED", "__DASK_PARENT_PID"]}
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _without_main_module() -> Iterator[None]:
    """Keep workers from running the user's script again, so that it needs no `__main__` guard."""
    main = sys.modules["__main__"]
    before = getattr(main, "__spec__", None)
    main.__spec__ = ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = before


@contextmanager
def _without_dask_chatter() -> Iterator[None]:
    """`silence_logs` quiets Dask's own handler, but not the root one, which Prefect sets up."""
    logger = logging.getLogger("distributed")
    before = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(before)
