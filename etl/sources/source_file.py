"""One file of a source, and reading a range of it wherever it lies."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from etl.errors import InputError, StoreError
from etl.options import format_size
from etl.sources import http, hub
from etl.storage.filesystems import Options, open_filesystem, protocol_of, read_in_full, store_errors, without_secrets

if TYPE_CHECKING:
    from etl.sources.archives.member import Member

LONGEST_LINE_BYTES = 256 << 20
# Reading, decoding, parsing and staging a line of text take up to so many times its size.
_COPIES_OF_A_LINE = 12
_SOURCE_PREFIX = re.compile(r"^[\w.-]+::")


@dataclass(frozen=True)
class SourceFile:
    uri: str
    name: str
    """The file's path within the source. It keys the shuffle, so moving the source changes nothing."""
    split: str
    size_bytes: int
    stamp: str
    """Changes when the content does: an ETag, a generation, a checksum or a modification time."""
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
    address: str = field(default="", repr=False)
    """Where the bytes are fetched, if not at `uri`: the file at one commit of the Hub, or a web address's query."""
    member: "Member | None" = None
    """The file's place in a zip archive or a workbook. Its `uri` then leads through that file as through a folder."""

    def __str__(self) -> str:
        return printable_uri(self.uri)

    @property
    def order(self) -> tuple[int, str]:
        """The sort key of the source's order, which decides between rows that have equal keys and times."""
        return 0, self.uri

    @property
    def key(self) -> str:
        """Tells the files of a build apart. Two sources may have one URI."""
        return f"{self.source}::{self.uri}" if self.source else self.uri

    @property
    def is_local(self) -> bool:
        """Whether `uri` is a path that can be opened."""
        return self.member is None and protocol_of(self.uri) == "file"

    @property
    def is_sheet(self) -> bool:
        return self.member is not None and bool(self.member.sheet)

    @property
    def folder(self) -> str:
        """Where the relative paths in its rows start. For a sheet, that is the folder of its workbook."""
        return posixpath.dirname(posixpath.dirname(self.uri) if self.is_sheet else self.uri)

    @property
    def stored(self) -> "SourceFile":
        """The file that a disk or a store holds: this one, or the archive around it."""
        return self.member.archive.stored if self.member else self

    def check_line(self, size_bytes: int) -> None:
        if size_bytes > self.longest_line_bytes:
            remedy = ", or raise --memory or lower --workers" if self.longest_line_bytes < LONGEST_LINE_BYTES else ""
            raise InputError(
                f"{self}: a line or record is longer than {format_size(self.longest_line_bytes)}. Split it{remedy}."
            )

    def read(self, start: int, end: int, options: Options) -> bytes:
        """A range of the bytes as they are stored, or for a member of an archive as they are once unpacked."""
        if (end := min(end, self.size_bytes)) <= start:
            return b""
        if self.member:
            return self.member.read(start, end, options)
        data = read_in_full(partial(self._request, start, end, options), end - start)
        if len(data) < end - start and not self.is_local:
            # Either is worth another build, which lists the file afresh.
            raise StoreError(
                f"{self}: the store keeps sending {len(data):,} bytes for a range of {end - start:,}. "
                "Its answers are cut short, or the file has just been replaced. Build again."
            )
        if len(data) > end - start:
            raise StoreError(
                f"{self}: the store sent {len(data):,} bytes for a range of {end - start:,}. It ignores ranges, or "
                "inflates an object that has `Content-Encoding: gzip`. Store the file without that header."
            )
        return data

    def _request(self, start: int, end: int, options: Options) -> bytes:
        if http.is_http(self.uri):
            return http.read_range(self.address or self.uri, self.stamp, start, end, options)
        if hub.is_hub(self.address):
            return hub.read_range(self.address, start, end, options)
        filesystem, path = open_filesystem(self.uri, _as_stored(self.uri, options))
        with store_errors(self.uri):
            return filesystem.cat_file(path, start=start, end=end)


def longest_line_bytes(task_bytes: int) -> int:
    return min(task_bytes // _COPIES_OF_A_LINE, LONGEST_LINE_BYTES)


def with_sidecars(files: Sequence[SourceFile]) -> Iterator[SourceFile]:
    return (member for file in files for member in (file, *file.sidecars))


def with_source(file: SourceFile, source: str, recipe: str) -> SourceFile:
    return replace(file, name=f"{source}::{file.name}", source=source, recipe=recipe)


def without_source(file: SourceFile) -> SourceFile:
    """The file as its own source listed it."""
    return replace(file, name=own_name(file.name), source="", recipe="")


def files_by_source(files: Sequence[SourceFile]) -> dict[str, list[SourceFile]]:
    found: dict[str, list[SourceFile]] = {}
    for file in files:
        found.setdefault(file.source, []).append(file)
    return found


def own_name(name: str) -> str:
    return _SOURCE_PREFIX.sub("", name)


def printable_uri(uri: str) -> str:
    # A name that is not UTF-8 is spelled out, so that it can be printed and stored.
    return without_secrets(uri).encode(errors="surrogateescape").decode(errors="backslashreplace")


def _as_stored(uri: str, options: Options) -> Options:
    """An object with `Content-Encoding: gzip` is listed at its compressed size, so it must not be inflated."""
    if protocol_of(uri) not in ("gs", "gcs"):
        return options
    return {**options, "session_kwargs": {**options.get("session_kwargs", {}), "auto_decompress": False}}
