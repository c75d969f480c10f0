"""Background threads. They are daemons, so that a stuck read cannot keep the process alive."""

import atexit
import os
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

from etl.errors import InputError

T = TypeVar("T")

# Limits on the queue of finished batches. Two batches are always allowed.
_READY_BYTES = 8 << 20
_READY_ITEMS = 256
# A caller that finds the queue empty waits this long for several batches: waking it for each slows the producer.
_GATHER_S = 0.003

_started: "weakref.WeakKeyDictionary[threading.Thread, tuple[int, weakref.WeakMethod]]" = weakref.WeakKeyDictionary()


class Workers:
    """Runs calls in the order given, on up to `count` threads."""

    def __init__(self, count: int) -> None:
        self._closed = threading.Event()
        self.finished = 0
        self._count = count
        self._running = 0
        self._calls: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()

    def submit(self, future: "Future[T]", call: Callable[[], T]) -> None:
        self._calls.put((future, call))
        if self._running < self._count:
            self._running += 1
            _start("etl-fetch", self._work, self.close)

    def close(self) -> None:
        self._closed.set()
        self._calls.put(None)

    def sleep(self, seconds: float) -> None:
        """Pause a running call, or cancel it as soon as the workers are closed."""
        if self._closed.wait(seconds):
            raise CancelledError

    def _work(self) -> None:
        while task := self._calls.get():
            self._run(*task)
            # An idle thread must not keep its last block in memory.
            del task
            self.finished += 1
        self._calls.put(None)

    def _run(self, future: Future, call: Callable[[], Any]) -> None:
        if self._closed.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:  # whoever waits for the result raises it
                future.set_exception(error)


class Prefetcher(Generic[T]):
    """Runs a generator of (item, bytes) on a thread. An error is raised after the items that came before it."""

    def __init__(self, source: Generator[tuple[T, int], None, None]) -> None:
        self._ready: deque[tuple[T, int]] = deque()
        self._ready_bytes = 0
        # Freeing a tensor gives up the GIL, which the caller then waits to win back from busy fetches. Holding on to
        # delivered items a moment longer leaves the freeing to this thread.
        self._delivered: deque[T] = deque()
        self._changed = threading.Condition()
        self._ended = self._closed = self._gathering = False
        self._error: BaseException | None = None
        self._process = os.getpid()
        _start("etl-collate", lambda: self._produce(source), self.close)

    def __next__(self) -> T:
        if os.getpid() != self._process:
            raise InputError(
                "This pass over the loader began before the process forked, and its threads stayed in the parent. "
                "Start a new pass in this process."
            )
        with self._changed:
            if not (self._ready or self._ended):
                self._gathering = True
                self._changed.wait(_GATHER_S)
                self._gathering = False
            self._changed.wait_for(lambda: self._ready or self._ended)
            if not self._ready:
                raise self._error or StopIteration
            item, size = self._ready.popleft()
            self._ready_bytes -= size
            self._delivered.append(item)
            # Waking the thread for every batch would have it compete with the caller for the GIL at every step.
            if self._has_room(0.5):
                self._changed.notify()
        return item

    def close(self) -> None:
        # After a fork the lock may be held by a thread that does not exist.
        if os.getpid() == self._process:
            with self._changed:
                self._closed = True
                self._ready.clear()
                self._changed.notify()

    def _produce(self, source: Generator[tuple[T, int], None, None]) -> None:
        try:
            for entry in source:
                with self._changed:
                    if self._closed:
                        break
                    self._ready.append(entry)
                    self._ready_bytes += entry[1]
                    if not (self._gathering and self._has_room(0.5)):
                        self._changed.notify()
                    self._changed.wait_for(lambda: self._has_room(1))
                    if self._closed:
                        break
                while len(self._delivered) > 1:
                    self._delivered.popleft()
        except BaseException as error:  # raised again in the caller's thread
            self._error = error
        finally:
            source.close()
            with self._changed:
                self._ended = True
                self._changed.notify()

    def _has_room(self, share: float) -> bool:
        count = len(self._ready)
        return count < 2 or (count < _READY_ITEMS * share and self._ready_bytes < _READY_BYTES * share)


def _start(name: str, work: Callable[[], None], stop: Callable[[], None]) -> None:
    thread = threading.Thread(target=work, name=name, daemon=True)
    thread.start()
    _started[thread] = (os.getpid(), weakref.WeakMethod(stop))


@atexit.register
def _stop_all() -> None:
    """Stop the threads at exit: a daemon thread that is inside C++ code then can abort the process."""
    threads = {thread: stop() for thread, (process, stop) in list(_started.items()) if process == os.getpid()}
    for stop in filter(None, threads.values()):
        stop()
    deadline = time.monotonic() + 2
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
