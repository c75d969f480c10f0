"""Replace the zip archives among some files by their members, and the workbooks by their sheets."""

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from etl.errors import InputError
from etl.sources.archives.directory import MAGIC, members_of
from etl.sources.archives.member import Member
from etl.sources.archives.workbook import BOOK, is_empty, workbook_of
from etl.sources.http import without_query
from etl.sources.source_file import SourceFile
from etl.storage.filesystems import Options

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
_SUFFIXES = (".zip", *WORKBOOK_SUFFIXES)
_THROUGH_ARCHIVE = re.compile(r"(\w+://[^/]*/|(?!\w+://)).*?\.(zip|xlsx|xlsm)(?=/.)", re.I | re.S)
_TABLE_LOG = re.compile(r"(^|/)(_delta_log|\.hoodie)/|(^|/)metadata/[^/]*\.metadata\.json$")
_DEEPEST, _COMPARED_BYTES = 3, 64 << 10


@dataclass
class Contents:
    files: dict[str, SourceFile] = field(default_factory=dict)
    """By URI."""
    rules: dict[str, str] = field(default_factory=dict)
    """By URI: why one of the `files` is skipped, unless a path names it."""


def archive_in(path: str) -> str | None:
    """The start of a path that may lead into an archive or a workbook, up to that file, with any query."""
    bare = without_query(path)
    return match[0] + path[len(bare) :] if (match := _THROUGH_ARCHIVE.match(bare)) else None


def contents_of(
    files: Sequence[SourceFile],
    options: Options,
    named: str | None,
    is_skipped: Callable[[str], object],
    depth: int = 0,
) -> Contents:
    """List `files` with the members of their archives in place of those.

    The file at the URI `named` is opened whatever `is_skipped` says, and needs no extension.
    """
    found = Contents({file.uri: file for file in files})
    archives = [
        file
        for file in files
        if (_has_suffix(file) and (file.uri == named or not is_skipped(file.uri)))
        or (file.uri == named and _is_unnamed_archive(file, options))
    ]
    if not archives:
        return found
    if depth == _DEEPEST:
        raise InputError(f"{archives[0]}: archives lie within archives more than {_DEEPEST} deep. Unpack some.")
    with ThreadPoolExecutor(16) as pool:
        opened = list(pool.map(partial(_opened, options), archives))
    loose = _Loose(files, options)
    for archive, inner in zip(archives, opened, strict=True):
        if inner is None:
            continue
        wanted = [file for uri, file in inner.files.items() if uri not in inner.rules and not is_skipped(uri)]
        if not any(file.is_sheet for file in wanted):
            if loose.has_unpacked(archive, wanted):
                found.rules[archive.uri] = "an archive whose files lie unpacked beside it"
                continue
            nested = contents_of(list(inner.files.values()), options, None, is_skipped, depth + 1)
            inner = Contents(nested.files, inner.rules | nested.rules)
        del found.files[archive.uri]
        found.files |= inner.files
        found.rules |= inner.rules
    return found


def _has_suffix(file: SourceFile) -> bool:
    return without_query(file.address or file.uri).lower().endswith(_SUFFIXES)


def _is_unnamed_archive(file: SourceFile, options: Options) -> bool:
    """A download's address often has no extension, or that of the program that serves it."""
    suffix = posixpath.splitext(without_query(file.address or file.uri))[1].lower()
    return suffix in ("", ".php", ".aspx", ".ashx") and file.read(0, len(MAGIC), options) == MAGIC


def _opened(options: Options, archive: SourceFile) -> Contents | None:
    """None for a workbook that cannot be opened. It may lie beside other data, and its format reports the cause."""
    try:
        members, links = members_of(archive, options)
        if BOOK in members:
            return _sheets(archive, members, options)
    except InputError:
        if not without_query(archive.uri).lower().endswith(WORKBOOK_SUFFIXES):
            raise
    if without_query(archive.uri).lower().endswith(WORKBOOK_SUFFIXES):
        return None
    if not members:
        raise InputError(f"{archive}: the archive has no files.")
    if log := next(filter(_TABLE_LOG.search, members), None):
        raise InputError(
            f"{archive}: the archive holds a table with a log, `{log}`. Its loose files may hold deleted rows, so they "
            "are not read. Unpack it."
        )
    files = {name: _file(name, member, f"crc32:{member.crc:08x}") for name, member in members.items()}
    rules = {files[name].uri: "a symbolic link in an archive" for name in links}
    return Contents({file.uri: file for file in files.values()}, rules)


def _sheets(archive: SourceFile, members: Mapping[str, Member], options: Options) -> Contents:
    book, found = workbook_of(members, options), Contents()
    if not book.sheets:
        raise InputError(f"{archive}: the workbook has no sheets of cells.")
    for sheet in book.sheets:
        file = _file(sheet.sheet, sheet, book.stamp(members[BOOK], sheet))
        found.files[file.uri] = file
        if sheet.sheet in book.hidden or is_empty(sheet, options):
            found.rules[file.uri] = "a hidden sheet" if sheet.sheet in book.hidden else "an empty sheet"
    return found


def _file(name: str, member: Member, stamp: str) -> SourceFile:
    return SourceFile(f"{without_query(member.archive.uri)}/{name}", "", "", member.size_bytes, stamp, member=member)


class _Loose:
    """The files beside archives. People unpack an archive and keep it, which must not give each row twice."""

    def __init__(self, files: Sequence[SourceFile], options: Options) -> None:
        self._options, self._uris = options, {file.uri for file in files}
        self._alike: dict[tuple[str, int], list[SourceFile]] = {}
        for file in files:
            self._alike.setdefault((posixpath.basename(file.uri), file.size_bytes), []).append(file)

    def has_unpacked(self, archive: SourceFile, members: Sequence[SourceFile]) -> bool:
        alike = [member for member in members if member.size_bytes and self._copies(member)]
        largest = max(alike, key=lambda file: file.size_bytes, default=None)
        copy = largest and next((file for file in self._copies(largest) if self._starts_alike(file, largest)), None)
        if copy and all(map(self._copies, members)):
            return True
        folders = posixpath.dirname(archive.uri), posixpath.splitext(archive.uri)[0]
        usual = (folder + member.uri.removeprefix(archive.uri) for member in members for folder in folders)
        if path := next((uri for uri in usual if uri in self._uris), copy and copy.uri):
            raise InputError(
                f"{archive}: {path} lies unpacked beside it, but not all its files do, or they differ. Remove one of "
                "the two, or choose the files with a pattern."
            )
        return False

    def _copies(self, member: SourceFile) -> list[SourceFile]:
        return self._alike.get((posixpath.basename(member.uri), member.size_bytes), [])

    def _starts_alike(self, first: SourceFile, second: SourceFile) -> bool:
        return first.read(0, _COMPARED_BYTES, self._options) == second.read(0, _COMPARED_BYTES, self._options)
