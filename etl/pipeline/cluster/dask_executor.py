"""`DaskExecutor`, on a local cluster, a cluster that the spec names or a running one, and `open_executor`.

Dask is imported only when the first task is sent, so a very small build and an invalid spec never wait for it.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from etl.errors import EtlError, InputError
from etl.options import parse_duration
from etl.pipeline.budget import Budget, local_budget, shared_budget
from etl.pipeline.cluster.connection import WORKERLESS_S, ClusterLostError, Connection
from etl.pipeline.cluster.executor import Check, Executor, LocalExecutor
from etl.pipeline.cluster.preflight import WorkerPreflight
from etl.pipeline.cluster.processes import WorkerProcesses
from etl.pipeline.cluster.stalls import Patience
from etl.progress import Progress
from etl.spec.cluster import NamedCluster
from etl.spec.run_options import STALL_TIMEOUT, RunOptions

if TYPE_CHECKING:
    import distributed

    from etl.pipeline.cluster.dispatch import Dispatch

T = TypeVar("T")


def open_executor(
    options: RunOptions, client: "distributed.Client | None" = None, named: NamedCluster | None = None
) -> Executor:
    """A run's executor, not yet started. `workers`, `scheduler` and `client` override the spec's `named` cluster."""
    workers, scheduler = options.workers, options.scheduler
    choices = sum(choice is not None for choice in (workers, scheduler, client))
    if choices > 1:
        raise InputError("Give only one of --workers, --scheduler and a client: each chooses the cluster.")
    if client is not None:
        import distributed

        if not isinstance(client, distributed.Client) or client.asynchronous:
            raise InputError("`client` must be a `distributed.Client` that is not asynchronous.")
    return DaskExecutor(
        workers=workers,
        memory=options.memory,
        scheduler=scheduler,
        client=client,
        named=None if choices else named,
        stall_timeout=options.stall_timeout,
    )


class DaskExecutor(Executor):
    """Runs tasks on the cluster of `client`, `scheduler` or `named`, or else on local processes that it starts."""

    def __init__(
        self,
        *,
        workers: int | None = None,
        memory: int | str | None = None,
        scheduler: str | None = None,
        client: "distributed.Client | None" = None,
        named: NamedCluster | None = None,
        stall_timeout: str | None = None,
    ) -> None:
        self._workers, self._memory = workers, memory
        self._patience = Patience(parse_duration(stall_timeout or STALL_TIMEOUT))
        # A task that runs in this process can be neither watched nor retried elsewhere.
        self._wants_workers = workers is not None or stall_timeout is not None
        self._note = Progress().note
        self._scheduler, self._client, self._named = scheduler, client, named
        self.is_local = scheduler is None and client is None and named is None
        self._budget = local_budget(workers, memory) if self.is_local else None
        self._stack = ExitStack()
        self._processes: WorkerProcesses | None = None
        self._connection: Connection | None = None
        self._preflight: WorkerPreflight | None = None
        self._unfinished: list[Dispatch[Any]] = []

    def close(self) -> None:
        while self._unfinished:
            self._unfinished.pop().forget()
        self._processes = self._connection = self._preflight = None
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
                    self._note("Waiting for the cluster's first worker.")
                    self.run("wait for a worker", [int], Progress())
                    connection.count_workers()
                self._check_workers()
                sizes = [(worker.threads, worker.memory_bytes) for worker in connection.survey().workers.values()]
            # Workers that still wait in a queue are assumed to be like the first, and get their share of --memory.
            awaited = (self._named.workers or 0) - len(sizes) if self._named else 0
            self._budget = shared_budget(sizes + sizes[:1] * awaited, self._memory)
        return self._budget

    def send_notes_to(self, progress: Progress) -> None:
        self._note = progress.note

    def for_work(self, *, small: bool) -> Executor:
        if small and self.is_local and not self._wants_workers and self._connection is None:
            return LocalExecutor(self.budget)
        if self.is_local:
            # They load while the build is planned.
            self._local_processes()
        return self

    def require(self, check: Check) -> None:
        if not self.is_local:
            self._ready()
            assert self._preflight is not None
            self._preflight.require(check)
            self._check_workers()

    def run(
        self,
        step: str,
        tasks: Sequence[Callable[[], T]],
        progress: Progress,
        weights: Sequence[int] | None = None,
        unit: str = "tasks",
    ) -> list[T]:
        if not len(tasks):
            return []
        from etl.pipeline.cluster.dispatch import Dispatch

        connection = self._ready()
        if type(progress) is not Progress:
            # A step that shows no progress must still say what it waits for.
            self._note = progress.note
        dispatch = Dispatch(connection, step, tasks, self._preflight, self._note)
        self._unfinished.append(dispatch)
        try:
            results = dispatch.run(progress, weights, unit)
        except ClusterLostError:
            raise
        except Exception:
            # A worker that joined a moment ago may fail the preflight, which explains more than its task's error does.
            with suppress(ClusterLostError):
                connection.count_workers()
                self._check_workers()
            raise
        self._unfinished.remove(dispatch)
        return results

    def dask_scheduler(self) -> object:
        """The caller's own client goes before a local cluster, since a persisted collection lies there."""
        from distributed import Client

        with suppress(ValueError):
            if self.is_local:
                return Client.current()
        return self._ready().compute

    def call_everywhere(self, function: Callable[[], None]) -> None:
        if connection := self._connection:
            with suppress(EtlError):
                connection.ask_workers(function)
        function()

    def stop_tasks(self) -> None:
        if self.is_local:
            # Dask cannot interrupt a task, but ending its process does.
            self.close()
        while self._unfinished:
            self._unfinished.pop().stop()
        if self._preflight:
            self._preflight.reset()

    def _local_processes(self) -> WorkerProcesses:
        if self._processes is None:
            self._processes = WorkerProcesses(self.budget.workers)
            self._stack.callback(self._processes.close)
        return self._processes

    def _connected(self) -> Connection:
        if self._connection is None:
            from etl.pipeline.cluster import launch

            if self._client is not None:
                client = self._client
            elif self._scheduler is not None:
                client = launch.connect(self._stack, self._scheduler)
            elif self._named is not None:
                client = launch.start_named(self._stack, self._named)
            else:
                client = launch.start_local(self._stack, self._local_processes(), self.budget.workers)
            self._connection = Connection(client, self._patience, self._named.wait_s if self._named else WORKERLESS_S)
        return self._connection

    def _ready(self) -> Connection:
        """Connect, and check the workers that are there. An adaptive cluster may have none yet."""
        connection = self._connected()
        if self._preflight is None and not self.is_local:
            self._preflight = WorkerPreflight(connection)
        if not connection.threads:
            connection.count_workers()
        self._check_workers()
        return connection

    def _check_workers(self) -> None:
        if self._preflight:
            self._preflight.check_workers()
