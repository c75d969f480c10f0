"""From the paths in a spec to the files that they stand for."""

import os
import posixpath
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from etl.errors import InputError, suggest
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

_PATTERN = re.compile(r"[*?\[]")
_DOCUMENT = re.compile(
    r"(readme|licen[cs]e|notice)(\.(txt|md|rst))?|.*\.(ya?ml|jinja|crc)|.*_\$folder\$|thumbs\.db", re.I
)
_TABLE_LAYOUTS = {
    "Delta Lake": re.compile(r"(^|/)_delta_log/"),
    "Iceberg": re.compile(r"(^|/)metadata/[^/]*\.metadata\.json(\.gz)?$"),
    "Hudi": re.compile(r"(^|/)\.hoodie/"),
}
_STAMP_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class SourceFile:
    uri: str
    name: str
    """Its path within the source. It keys the shuffle, so moving the source changes nothing."""
    split: str
    size_bytes: int
    stamp: str
    """Changes when the content does: an ETag, a generation or a modification time."""
    companions: tuple["SourceFile", ...] = ()
    """Other files that its records draw on, such as a clip's transcript. A format's `select` finds them."""

    def __str__(self) -> str:
        # A name that is not UTF-8 is spelled out, so that it can be printed and stored.
        return without_secrets(self.uri).encode(errors="surrogateescape").decode(errors="backslashreplace")

    def read(self, start: int, end: int, options: Options) -> bytes:
        filesystem, path = open_filesystem(self.uri, options)
        if min(end, self.size_bytes) <= start:
            return b""
        with store_errors(self.uri):
            return filesystem.cat_file(path, start=start, end=min(end, self.size_bytes))


def list_files(paths: Mapping[str, Sequence[str]], options: Options, output: str) -> list[SourceFile]:
    """The files of each split, by name. `paths` are absolute. What lies in the output folder is never input."""
    files: dict[str, SourceFile] = {}
    for split, entries in paths.items():
        found = [_expand(entry, options, output) for entry in entries]
        root = _common_folder([folder for folder, _ in found])
        for uri, (size_bytes, stamp) in sorted(item for _, listed in found for item in listed.items()):
            name = without_secrets(uri[len(root) :]).lstrip("/")
            file = files.setdefault(uri, SourceFile(uri, name, split, size_bytes, stamp))
            if file.split != split:
                raise InputError(f"{file}: the file is in both the `{file.split}` and the `{split}` source.")
    return list(files.values())


def linked_twins(files: Sequence[SourceFile]) -> tuple[SourceFile, SourceFile] | None:
    """Two names of one local file, if there are any."""
    local = [file for file in files if file.size_bytes and protocol_of(file.uri) == "file"]
    alike, seen = Counter((file.size_bytes, file.stamp) for file in local), dict[str, SourceFile]()
    for file in (file for file in local if alike[file.size_bytes, file.stamp] > 1):
        if (first := seen.setdefault(os.path.realpath(file.uri), file)) is not file:
            return first, file
    return None


def _expand(entry: str, options: Options, output: str) -> tuple[str, dict[str, tuple[int, str]]]:
    """The folder that names start from, and each file's size and stamp."""
    place = without_secrets(entry)
    folder, everything = entry, dict(_below(entry, options))
    if entry in everything:
        return posixpath.dirname(entry), everything
    magic = _PATTERN.search(entry)
    if magic and not everything:
        folder = posixpath.dirname(entry[: magic.start()])
        everything = dict(_matching(entry, options))
        if not everything:
            raise InputError(f"{place}: no file matches this pattern.")
    if not everything:
        raise InputError(_nothing_at(entry))
    for layout, pattern in _TABLE_LAYOUTS.items():
        if any(pattern.search(uri[len(folder) :]) for uri in everything):
            raise InputError(
                f"{place}: this is a {layout} table. Its loose files may hold deleted rows, so they are not read. "
                "Export the current snapshot to Parquet."
            )
    outside = _outside(everything, output)
    if not outside:
        raise InputError(f"{place}: all its files are in the output folder. Give the output a folder of its own.")
    kept = {uri: everything[uri] for uri in outside if not _is_marker(uri[len(folder) :])}
    if not kept:
        raise InputError(f"{place}: no data files here, only markers such as {posixpath.basename(min(everything))}.")
    return folder, kept


def _outside(uris: Iterable[str], output: str) -> list[str]:
    """The files that are not in the output folder, whatever links lead to either."""
    real = cache(lambda folder: f"{os.path.realpath(folder) if protocol_of(folder) == 'file' else folder}/")
    return [uri for uri in uris if not real(posixpath.dirname(uri)).startswith(real(output))]


def _below(uri: str, options: Options) -> Iterator[tuple[str, tuple[int, str]]]:
    """The file at `uri`, or every file below it."""
    filesystem, path = open_filesystem(uri, options)
    if protocol_of(uri) == "file":
        if os.path.lexists(path):
            yield from _walk(path, frozenset())
        return
    try:
        with store_errors(uri):
            found = filesystem.find(path, detail=True)
            if not found and filesystem.isfile(path):
                found = {path: filesystem.info(path)}
    except FileNotFoundError:
        return
    for name, info in found.items():
        if info["type"] == "file" and not name.endswith("/"):
            yield uri + name[len(path) :], _details(info)


def _matching(pattern: str, options: Options) -> Iterator[tuple[str, tuple[int, str]]]:
    filesystem, path = open_filesystem(pattern, options)
    prefix = pattern.removesuffix(path)
    try:
        with store_errors(pattern):
            found = filesystem.glob(path, detail=True)
    except FileNotFoundError:
        return
    for name, info in found.items():
        if protocol_of(pattern) != "file" and info["type"] == "file":
            if not name.endswith("/"):
                yield prefix + name, _details(info)
        else:
            yield from _below(prefix + name.rstrip("/"), options)


def _walk(path: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[str, tuple[int, str]]]:
    """fsspec's own walk passes over linked folders and unreadable ones, which would lose their rows in silence."""
    try:
        status = Path(path).stat()
        identity = (status.st_dev, status.st_ino)
        if not stat.S_ISDIR(status.st_mode):
            yield path, (status.st_size, str(status.st_mtime_ns))
        elif identity not in ancestors:
            for child in Path(path).iterdir():
                yield from _walk(str(child), ancestors | {identity})
    except OSError as error:
        if not _is_marker(posixpath.basename(path)):
            cause = "a link to nothing" if isinstance(error, FileNotFoundError) else error.strerror
            raise InputError(f"{path}: cannot be read: {cause}.") from None


def _details(info: Mapping[str, Any]) -> tuple[int, str]:
    return int(info["size"]), next((str(info[key]).strip('"') for key in _STAMP_KEYS if info.get(key)), "")


def _is_marker(name: str) -> bool:
    """What Spark and Hive also pass over, and the documents that people keep beside their data."""
    *folders, last = name.split("/")
    hidden = any(folder.startswith(".") or (folder.startswith("_") and "=" not in folder) for folder in folders)
    return hidden or last.startswith((".", "_")) or bool(_DOCUMENT.fullmatch(last))


def _common_folder(folders: list[str]) -> str:
    return "/".join(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071


def _nothing_at(entry: str) -> str:
    if protocol_of(entry) != "file":
        return f"{without_secrets(entry)}: no such file or folder."
    path = Path(entry)
    if path.is_dir():
        return f"{entry}: the folder has no files."
    hint = suggest(path.name, sorted(child.name for child in path.parent.iterdir())) if path.parent.is_dir() else ""
    return f"{entry}: no such file or folder." + (f" {hint}" if hint.startswith("Did") else "")
