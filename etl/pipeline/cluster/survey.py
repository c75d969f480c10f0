"""Ask the scheduler what state its workers are in, and where tasks are. It imports this module, so keep that light."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import psutil

if TYPE_CHECKING:
    import distributed


class WorkerStatus(NamedTuple):
    threads: int
    memory_bytes: int
    """Its limit, or 0."""
    status: str
    """Dask's word, such as `running` or `paused`."""
    silent_s: float
    """Since its last heartbeat."""
    tasks: int
    """How many it has been given, by any client."""
    is_empty: bool
    """It runs no task and holds no result."""
    nanny: str | None
    """The address of the process that can restart it."""


class Place(NamedTuple):
    state: str
    """Dask's word, such as `queued`, `no-worker`, `processing` or `memory`."""
    worker: str | None


class Survey(NamedTuple):
    workers: dict[str, WorkerStatus]
    places: dict[Any, Place]


def survey(keys: Sequence[Any], dask_scheduler: "distributed.Scheduler") -> Survey:
    from distributed.metrics import time

    workers = {
        address: WorkerStatus(
            threads=worker.nthreads,
            memory_bytes=worker.memory_limit or 0,
            status=worker.status.name,
            silent_s=time() - worker.last_seen,
            tasks=len(worker.processing),
            is_empty=not (worker.executing or worker.has_what),
            nanny=worker.nanny,
        )
        for address, worker in dask_scheduler.workers.items()
    }
    places = {}
    for task in filter(None, map(dask_scheduler.tasks.get, keys)):
        holder = task.processing_on or next(iter(task.who_has or ()), None)
        places[task.key] = Place(task.state, holder.address if holder else None)
    return Survey(workers, places)


async def is_computing(dask_worker: "distributed.Nanny") -> bool:
    """Runs in a nanny. Its worker sends no heartbeat while a library computes without releasing the GIL."""
    worker = psutil.Process(dask_worker.pid)
    processes = [worker, *worker.children(recursive=True)]
    before = [process.cpu_times() for process in processes]
    await asyncio.sleep(0.5)
    return before != [process.cpu_times() for process in processes]
