"""List the files that a spec's paths name."""

import os
import posixpath
import re
import stat
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from etl.errors import InputError, StoreError, suggest
from etl.options import format_size
from etl.sources import http
from etl.storage.filesystems import Options, open_filesystem, protocol_of, store_errors, without_secrets

LONGEST_LINE_BYTES = 256 << 20
_SOURCE_PREFIX = re.compile(r"^[\w.-]+::")
_PATTERN = re.compile(r"[*?\[]")
_DOCUMENT = re.compile(r"(readme|licen[cs]e|notice)(\.(txt|md|rst))?|.*\.(ya?ml|jinja)", re.I)
_MARKER = re.compile(
    r".*\.(crc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?|.*:zone\.identifier|.*_\$folder\$|thumbs\.db|desktop\.ini|~\$.*",
    re.I,
)
_LEFTOVER = re.compile(r".*(~|\.(bak|orig|swp|tmp|part|partial|crdownload))", re.I)
# The end of the stamp of an object that GCS lists with `Content-Encoding: gzip`.
GZIP_ENCODED = "/gzip"
_STAMP_KEYS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")


@dataclass(frozen=True)
class SourceFile:
    uri: str
    name: str
    """The file's path within the source. It keys the shuffle, so moving the source changes nothing."""
    split: str
    size_bytes: int
    stamp: str
    """Changes when the content does: an ETag, a generation or a modification time."""
    sidecars: tuple["SourceFile", ...] = ()
    """Other files that its records draw on, such as a clip's transcript. A format's `select` finds them."""
    ctime_ns: int = 0
    """When a local file's inode last changed. Unlike the modification time, no program can set this back."""
    inode: tuple[int, int] | None = None
    """A local file's device and inode number, which all links to it share."""
    longest_line_bytes: int = LONGEST_LINE_BYTES
    """The longest record of text that may be read from the file. A build lowers this to fit its memory."""
    partition: Mapping[str, Any] | None = field(default=None, compare=False)
    """In a table: the values that all its rows share, by column. Elsewhere the names of its folders give those."""
    bounds: Mapping[str, tuple[Any, Any]] | None = field(default=None, compare=False)
    """In a table that is partitioned by periods: the earliest and the latest time that its rows can have, by column."""
    source: str = ""
    """Under `sources`: the name of its source, with which `name` begins too."""
    recipe: str = ""
    """Under `sources`: a digest of how its source is read. With another, the file counts as changed."""

    def __str__(self) -> str:
        return printable_uri(self.uri)

    @property
    def key(self) -> str:
        """Tells the files of a build apart. Two sources may have one URI."""
        return f"{self.source}::{self.uri}" if self.source else self.uri

    def check_line(self, size_bytes: int) -> None:
        if size_bytes > self.longest_line_bytes:
            remedy = ", or raise --memory or lower --workers" if self.longest_line_bytes < LONGEST_LINE_BYTES else ""
            raise InputError(
                f"{self}: a line or record is longer than {format_size(self.longest_line_bytes)}. Split it{remedy}."
            )

    def read(self, start: int, end: int, options: Options) -> bytes:
        """A range of the bytes as they are stored."""
        if (end := min(end, self.size_bytes)) <= start:
            return b""
        if http.is_http(self.uri):
            data = http.read_range(self.uri, self.stamp, start, end, options)
        else:
            filesystem, path = open_filesystem(self.uri, _as_stored(self.uri, options))
            with store_errors(self.uri):
                data = filesystem.cat_file(path, start=start, end=end)
        if len(data) > end - start:
            raise StoreError(
                f"{self}: the store sent {len(data):,} bytes for a range of {end - start:,}. It ignores ranges, or "
                "inflates an object that has `Content-Encoding: gzip`. Store the file without that header."
            )
        return data


