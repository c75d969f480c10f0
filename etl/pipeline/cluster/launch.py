"""Open a Dask client for a local cluster, a running scheduler, or a cluster class that the spec names.

Each function registers its clean-up on the given exit stack.
"""

import inspect
import logging
import os
import pkgutil
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from typing import Any

import dask
import distributed

from etl.errors import EtlError, InputError, SpecError
from etl.pipeline.cluster.environment import WORKER_ENVIRONMENT
from etl.pipeline.cluster.nanny import LocalNanny
from etl.pipeline.cluster.processes import WorkerProcesses
from etl.pipeline.cluster.scaling import scale
from etl.spec.cluster import NamedCluster
from etl.storage.filesystems import without_secrets

_LOOPBACK = "127.0.0.1:0"
_CLOSE_S = 10

_SETTINGS = {
    "distributed.nanny.pre-spawn-environ": WORKER_ENVIRONMENT,
    # Tasks keep to their own budget. Dask can neither see nor spill what they hold, so a pause would last forever.
    "distributed.worker.memory.pause": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    # These timers wake the event loop, which takes the GIL from a task, for figures that nobody is shown.
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.cycle": "10s",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


def start_local(stack: ExitStack, processes: WorkerProcesses, workers: int) -> distributed.Client:
    # Dask cannot close a cluster that is half started. On Ctrl-C, leaving the pool waits until it has started.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(_start_local, stack, processes, workers).result()


def _start_local(stack: ExitStack, processes: WorkerProcesses, workers: int) -> distributed.Client:
    enter = stack.enter_context
    enter(_without_dask_logs())
    enter(dask.config.set(_SETTINGS))
    cluster = enter(
        distributed.LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            worker_class=LocalNanny,
            source=processes,
            memory_limit=0,
            host="127.0.0.1",
            dashboard_address=_LOOPBACK,
            worker_dashboard_address=_LOOPBACK,
            scheduler_kwargs={"dashboard": False},
            local_directory=enter(tempfile.TemporaryDirectory(prefix="etl-", ignore_cleanup_errors=True)),
            silence_logs=logging.CRITICAL,
        )
    )
    client = enter(distributed.Client(cluster, set_as_default=False))
    # Dask holds messages back to send them in batches, which would leave the workers idle between two steps.
    for stream in (client.scheduler_comm, *cluster.scheduler.stream_comms.values()):
        stream.interval = 0
    return client


def connect(stack: ExitStack, scheduler: str) -> distributed.Client:
    stack.enter_context(_without_dask_logs())
    place = without_secrets(scheduler)
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except ValueError as error:
        cause = without_secrets(str(error), scheduler)
        raise InputError(f"{place}: not a scheduler's address, such as tcp://host:8786 ({cause}).") from None
    except OSError as error:
        cause = without_secrets(str(error), scheduler)
        raise EtlError(f"{place}: no Dask scheduler answers here ({cause}).") from None
    stack.callback(_close_client, client)
    return client


def start_named(stack: ExitStack, named: NamedCluster) -> distributed.Client:
    kind = _cluster_class(named.kind)
    options = _on_loopback(kind, named.options)
    stack.enter_context(_as_parent_of_workers())
    try:
        cluster = kind(**options)
        stack.callback(cluster.close)
        scale(cluster, named)
        client = distributed.Client(cluster, set_as_default=False)
    except Exception as error:  # a class from anywhere may raise anything
        cause = error
        while isinstance(cause, RuntimeError) and isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        failure = SpecError if isinstance(cause, TypeError | ValueError) else EtlError
        finding = without_secrets(f"{type(cause).__name__}: {cause}", named.options)
        raise failure(f"cluster: `{named.kind}` did not start: {finding}") from None
    stack.callback(_close_client, client)
    return client


def _cluster_class(name: str) -> Any:
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise SpecError(f"cluster: `{name}` cannot be imported ({error}). Install it where the build starts.") from None
    is_cluster = inspect.isclass(kind) and all(hasattr(kind, method) for method in ("scale", "close", "get_client"))
    if not is_cluster and kind is not distributed.SSHCluster:
        raise SpecError(f"cluster: `{name}` is not a Dask cluster class, as `dask_jobqueue.SLURMCluster` is.")
    return kind


def _on_loopback(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Add loopback addresses to `options`: by default, a scheduler opens its dashboard to the whole network."""
    ancestors = {ancestor.__name__ for ancestor in getattr(kind, "__mro__", ())}
    if "LocalCluster" in ancestors:
        return {"host": "127.0.0.1", "dashboard_address": _LOOPBACK, "worker_dashboard_address": _LOOPBACK, **options}
    if "JobQueueCluster" in ancestors:
        configured = dask.config.get(f"jobqueue.{kind.job_cls.config_name}.scheduler-options", None)
        given = options.get("scheduler_options") or configured or {}
        return {**options, "scheduler_options": {"dashboard_address": _LOOPBACK, **given}}
    return options


def _close_client(client: distributed.Client) -> None:
    with suppress(OSError):  # a lost scheduler does not answer
        client.close(timeout=_CLOSE_S)


@contextmanager
def _as_parent_of_workers() -> Iterator[None]:
    with _restored_environment(), _without_main_module(), _without_dask_logs():
        yield


@contextmanager
def _restored_environment() -> Iterator[None]:
    """Dask passes variables to its workers by setting them in this process."""
    before = {name: os.environ.get(name) for name in [*WORKER_ENVIRONMENT, "__DASK_PARENT_PID"]}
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
    main.__spec__ = ModuleSpec("etl.pipeline.cluster.worker_main", None)
    try:
        yield
    finally:
        main.__spec__ = before


@contextmanager
def _without_dask_logs() -> Iterator[None]:
    """`silence_logs` quiets Dask's own handler, but not the root one, which Prefect sets up."""
    logger, client = logging.getLogger("distributed"), logging.getLogger("distributed.client")
    before = logger.level, client.level
    logger.setLevel(logging.ERROR)
    # It logs tracebacks for a lost scheduler, which the build reports in its own words.
    client.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(before[0])
        client.setLevel(before[1])
