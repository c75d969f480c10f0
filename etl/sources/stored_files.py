"""Find the files at a path, on a disk, in a bucket, on a web server or on the Hub."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from etl.errors import InputError
from etl.progress import count_files
from etl.sources import http, hub
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors

# The end of the stamp of an object that GCS lists with `Content-Encoding: gzip`.
GZIP_ENCODED = "/gzip"
_STAMP_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class Versions:
    """The versions that one build reads, however often and under whichever paths it lists them."""

    commits: dict[str, str] = field(default_factory=dict)
    """By repository of the Hub, with any revision that the spec gives."""
    downloads: dict[str, SourceFile] = field(default_factory=dict)
    """By web address, where only a download tells the version. Whoever reads such a file checks it."""


@dataclass(frozen=True)
class StoredFiles:
    """Gives files without a name and a split."""

    options: Options
    versions: Versions
    is_skipped: Callable[[str], object] = lambda name: False
    """Whether a file of this name may be unreadable."""

    def below(self, uri: str) -> Iterator[SourceFile]:
        """The file at `uri`, or every file below it."""
        if protocol_of(uri) == "file":
            if os.path.lexists(uri):
                yield from self._walk(uri, frozenset())
            return
        if hub.is_hub(uri):
            yield from self._on_hub(uri, pattern=False)
            return
        try:
            if http.is_http(uri):
                yield self._on_web(uri)
                return
            filesystem, path = open_filesystem(uri, self.options)
            with store_errors(uri):
                found = filesystem.find(path, detail=True)
                if not found and filesystem.isfile(path):
                    found = {path: filesystem.info(path)}
        except FileNotFoundError:
            return
        for name, info in found.items():
            if info["type"] == "file" and not name.endswith("/"):
                yield _object(uri + name[len(path) :], info)

    def matching(self, pattern: str) -> Iterator[SourceFile]:
        if hub.is_hub(pattern):
            yield from self._on_hub(pattern, pattern=True)
            return
        filesystem, path = open_filesystem(pattern, self.options)
        prefix = pattern.removesuffix(path)
        try:
            with store_errors(pattern):
                found = filesystem.glob(path, detail=True)
        except FileNotFoundError:
            return
        for name, info in found.items():
            if protocol_of(pattern) != "file" and info["type"] == "file":
                if not name.endswith("/"):
                    yield _object(prefix + name, info)
            else:
                yield from self.below(prefix + name.rstrip("/"))

    def _on_hub(self, uri: str, *, pattern: bool) -> Iterator[SourceFile]:
        for found in hub.find(uri, self.options, self.versions.commits, pattern=pattern):
            yield SourceFile(found.uri, "", "", found.size_bytes, found.blob_id, address=found.address)

    def _on_web(self, uri: str) -> SourceFile:
        file = self.versions.downloads.get(uri) or SourceFile(uri, "", "", *http.size_and_stamp(uri, self.options))
        if http.is_downloaded(file.stamp):
            self.versions.downloads[uri] = file
        return file

    def _walk(self, path: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[SourceFile]:
        """fsspec's own walk passes over linked and unreadable folders, which would lose their rows in silence."""
        try:
            status = os.stat(path)  # noqa: PTH116
            identity = (status.st_dev, status.st_ino)
            if not stat.S_ISDIR(status.st_mode):
                # Some mounts of buckets number no inodes.
                inode = identity if status.st_ino else None
                stamp = str(status.st_mtime_ns)
                count_files(1)
                yield SourceFile(path, "", "", status.st_size, stamp, ctime_ns=status.st_ctime_ns, inode=inode)
            elif identity not in ancestors:
                # A `Path` for each of many tiny files would take longer than asking the disk.
                folder, inner = str(Path(path)).rstrip("/"), ancestors | {identity}
                for name in os.listdir(path):  # noqa: PTH208
                    yield from self._walk(f"{folder}/{name}", inner)
        except OSError as error:
            if not self.is_skipped(Path(path).name):
                cause = "a link to nothing" if isinstance(error, FileNotFoundError) else error.strerror
                raise InputError(f"{path}: cannot be read: {cause}.") from None


def is_untouched(file: SourceFile) -> bool:
    """Whether a local file is certainly as it was listed. That takes far less time to tell than to list it again."""
    if not file.ctime_ns or not file.is_local:
        return False
    try:
        status = os.stat(file.uri)  # noqa: PTH116
    except OSError:
        return False
    return (status.st_size, str(status.st_mtime_ns), status.st_ctime_ns) == (file.size_bytes, file.stamp, file.ctime_ns)


def _object(uri: str, info: Mapping[str, Any]) -> SourceFile:
    stamp = next((str(info[key]).strip('"') for key in _STAMP_KEYS if info.get(key)), "")
    return SourceFile(uri, "", "", int(info["size"]), stamp + GZIP_ENCODED * (info.get("contentEncoding") == "gzip"))
