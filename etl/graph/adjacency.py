"""The adjacency: one staged file of flat arrays, which all workers of a machine map from one copy."""

import fcntl
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from etl.errors import StoreError
from etl.graph.staged import Span, lost, read_array
from etl.storage.filesystems import store_errors
from etl.storage.store import Store

ARRAYS = {
    "offsets": np.int64,
    "neighbours": np.int32,
    "signatures": np.uint16,
    "shares": np.float64,
    "thresholds": np.float64,
    "aliases": np.int32,
}
_DOWNLOAD_BYTES = 16 << 20

# The local copies that this process uses. Each is open under a shared lock, which keeps others from removing it.
_held: dict[str, BinaryIO] = {}


class Adjacency(NamedTuple):
    """Node n has the arcs from `offsets[n]` to `offsets[n + 1]`. The other arrays go by arc, or are empty."""

    offsets: np.ndarray
    neighbours: np.ndarray
    """Ascending for each node."""
    signatures: np.ndarray
    """For each node, a Bloom filter of its neighbours."""
    shares: np.ndarray
    """Weights, divided by their node's total."""
    thresholds: np.ndarray
    """With `aliases`, each node's alias table: an arc that is picked yields to its alias above its threshold."""
    aliases: np.ndarray


@dataclass(frozen=True)
class AdjacencyFile:
    staging: Store
    path: str
    size_bytes: int
    byte_ranges: dict[str, tuple[int, int]]
    """Where each array starts and stops."""

    def mapped(self) -> Adjacency:
        """Read-only arrays, mapped until the last of them is dropped."""
        local = Path(self.staging.uri(self.path)) if self.staging.is_local else self._local_copy()
        if not local.exists() or local.stat().st_size != self.size_bytes:
            raise lost(self.staging, self.path)
        with local.open("rb") as file:
            data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        return Adjacency(
            **{
                name: np.frombuffer(data[slice(*self.byte_ranges.get(name, (0, 0)))], kind)
                for name, kind in ARRAYS.items()
            }
        )

    def release(self) -> None:
        """Stop using the file. The last process on a machine to do so removes that machine's copy."""
        if self.staging.is_local:
            return
        with suppress(StoreError), _copies() as folder:
            if held := _held.pop(self.path, None):
                held.close()
            _remove_unused(folder)

    def _local_copy(self) -> Path:
        with _copies() as folder:
            copy = folder / Path(self.path).name
            if not copy.exists():
                _remove_unused(folder)
                partial = copy.with_suffix(".partial")
                with partial.open("wb") as file:
                    for offset in range(0, self.size_bytes, _DOWNLOAD_BYTES):
                        span = Span(self.path, offset, min(_DOWNLOAD_BYTES, self.size_bytes - offset))
                        file.write(read_array(self.staging, span, np.uint8).data)
                partial.replace(copy)
            if self.path not in _held:
                _held[self.path] = copy.open("rb")
                fcntl.flock(_held[self.path], fcntl.LOCK_SH)
        return copy


@contextmanager
def _copies() -> Iterator[Path]:
    """Lock and give this user's folder of local copies."""
    folder = Path(tempfile.gettempdir()) / f"etl-graphs-{os.getuid()}"
    with store_errors(str(folder)):
        folder.mkdir(mode=0o700, exist_ok=True)
        # Compiled code follows the offsets in these files unchecked.
        if folder.lstat().st_uid != os.getuid():
            raise StoreError(f"{folder}: the folder belongs to another user. Set TMPDIR to one of your own.")
        with (folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield folder


def _remove_unused(folder: Path) -> None:
    """Remove the copies that nobody has locked, which include those of killed builds."""
    for copy in folder.glob("adjacency-*"):
        with suppress(BlockingIOError), copy.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            copy.unlink()
