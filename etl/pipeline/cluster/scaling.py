"""Keep a cluster that the spec names at its size, or let it follow the work, and replace the jobs that end."""

import time
from typing import Any
from weakref import WeakKeyDictionary

import dask
import distributed
from dask.utils import parse_timedelta
from distributed.core import Status

from etl.spec.cluster import NamedCluster

# Dask checks once a second. Between two steps the workers are idle, and should not go back to the end of a queue.
IDLE_CHECKS = 60


def scale(cluster: Any, named: NamedCluster) -> None:
    if isinstance(cluster, distributed.SpecCluster) and cluster.new_spec:
        if most := named.workers or len(cluster.plan):
            least = most if named.min_workers is None else named.min_workers
            cluster.sync(_start_workers, cluster, max(least, 1))
            cluster.adapt(Adaptive=JobAdaptive, minimum=least, maximum=most, wait_count=IDLE_CHECKS)
    # Kubernetes and the hosted clusters replace workers themselves.
    elif named.min_workers is not None:
        cluster.adapt(minimum=named.min_workers, maximum=named.workers)
    elif named.workers is not None:
        cluster.scale(named.workers)


async def _start_workers(cluster: distributed.SpecCluster, count: int) -> None:
    """Raises if a queue refuses the jobs, which `scale` and `adapt` alone would only log."""
    while len(cluster.plan) < count:
        cluster.worker_spec.update(cluster.new_worker_spec())
    try:
        await cluster
    finally:
        _mark_refused_jobs(cluster)
    cluster.scale(count)


def _mark_refused_jobs(cluster: distributed.SpecCluster) -> None:
    """Dask leaves them as `created`, and then fails to close the cluster."""
    for job in cluster.workers.values():
        if job.status == Status.created:
            job.status = Status.failed


class JobAdaptive(distributed.Adaptive):
    """Scales by whole jobs. Dask counts workers, so it never replaces a job of several, and cancels one that waits."""

    cluster: distributed.SpecCluster

    def __init__(self, cluster: distributed.SpecCluster, **options: Any) -> None:
        self._seen_at: WeakKeyDictionary[object, float] = WeakKeyDictionary()
        """When each job last had a worker, or was refused. A job that still waits in a queue has no entry."""
        self._suffixes = cluster.new_spec.get("group")
        super().__init__(cluster, worker_key=_job_of if self._suffixes else None, **options)

    async def safe_target(self) -> int:
        await self._drop_ended_jobs()
        size = len(self._suffixes or [""])
        return -(-await super().safe_target() // size) * size

    async def _drop_ended_jobs(self) -> None:
        now, present = time.monotonic(), set(map(str, self.observed))
        # A nanny restarts a worker that has died, well within this time.
        patience_s = parse_timedelta(dask.config.get("distributed.deploy.lost-worker-timeout"))
        _mark_refused_jobs(self.cluster)
        ended = []
        for name, job in self.cluster.workers.items():
            if any(f"{name}{suffix}" in present for suffix in self._suffixes or [""]):
                self._seen_at[job] = now
            elif job.status == Status.failed:
                self._seen_at.setdefault(job, now)
            if now - self._seen_at.get(job, now) > patience_s:
                ended.append(name)
        if ended:
            await self.cluster.scale_down(ended)


def _job_of(worker: "distributed.scheduler.WorkerState") -> str:
    return str(worker.name).rpartition("-")[0]
