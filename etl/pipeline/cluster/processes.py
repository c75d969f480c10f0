"""Start the processes of local workers, from a fork server that imports their libraries once for all of them.

The server is a fresh interpreter, since a caller's own process may have threads. `etl build` has none at its start, so
it forks the server itself, and shares its own imports too.
"""

import gc
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from etl.pipeline.cluster.environment import restart_in_worker_environment, worker_environment

# The system libraries of macOS do not survive a fork.
_CAN_FORK = sys.platform == "linux"
_SERVE = """import os, socket, sys
sys.path[:] = sys.argv[1:]
from etl.pipeline.cluster.worker_main import serve
serve(socket.socket(fileno=os.dup(0)))
"""


class _Server:
    """Serves one request, for any number of workers."""

    def __init__(self, pid: int, control: socket.socket) -> None:
        self._pid, self._control = pid, control
        self._channels: list[socket.socket] = []

    @classmethod
    def spawned(cls) -> "_Server":
        ours, theirs = _socket_pair()
        with theirs:
            pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-P", "-c", _SERVE, *map(str, sys.path)],
                worker_environment(),
                file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)],
                setsigmask=[signal.SIGINT],
            )
        return cls(pid, ours)

    @classmethod
    def forked(cls) -> "_Server":
        from etl.pipeline.cluster import worker_main

        gc.disable()
        worker_main.import_task_modules()
        gc.freeze()
        gc.enable()
        ours, theirs = _socket_pair()
        # Ctrl-C waits until the server ignores it.
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        with theirs:
            if not (pid := os.fork()):
                ours.close()
                worker_main.serve(theirs)
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)
        return cls(pid, ours)

    def request(self, count: int) -> list[socket.socket]:
        """A channel to each new worker. If the server has died, they are closed."""
        for _ in range(count):
            ours, theirs = _socket_pair()
            self._channels.append(ours)
            with theirs, suppress(ConnectionError):
                socket.send_fds(self._control, [b"w"], [theirs.fileno()])
        hang_up(self._control)
        return list(self._channels)

    def close(self) -> None:
        for channel in (self._control, *self._channels):
            hang_up(channel)
            channel.close()
        with suppress(ChildProcessError, ProcessLookupError):  # the caller ignores SIGCHLD
            if not self._channels:
                os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


_forked: list[_Server] = []


@contextmanager
def forked_server() -> Iterator[None]:
    """Keep a server ready for the first local cluster. Only for the start of a command, which this runs again."""
    if _CAN_FORK:
        added = restart_in_worker_environment()
        _forked.append(_Server.forked())
        for name in added:
            del os.environ[name]
    try:
        yield
    finally:
        while _forked:
            _forked.pop().close()


class WorkerProcesses:
    """The processes of one local cluster. They begin to load at once, and `close` waits for their end."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._servers = [_forked.pop() if _forked else _Server.spawned() for _ in range(1 if _CAN_FORK else count)]
        self._unused: list[socket.socket] | None = None

    def take(self) -> socket.socket:
        """The channel to a new worker, which ends when that is closed. A dead one's successor starts from nothing."""
        if not self._servers:
            raise RuntimeError("the local cluster has been closed")
        if self._unused is None:
            self._unused = [own for server in self._servers for own in server.request(self._count if _CAN_FORK else 1)]
        if not self._unused:
            self._servers.append(_Server.spawned())
            self._unused = self._servers[-1].request(1)
        return self._unused.pop()

    def close(self) -> None:
        while self._servers:
            self._servers.pop().close()


def hang_up(channel: socket.socket) -> None:
    """Unlike closing, this works even if a fork of this process has a copy of the socket."""
    with suppress(OSError):
        channel.shutdown(socket.SHUT_WR)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """Both block, even after `socket.setdefaulttimeout`."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair
