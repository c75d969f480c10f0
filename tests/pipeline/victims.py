"""A scheduler, workers and a build, each a process to be killed. They fork from one that has warmed up on import."""

import asyncio
import logging
import tempfile
from dataclasses import replace

import dask
import distributed

import etl
import tests.loopback  # noqa: F401
from etl.features.copy import CopyEncoder
from etl.progress import Progress
from tests.pipeline.nightly import Night

UNIT_ROWS = 4000


def warm_up():
    dask.config.set({"distributed.scheduler.allowed-failures": 1000})
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        Night(folder, files=1, rows=100)


def scheduler(pipe):
    async def serve():
        async with distributed.Scheduler(
            host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0"
        ) as own:
            pipe.send(own.address)
            await own.finished()

    asyncio.run(serve())


def worker(address, folder):
    async def serve():
        place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": folder}
        async with distributed.Worker(address, nthreads=1, memory_limit=0, **place) as own:
            await own.finished()

    asyncio.run(serve())


def driver(spec, address, pipe):
    """Sends the name of each step as it begins, and at the end the result or the error."""

    class Steps(Progress):
        def begin(self, step, total, unit):
            pipe.send(step)

    CopyEncoder.needs = replace(CopyEncoder.needs, unit_rows=UNIT_ROWS)
    try:
        pipe.send(etl.build(spec, scheduler=address, progress=Steps()))
    except etl.EtlError as error:
        pipe.send(error)
