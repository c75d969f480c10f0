"""Temporary files in which a process keeps what is costly to get again, such as a download."""

import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import IO

# The oldest copies go when there are more than this. The newest stays, whatever its size.
_MOST_BYTES, _MOST_COPIES = 1 << 30, 128


class Copy:
    """What `write` writes. The file has no name, so nothing is left behind if the process is killed."""

    def __init__(self, write: Callable[[IO[bytes]], object]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        write(self._file)
        self._file.flush()
        self.size_bytes = os.fstat(self._file.fileno()).st_size

    def read(self, start: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), end - start, start)


_copies: OrderedDict[Hashable, Copy] = OrderedDict()
_lock = threading.Lock()
# Threads that want one copy wait for the first of them to make it.
_making: weakref.WeakValueDictionary[Hashable, threading.RLock] = weakref.WeakValueDictionary()


def kept_copy(key: Hashable, make: Callable[[], Copy]) -> Copy:
    """The copy under `key`, which must change with the content."""
    with _lock:
        making = _making.setdefault(key, threading.RLock())
    with making:
        copy = _copies.get(key) or make()
        with _lock:
            _copies[key] = copy
            _copies.move_to_end(key)
            while len(_copies) > 1 and (
                len(_copies) > _MOST_COPIES or sum(kept.size_bytes for kept in _copies.values()) > _MOST_BYTES
            ):
                _copies.popitem(last=False)
    return copy
