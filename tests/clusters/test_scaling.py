"""A named cluster of jobs with two workers each, which wait in a queue first. The workers are threads here."""

import asyncio
import threading
import time
from functools import partial

import dask
import distributed
import pytest
from distributed.deploy.spec import ProcessInterface

import etl
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.progress import Progress
from etl.spec.cluster import NamedCluster
from etl.spec.load import load_spec
from tests.hosts.network import until
from tests.tables import ROW, spec_for

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
submitted, queue_moves, all_busy = [], threading.Event(), threading.Barrier(4)


class Job(ProcessInterface):
    def __init__(self, scheduler, name):
        super().__init__()
        self._scheduler, self._name, self.workers = scheduler, name, []

    async def start(self):
        submitted.append(self)
        self._running = asyncio.create_task(self._run())
        await super().start()

    async def _run(self):
        while not queue_moves.is_set():
            await asyncio.sleep(0.01)
        for number in range(2):
            options = {"name": f"{self._name}-{number}", "nthreads": 1, "memory_limit": 0}
            self.workers.append(await distributed.Worker(self._scheduler, **options, **LOOPBACK))

    async def expire(self):
        self._running.cancel()
        await asyncio.gather(*(worker.close(executor_wait=False) for worker in self.workers))

    async def close(self):
        await self.expire()
        await super().close()


class Jobs(distributed.SpecCluster):
    def __init__(self):
        scheduler = {"cls": distributed.Scheduler, "options": LOOPBACK | {"dashboard": False}}
        super().__init__(scheduler=scheduler, worker={"cls": Job, "group": ["-0", "-1"]})

    def scale(self, n=0):
        return super().scale(-(-n // 2))


@pytest.fixture
def executor(request, monkeypatch):
    monkeypatch.setattr("etl.pipeline.cluster.scaling.IDLE_CHECKS", 20)
    submitted.clear()
    queue_moves.clear()
    named = NamedCluster.model_validate({"class": f"{__name__}.Jobs", **request.param})
    quick = {"distributed.adaptive.interval": "20ms", "distributed.deploy.lost-worker-timeout": "200ms"}
    # Then one death is blamed on the task, as four are by default.
    quick["distributed.scheduler.allowed-failures"] = 0
    with dask.config.set(quick), DaskExecutor(named=named) as own:
        yield own


def wait_for_the_others():
    return all_busy.wait(120)


@pytest.mark.slow
@pytest.mark.parametrize("executor", [{"workers": 3}], indirect=True)
def test_a_job_keeps_its_place_in_the_queue_and_is_replaced_once_it_ends(executor):
    client = executor.client
    time.sleep(1)
    queue_moves.set()
    until(lambda: len(client.nthreads()) == 4)
    assert len(submitted) == 2
    time.sleep(0.2)
    client.cluster.sync(submitted[0].expire)
    assert sorted(executor.run("meet", [wait_for_the_others] * 4, Progress())) == [0, 1, 2, 3]
    assert len(submitted) == 3


def outlast_the_jobs(count):
    if len(submitted) <= count:
        job = submitted[-1]
        until(lambda: len(job.workers) == 2)
        time.sleep(0.2)  # for the cluster to see them
        for worker in job.workers:
            worker.loop.add_callback(worker.batched_stream.abort)
        until(lambda: job.status.name == "closed")
    return len(submitted)


@pytest.mark.slow
@pytest.mark.parametrize("executor", [{"workers": 2}], indirect=True)
def test_a_task_is_blamed_for_the_death_of_its_workers_only_the_second_time(executor):
    queue_moves.set()
    executor.client.wait_for_workers(2)
    assert executor.run("once", [partial(outlast_the_jobs, 1)], Progress()) == [2]
    executor.client.wait_for_workers(2)
    with pytest.raises(etl.EtlError, match="Workers kept dying"):
        executor.run("always", [partial(outlast_the_jobs, 100)], Progress())


@pytest.mark.slow
@pytest.mark.parametrize("executor", [{"min_workers": 0, "workers": 4}], indirect=True)
def test_a_cluster_grows_with_the_work_and_shrinks_without(executor):
    client = executor.client
    assert len(submitted) == 1
    queue_moves.set()
    assert sorted(executor.run("meet", [wait_for_the_others] * 4, Progress())) == [0, 1, 2, 3]
    assert len(client.cluster.plan) == 4
    until(lambda: not client.nthreads())
    assert executor.run("again", [int], Progress()) == [0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"min_workers": 2}, "`min_workers` needs `workers`"),
        ({"min_workers": 3, "workers": 2}, "cannot be above it"),
        ({"wait": 600}, "`600` is not a length of time"),
        ({"wait": 0}, "need some time to start"),
    ],
)
def test_invalid_sizes_and_waits_are_errors_in_the_spec(tmp_path, keys, message):
    with pytest.raises(etl.SpecError, match=message):
        load_spec(spec_for(tmp_path, ROW, cluster={"class": "distributed.LocalCluster", **keys}))
