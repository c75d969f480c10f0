"""The Dask cluster that a build runs on: a local one, one that the spec names, or one that is already running.

Dask is imported only when a task needs it, which those of a very small build do not.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Self, TypeVar

from etl.errors import EtlError, InputError, StoreError
from etl.pipeline.budget import Budget, local_budget, memory_bytes, shared_budget
from etl.pipeline.cluster.connection import RETRIES, ClusterLostError, Connection
from etl.pipeline.cluster.preflight import Check, WorkerPreflight
from etl.progress import Progress
from etl.spec.cluster import NamedCluster

if TYPE_CHECKING:
    import distributed

    from etl.pipeline.cluster.dispatch import Dispatch

T = TypeVar("T")

_LOT_BYTES, _LOT_TASKS = 4 << 20, 32


class Executor:
    """Runs tasks. Nothing starts until the first is asked for, so a faulty spec costs no start-up.

    `named` is the spec's cluster, which gives way to `workers`, `scheduler` and `client`.
    """

    def __init__(
        self,
        *,
        workers: int | None = None,
        memory: int | str | None = None,
        scheduler: str | None = None,
        client: "distributed.Client | None" = None,
        named: NamedCluster | None = None,
    ) -> None:
        choices = sum(choice is not None for choice in (workers, scheduler, client))
        if choices > 1:
            raise InputError("Give only one of --workers, --scheduler and a client: each chooses the cluster.")
        if client is not None and not _is_usable(client):
            raise InputError("`client` must be a `distributed.Client` that is not asynchronous.")
        self._memory = None if memory is None else memory_bytes(memory)
        self._scheduler, self._given = scheduler, client
        self._named = None if choices else named
        self.is_local = scheduler is None and client is None and self._named is None
        self._budget = local_budget(workers, memory) if self.is_local else None
        self._may_stay, self._stays = self.is_local and workers is None, False
        self._stack = ExitStack()
        self._connection: Connection | None = None
        self._admission: WorkerPreflight | None = None
        self._unfinished: list[Dispatch[Any]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._unfinished:
            self._unfinished.pop().forget()
        self._connection = self._admission = None
        self._stack.close()

    @property
    def client(self) -> "distributed.Client":
        return self._connected().client

    @property
    def budget(self) -> Budget:
        if self._budget is None:
            connection, sizes = self._ready(), list[tuple[int, int]]()
            while not sizes:
                if not connection.count_workers():
                    # An adaptive cluster starts a worker only once it has a task.
                    self.run("wait for a worker", [int], Progress())
                    connection.count_workers()
                self._admit()
                sizes = list(connection.ask(partial(connection.client.run, _worker_size, on_error="ignore")).values())
            # Those that still wait in a queue will be like the first, and have their share of --memory.
            awaited = (self._named.workers or 0) - len(sizes) if self._named else 0
            self._budget = shared_budget(sizes + sizes[:1] * awaited, self._memory)
        return self._budget

    def for_work(self, *, small: bool) -> "Executor":
        """Little work is done in this process, sooner than workers would start, unless some were asked for."""
        self._stays = small and self._may_stay and self._connection is None
        return self

    def require(self, check: Check) -> None:
        """See that every worker passes a check, now and as more join. A local cluster's need none."""
        if not self.is_local:
            self._ready()
            assert self._admission is not None
            self._admission.require(check)
            self._admit()

    def run(
        self,
        step: str,
        tasks: Sequence[Callable[[], T]],
        progress: Progress,
        weights: Sequence[int] | None = None,
        unit: str = "tasks",
    ) -> list[T]:
        """The tasks' results, in order. At most `tasks_in_flight` are taken from `tasks` and unfinished at any time."""
        if not len(tasks):
            return []
        if self._stays:
            return _run_here(step, tasks, progress, weights or [1] * len(tasks), unit)
        from etl.pipeline.cluster.dispatch import Dispatch

        connection = self._ready()
        dispatch = Dispatch(connection, step, tasks)
        self._unfinished.append(dispatch)
        try:
            results = dispatch.run(progress, weights, unit, self._admit)
        except ClusterLostError:
            raise
        except Exception:
            # A worker that joined a moment ago may be unfit, which would explain more than its task's error does.
            with suppress(ClusterLostError):
                connection.count_workers()
                self._admit()
            raise
        self._unfinished.remove(dispatch)
        return results

    def run_in_lots(
        self, step: str, tasks: Sequence[Callable[[], T]], sizes: Sequence[int], progress: Progress
    ) -> list[T]:
        """As `run`. Neighbours that have few bytes to work on go as one task, which costs more than their work."""
        lots: list[list[Callable[[], T]]] = []
        room = 0
        for task, size_bytes in zip(tasks, sizes, strict=True):
            if not lots or size_bytes > room or len(lots[-1]) == _LOT_TASKS:
                lots.append([])
                room = _LOT_BYTES
            lots[-1].append(task)
            room -= size_bytes
        results = self.run(step, [partial(_in_turn, lot) for lot in lots], progress, list(map(len, lots)))
        return [result for own in results for result in own]

    def everywhere(self, tidy: Callable[[], None]) -> None:
        """Call a function here and in every worker that can still be reached."""
        if connection := self._connection:
            with suppress(EtlError):
                connection.ask(partial(connection.client.run, tidy, on_error="ignore"))
        tidy()

    def stop_tasks(self) -> None:
        """After a failure: see that no task is still writing. Dask cannot interrupt one, but its process can end."""
        if self.is_local:
            self.close()
        while self._unfinished:
            self._unfinished.pop().stop()

    def _connected(self) -> Connection:
        if self._connection is None:
            from etl.pipeline.cluster import launch

            if self._given is not None:
                client = self._given
            elif self._scheduler is not None:
                client = launch.connect(self._stack, self._scheduler)
            elif self._named is not None:
                client = launch.start_named(self._stack, self._named)
            else:
                client = launch.start_local(self._stack, self.budget.workers)
            self._connection = Connection(client)
        return self._connection

    def _ready(self) -> Connection:
        """The connection, with the workers that it has now checked. An adaptive cluster may have none as yet."""
        connection = self._connected()
        if self._admission is None and not self.is_local:
            self._admission = WorkerPreflight(connection)
        if not connection.threads:
            connection.count_workers()
        self._admit()
        return connection

    def _admit(self) -> None:
        if self._admission:
            self._admission.admit()


def _is_usable(client: object) -> bool:
    import distributed

    return isinstance(client, distributed.Client) and not client.asynchronous


def _run_here(
    step: str, tasks: Sequence[Callable[[], T]], progress: Progress, weights: Sequence[int], unit: str
) -> list[T]:
    results = []
    progress.begin(step, sum(weights), unit)
    try:
        for task, done in zip(tasks, accumulate(weights), strict=True):
            results.append(_retried(task))
            progress.advance(done)
    finally:
        progress.end()
    return results


def _retried(task: Callable[[], T]) -> T:
    for _ in range(RETRIES):
        with suppress(StoreError):
            return task()
    return task()


def _in_turn(tasks: Sequence[Callable[[], T]]) -> list[T]:
    return [task() for task in tasks]


def _worker_size(dask_worker: "distributed.Worker") -> tuple[int, int]:
    return dask_worker.state.nthreads, dask_worker.memory_manager.memory_limit or 0