@dataclass
class Listing:
    files: list[SourceFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """By URI: the rule by which a file is not among `files`."""
    by_path: dict[str, list[str]] = field(default_factory=dict)
    """By path of the spec: the URIs of its `files`."""


class _Status(NamedTuple):
    size_bytes: int
    stamp: str
    ctime_ns: int = 0
    inode: tuple[int, int] | None = None


def with_sidecars(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    return (member for file in files for member in (file, *file.sidecars))


def with_source(file: SourceFile, source: str, recipe: str) -> SourceFile:
    return replace(file, name=f"{source}::{file.name}", source=source, recipe=recipe)


def without_source(file: SourceFile) -> SourceFile:
    """The file as its own source listed it."""
    return replace(file, name=own_name(file.name), source="", recipe="")


def own_name(name: str) -> str:
    return _SOURCE_PREFIX.sub("", name)


def printable_uri(uri: str) -> str:
    # A name that is not UTF-8 is spelled out, so that it can be printed and stored.
    return without_secrets(uri).encode(errors="surrogateescape").decode(errors="backslashreplace")


def list_source(paths: Mapping[str, Sequence[str]], options: Options, output: str) -> Listing:
    """The files of each split, by name. `paths` are absolute. What lies in the output folder is never input."""
    listing, files = Listing(), dict[str, SourceFile]()
    for split, entries in paths.items():
        found = [_expand(entry, options, output, listing.skipped) for entry in entries]
        listing.by_path |= {entry: list(listed) for entry, (_, listed) in zip(entries, found, strict=True)}
        root = _common_folder([folder for folder, _ in found])
        for uri, status in sorted(item for _, listed in found for item in listed.items()):
            name = without_secrets(uri)[len(without_secrets(root)) :].lstrip("/")
            file = files.setdefault(uri, SourceFile(uri, name, split, **status._asdict()))
            if file.split != split:
                raise InputError(f"{file}: the file is in both the `{file.split}` and the `{split}` source.")
    listing.files = list(files.values())
    listing.skipped = {uri: rule for uri, rule in listing.skipped.items() if uri not in files}
    return listing


def list_files(paths: Mapping[str, Sequence[str]], options: Options, output: str) -> list[SourceFile]:
    return list_source(paths, options, output).files


def _as_stored(uri: str, options: Options) -> Options:
    """An object with `Content-Encoding: gzip` is listed at its compressed size, so it must not be inflated."""
    if protocol_of(uri) not in ("gs", "gcs"):
        return options
    return {**options, "session_kwargs": {**options.get("session_kwargs", {}), "auto_decompress": False}}


def _expand(entry: str, options: Options, output: str, skipped: dict[str, str]) -> tuple[str, dict[str, _Status]]:
    """The folder that names start from, and the files to consider. The others are added to `skipped`."""
    place = without_secrets(entry)
    folder, everything = entry, dict(_below(entry, options))
    if entry in everything:
        return posixpath.dirname(entry.partition("?")[0] if http.is_http(entry) else entry), everything
    magic = _PATTERN.search(entry)
    if magic and not everything and not http.is_http(entry):
        folder = posixpath.dirname(entry[: magic.start()])
        everything = dict(_matching(entry, options))
        if not everything:
            raise InputError(f"{place}: no file matches this pattern.")
    if not everything:
        raise InputError(_nothing_at(entry))
    real = cache(lambda folder: f"{os.path.realpath(folder) if protocol_of(folder) == 'file' else folder}/")
    outside = [uri for uri in everything if not real(posixpath.dirname(uri)).startswith(real(output))]
    if not outside:
        raise InputError(f"{place}: all its files are in the output folder. Give the output a folder of its own.")
    rules = dict.fromkeys(everything, "in the output folder") | {uri: _skip_rule(uri[len(folder) :]) for uri in outside}
    skipped |= {uri: rule for uri, rule in rules.items() if rule}
    kept = {uri: everything[uri] for uri in outside if not rules[uri]}
    if not kept:
        raise InputError(f"{place}: no data files here, only markers such as {posixpath.basename(min(everything))}.")
    return folder, kept


def _below(uri: str, options: Options) -> Iterator[tuple[str, _Status]]:
    """The file at `uri`, or every file below it."""
    if protocol_of(uri) == "file":
        if os.path.lexists(uri):
            yield from _walk(uri, frozenset())
        return
    try:
        if http.is_http(uri):
            yield uri, _Status(*http.size_and_stamp(uri, options))
            return
        filesystem, path = open_filesystem(uri, options)
        with store_errors(uri):
            found = filesystem.find(path, detail=True)
            if not found and filesystem.isfile(path):
                found = {path: filesystem.info(path)}
    except FileNotFoundError:
        return
    for name, info in found.items():
        if info["type"] == "file" and not name.endswith("/"):
            yield uri + name[len(path) :], _details(info)


def _matching(pattern: str, options: Options) -> Iterator[tuple[str, _Status]]:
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


def _walk(path: str, ancestors: frozenset[tuple[int, int]]) -> Iterator[tuple[str, _Status]]:
    """fsspec's own walk passes over linked folders and unreadable ones, which would lose their rows in silence."""
    try:
        status = Path(path).stat()
        identity = (status.st_dev, status.st_ino)
        if not stat.S_ISDIR(status.st_mode):
            # Some mounts of buckets number no inodes.
            inode = identity if status.st_ino else None
            yield path, _Status(status.st_size, str(status.st_mtime_ns), status.st_ctime_ns, inode)
        elif identity not in ancestors:
            for child in Path(path).iterdir():
                yield from _walk(str(child), ancestors | {identity})
    except OSError as error:
        if not _skip_rule(posixpath.basename(path)):
            cause = "a link to nothing" if isinstance(error, FileNotFoundError) else error.strerror
            raise InputError(f"{path}: cannot be read: {cause}.") from None


def _details(info: Mapping[str, Any]) -> _Status:
    stamp = next((str(info[key]).strip('"') for key in _STAMP_KEYS if info.get(key)), "")
    return _Status(int(info["size"]), stamp + GZIP_ENCODED * (info.get("contentEncoding") == "gzip"))


def _skip_rule(name: str) -> str:
    """The rule that skips a file, or an empty string. Spark and Hive skip such names too."""
    *folders, last = name.split("/")
    hidden = any(folder.startswith(".") or (folder.startswith("_") and "=" not in folder) for folder in folders)
    if hidden or last.startswith((".", "_")):
        return "the name, or a folder's, starts with `.` or `_`"
    if _MARKER.fullmatch(last):
        return "a checksum, or a marker that a program left"
    if _LEFTOVER.fullmatch(last):
        return "a backup, or a download that has not ended"
    return "a README, a licence, YAML or a template" if _DOCUMENT.fullmatch(last) else ""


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
