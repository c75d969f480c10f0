"""A Dask nanny whose worker comes from `WorkerProcesses`, where Dask's own would start an interpreter for each."""

import asyncio
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import distributed
import psutil
from distributed.core import Status

from etl.pipeline.cluster.processes import WorkerProcesses, hang_up
from etl.pipeline.cluster.worker_main import Start

_EXIT_S = 1


class LocalNanny(distributed.Nanny):
    def __init__(self, *arguments: Any, source: WorkerProcesses, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.process = _Worker(source, self._start_message, self._on_worker_exit_sync)  # type: ignore[assignment]

    def _start_message(self) -> Start:
        options = {
            "scheduler_ip": self.scheduler_addr,
            "nanny": self.address,
            "local_directory": self.local_directory,
            **{name: getattr(self, name) for name in ("name", "nthreads", "silence_logs", "security")},
            "memory_limit": 0,
        }
        # A default client of the caller's is not the worker's.
        config = {key: value for key, value in self.config.items() if key != "scheduler"}
        return Start(options | self.worker_kwargs, config, dict(os.environ) | self.env, sys.path, Path.cwd())


class _Worker:
    """A nanny's current worker, with the methods that it calls on `distributed.nanny.WorkerProcess`."""

    worker_dir = None

    def __init__(self, source: WorkerProcesses, message: Callable[[], Start], on_exit: Callable[[int], None]) -> None:
        self._source, self._message, self._on_exit = source, message, on_exit
        self.worker_address: str | None = None
        self._process: psutil.Process | None = None
        self._channel: socket.socket | None = None

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process else None

    def is_alive(self) -> bool:
        return self._channel is not None

    async def start(self) -> Status:
        if self._channel is None:
            loop = asyncio.get_running_loop()
            self._channel, self._started, self._ended = self._source.take(), asyncio.Event(), asyncio.Event()
            connection = Connection(os.dup(self._channel.fileno()))
            loop.add_reader(connection, self._receive, connection)
        await self._started.wait()
        return Status.running if self.is_alive() else Status.stopped

    async def kill(self, **_: Any) -> None:
        if self._channel is None:
            return
        ended = self._ended
        hang_up(self._channel)
        with suppress(TimeoutError):
            await asyncio.wait_for(ended.wait(), _EXIT_S)
        if self._process and not ended.is_set():
            with suppress(psutil.NoSuchProcess):
                self._process.kill()
        await ended.wait()

    def _receive(self, connection: Connection) -> None:
        """A worker sends its process id, and then its address."""
        try:
            if isinstance(answer := connection.recv(), int):
                self._process = psutil.Process(answer)
                connection.send(self._message())
                return
            self.worker_address = answer
        except (EOFError, OSError, psutil.NoSuchProcess):
            asyncio.get_running_loop().remove_reader(connection)
            connection.close()
            self._channel = self._process = None
            self._ended.set()
            self._on_exit(1)
        self._started.set()
