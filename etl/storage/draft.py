"""Write a file under a hidden name, and give it its name in the store once it is whole."""

import errno
import os
import tempfile
import uuid
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from etl.errors import StoreError
from etl.storage.direct import DirectFile
from etl.storage.filesystems import store_errors

if TYPE_CHECKING:
    from etl.storage.store import Store

_UPLOAD_PART_BYTES = 8 << 20
NO_HARD_LINKS = {errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK, errno.EXDEV}


class Draft:
    """A file being written. It is a hidden local file until it is whole, and only then gets its name in the store.

    For a bucket the file has no name at all, so nothing is left of it if the process is killed.
    An fsspec file would publish what it has so far if an error closed it, and needs its name from the start.
    """

    def __init__(self, store: "Store", folder: Path, direct_bytes: int = 0) -> None:
        self.size_bytes = 0
        self._hash = xxhash.xxh3_64()
        self._store = store
        self._path = folder / f".draft-{uuid.uuid4().hex}"
        self._file: Any
        if not store.is_local:
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        else:
            self._file = DirectFile(self._path, direct_bytes) if direct_bytes else self._path.open("xb")

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()

    def write(self, data: Any) -> None:
        self._hash.update(data)
        try:
            self.size_bytes += self._file.write(data)
        except OSError as error:
            raise StoreError(f"{self._path.parent}: {error.strerror}") from error

    def publish(self, path: str, *, durable: bool = True) -> None:
        """Give the file its name. A durable file also survives a power cut."""
        store = self._store
        with store_errors(store.uri(path)):
            if store.is_local:
                self._close(sync=durable)
                self._path.replace(store.uri(path))
                if durable:
                    sync_path(self._path.parent)
                return
            filesystem, name = store.locate(path)
            # The drivers' default parts take hundreds of megabytes of memory.
            tuning = {"chunksize": _UPLOAD_PART_BYTES} if filesystem.async_impl else {}
            if "s3" in filesystem.protocol:
                tuning["max_concurrency"] = 3
            self._file.seek(0)
            self._file.flush()
            filesystem.put_file(f"/dev/fd/{self._file.fileno()}", name, **tuning)

    def link(self, path: str) -> bool:
        """Publish on a local disk unless the name is taken."""
        target = Path(self._store.uri(path))
        with store_errors(str(target)):
            self._close(sync=True)
            try:
                os.link(self._path, target)
            except FileExistsError:
                return False
            except OSError as error:
                if error.errno not in NO_HARD_LINKS:
                    raise
                if not self._rename_under_lock(target):
                    return False
            sync_path(target.parent)
        return True

    def discard(self) -> None:
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)

    def _rename_under_lock(self, target: Path) -> bool:
        """Publish on a mount without hard links. The kernel drops the lock if its holder dies."""
        import fcntl

        with (target.parent / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if target.exists():
                return False
            self._path.replace(target)
        return True

    def _close(self, *, sync: bool) -> None:
        self._file.flush()
        if sync:
            os.fsync(self._file.fileno())
        self._file.close()


def sync_path(path: Path) -> None:
    """Wait until a file, or a folder's list of names, is on the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # some mounts cannot sync a folder
            raise
