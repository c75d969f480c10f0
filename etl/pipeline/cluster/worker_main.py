"""What local workers run, from the fork server's first step on. It is also the main module of Dask's own processes.

Import nothing large at the top: the settings below come first.
"""

import gc
import importlib
import os
import select
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from etl.imports import COLLECT_AFTER

gc.set_threshold(COLLECT_AFTER)

_TASK_MODULES = ["etl.pipeline.prepare.prepare", "etl.pipeline.fit.statistics", "etl.pipeline.finish.shards"]
# The server has time for these while the driver plans. NumPy imports the last on the first call of `unique`.
_USUAL_MODULES = ["etl.features.numbers.number", "etl.features.categories.category", "numpy.ma"]
_REAP = "import os\ntry:\n    while os.wait(): pass\nexcept ChildProcessError: pass"


class Start(NamedTuple):
    """The driver's message to a worker, which answers with its address."""

    options: dict[str, Any]
    """For `distributed.Worker`."""
    config: dict[str, Any]
    environment: dict[str, str]
    path: list[str]
    folder: os.PathLike[str]


def import_task_modules() -> None:
    for name in _TASK_MODULES:
        importlib.import_module(name)


def serve(control: socket.socket) -> NoReturn:
    """Load what all workers need, and then become one worker for each socket that arrives through `control`."""
    try:
        # Ctrl-C reaches every process, and each would print a traceback. The driver stops them instead.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _preload(control)
        channels = []
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            os.set_inheritable(descriptors[0], False)
            channels.append(Connection(descriptors[0]))
        control.close()
        for channel in channels:
            if len(channels) == 1 or not os.fork():
                for other in set(channels) - {channel}:
                    other.close()
                _work(channel)
        # The workers need a parent, to stay in the build's process tree. One without libraries takes no memory.
        os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _REAP])
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _preload(control: socket.socket) -> None:
    """Nothing here may start a thread, which a fork would lose."""
    gc.disable()
    import_task_modules()
    for name in ("etl.pipeline.cluster.attempt", *_USUAL_MODULES):
        importlib.import_module(name)
    from distributed.versions import get_versions

    from etl.kernel_cache import load_runtime, load_usual_kernels

    load_runtime()
    # Each worker reports them, and Dask keeps the answer.
    get_versions()
    for _ in load_usual_kernels():
        if select.select([control], [], [], 0)[0]:  # the driver waits for its workers
            break
    # A collection would write to every object, and so copy the pages that the workers share.
    gc.freeze()
    gc.enable()


def _work(channel: Connection) -> NoReturn:
    import asyncio

    import dask
    import distributed

    # The driver learns of this process's end when the channel closes, so a child must not keep it open.
    os.register_at_fork(after_in_child=channel.close)
    try:
        channel.send(os.getpid())
        start: Start = channel.recv()
    except (EOFError, OSError):
        _exit()
    threading.Thread(target=_exit_with_driver, args=[channel], daemon=True).start()
    os.environ.clear()
    os.environ.update(start.environment)
    os.chdir(start.folder)
    sys.path[:] = start.path
    dask.config.set(start.config)
    if random := sys.modules.get("numpy.random"):
        random.seed()

    async def run() -> None:
        async with distributed.Worker(**start.options) as worker:
            channel.send(worker.address)
            await worker.finished()
        _exit()

    asyncio.run(run())
    _exit()


def _exit_with_driver(channel: Connection) -> None:
    with suppress(EOFError, OSError):
        channel.recv()
    _exit()


def _exit() -> NoReturn:
    """Unloading the libraries in good order takes seconds, and a worker that is not wanted holds nothing of value."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # it may be closed, or a user's function may have replaced it
            stream.flush()
    os._exit(0)
