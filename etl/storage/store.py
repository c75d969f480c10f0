"""A dataset's folder, on a disk or in a bucket. Every file in it appears whole or not at all."""

import os
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash

from etl.errors import StoreError
from etl.storage.draft import NO_HARD_LINKS, Draft, sync_path
from etl.storage.filesystems import Options, absolute, open_filesystem, protocol_of, store_errors, without_secrets

_CREATE_ATTEMPTS = 8


def checksum(data: Any) -> str:
    """The checksum used throughout the format: XXH3-64 with seed 0, as 16 hex digits."""
    return xxhash.xxh3_64_hexdigest(data)


class Store:
    """Files under one root, named by relative paths. A Store holds no connection, so it can be pickled and forked.

    `timeout_s` limits each read and listing of a bucket, with the retries that its driver makes.
    """

    def __init__(
        self, uri: str | os.PathLike[str], options: Options | None = None, *, timeout_s: float | None = None
    ) -> None:
        self.timeout_s = timeout_s
        self.root = absolute(uri)
        self.options = dict(options or {})
        self.is_local = protocol_of(self.root) == "file"

    def __str__(self) -> str:
        return without_secrets(self.root)

    def uri(self, path: str) -> str:
        return f"{self.root}/{path}" if path else self.root

    def place(self, path: str) -> str:
        """The file's address without secrets, for messages."""
        return without_secrets(self.uri(path))

    def locate(self, path: str) -> tuple[Any, str]:
        """This process's filesystem, and the file's path in it."""
        return open_filesystem(self.uri(path), self.options)

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        """Read a file or a range of it, in one request. Raises FileNotFoundError if it is absent."""
        if end is not None and end <= start:
            return b""
        with store_errors(self.uri(path)):
            if self.is_local:
                with Path(self.uri(path)).open("rb") as file:
                    file.seek(start)
                    return file.read(-1 if end is None else end - start)
            filesystem, name = self.locate(path)
            first = None if start == 0 and end is None else start
            return filesystem.cat_file(name, start=first, end=end, **_timeout_argument(filesystem, self.timeout_s))

    def read_buffer(self, path: str, start: int, size_bytes: int, *, timeout_s: float | None = None) -> pa.Buffer:
        """Read a range into Arrow's memory pool, which avoids the page faults of fresh `bytes`."""
        if self.is_local:
            buffer = pa.allocate_buffer(size_bytes)
            return buffer.slice(0, self.read_into(path, start, buffer))
        with store_errors(self.uri(path)):
            filesystem, name = self.locate(path)
            limit = _timeout_argument(filesystem, timeout_s or self.timeout_s)
            return pa.py_buffer(filesystem.cat_file(name, start=start, end=start + size_bytes, **limit))

    def read_into(self, path: str, start: int, out: Any) -> int:
        """Fill `out` from a local file. Returns the number of bytes read, which is less only at the file's end."""
        with store_errors(self.uri(path)), open(self.uri(path), "rb") as file:  # noqa: PTH123
            file.seek(start)
            return file.readinto(out)

    def size(self, path: str) -> int:
        filesystem, name = self.locate(path)
        with store_errors(self.uri(path)):
            return filesystem.info(name, **_timeout_argument(filesystem, self.timeout_s))["size"]

    def files(self, folder: str = "") -> list[str]:
        """Every file below a folder, as sorted paths from the root. An absent folder has none."""
        filesystem, name = self.locate(folder)
        root = self.locate("")[1].rstrip("/")
        with suppress(FileNotFoundError), store_errors(self.uri(folder)):
            names = filesystem.find(name, **_timeout_argument(filesystem, self.timeout_s))
            return sorted(found[len(root) + 1 :] for found in names if not found.endswith("/"))
        return []

    def ages(self, folder: str = "") -> dict[str, tuple[int, float]]:
        """Every file below a folder, with its size and the time of its last change, by the store's clock."""
        filesystem, name = self.locate(folder)
        root = self.locate("")[1].rstrip("/")
        with suppress(FileNotFoundError), store_errors(self.uri(folder)):
            found = filesystem.find(name, detail=True).items()
            return {
                key[len(root) + 1 :]: (info["size"], _changed_at(info)) for key, info in found if not key.endswith("/")
            }
        return {}

    def write(self, path: str, data: Any, *, durable: bool = True) -> None:
        """Write a file, replacing any of that name."""
        if not self.is_local:
            filesystem, name = self.locate(path)
            with store_errors(self.uri(path)):
                filesystem.pipe_file(name, bytes(data))
            return
        with self.draft(path.rpartition("/")[0]) as draft:
            draft.write(data)
            draft.publish(path, durable=durable)

    def create(self, path: str, data: bytes) -> bool:
        """Write a file only if it is absent. Of several callers, exactly one gets True."""
        if self.is_local:
            with self.draft(path.rpartition("/")[0]) as draft:
                draft.write(data)
                return draft.link(path)
        from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_random_exponential

        filesystem, name = self.locate(path)
        # S3 answers so while another write to the name is under way, which may yet fail.
        in_conflict = retry_if_exception(lambda error: "ConditionalRequestConflict" in _codes(error))
        wait, stop = wait_random_exponential(0.1), stop_after_attempt(_CREATE_ATTEMPTS)
        retrying = Retrying(retry=in_conflict, wait=wait, stop=stop, reraise=True)
        try:
            with store_errors(self.uri(path)):
                retrying(filesystem.pipe_file, name, data, mode="create")
        except StoreError as error:
            # Each driver and server says in its own way that the name is taken.
            if _codes(error.__context__) & {FileExistsError, "PreconditionFailed", 412}:
                return False
            raise
        return True

    def adopt(self, other: "Store", path: str) -> None:
        """Link or copy a file from another store on the same filesystem. `sync_folders` makes the name durable."""
        (filesystem, source), (_, target) = other.locate(path), self.locate(path)
        with store_errors(self.uri(path)):
            if not self.is_local:
                filesystem.cp_file(source, target)
                return
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            hidden = Path(target).with_name(f".draft-{uuid.uuid4().hex}")
            try:
                try:
                    os.link(source, hidden)
                except OSError as error:
                    if error.errno not in NO_HARD_LINKS:
                        raise
                    Path(source).replace(hidden)
                sync_path(hidden)
                hidden.replace(target)
            finally:
                hidden.unlink(missing_ok=True)

    def sync_folders(self, paths: Iterable[str]) -> None:
        """Wait until the names of these files are on the disk."""
        for folder in {str(parent) for path in paths for parent in Path(path).parents} if self.is_local else ():
            with store_errors(self.uri(folder)):
                sync_path(Path(self.uri(folder)))

    @contextmanager
    def draft(self, folder: str, direct_bytes: int = 0) -> Iterator[Draft]:
        """Start a file that is to be published in `folder`. If it is not published, nothing remains of it.

        With `direct_bytes`, a local file is written past the page cache, through a buffer of that size.
        """
        parent = Path(self.uri(folder) if self.is_local else tempfile.gettempdir())
        with store_errors(str(parent)):
            parent.mkdir(parents=True, exist_ok=True)
            draft = Draft(self, parent, direct_bytes)
        try:
            yield draft
        finally:
            draft.discard()

    def remove_tree(self, folder: str) -> None:
        if self.is_local:
            shutil.rmtree(self.uri(folder), ignore_errors=True)
        else:
            self.remove_all(self.files(folder))

    def remove_all(self, paths: Sequence[str]) -> None:
        with ThreadPoolExecutor(4 if self.is_local else 16) as pool:
            list(pool.map(self.remove, paths))

    def remove(self, path: str) -> None:
        # `rm` would read brackets in the name as a pattern.
        filesystem, name = self.locate(path)
        with suppress(FileNotFoundError), store_errors(self.uri(path)):
            filesystem.rm_file(name)

    def remove_if_empty(self, folder: str) -> None:
        """Remove an empty local folder. Buckets have no folders."""
        if self.is_local:
            with suppress(OSError):
                Path(self.uri(folder)).rmdir()


def _changed_at(info: dict[str, Any]) -> float:
    """A file whose time the store does not tell counts as new."""
    changed = next((info[key] for key in ("mtime", "LastModified", "updated", "last_modified") if info.get(key)), None)
    changed = datetime.fromisoformat(changed) if isinstance(changed, str) else changed
    return changed.timestamp() if isinstance(changed, datetime) else float(changed or time.time())


def _timeout_argument(filesystem: Any, timeout_s: float | None) -> dict[str, float]:
    """The argument with which fsspec cancels a call to an asynchronous driver."""
    return {"timeout": timeout_s} if timeout_s and filesystem.async_impl else {}


def _codes(error: BaseException | None) -> set[object]:
    """The classes and the store's codes of an error and its causes."""
    codes: set[object] = set()
    while error is not None:
        response = getattr(error, "response", None)
        code = response.get("Error", {}).get("Code") if isinstance(response, dict) else getattr(error, "code", None)
        codes |= {type(error), code}
        error = error.__cause__
    return codes
