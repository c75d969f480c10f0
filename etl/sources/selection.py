"""A source of files. Each listed file is read or is skipped by a stated rule, and any other stops the build."""

import os
import posixpath
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from etl.errors import InputError
from etl.sources import hub
from etl.sources.base import Format, Snapshot, Source
from etl.sources.hive import partition_values
from etl.sources.hub_splits import with_hub_splits
from etl.sources.lake.logs import refuse_table_files
from etl.sources.lines.file import suffix_of, text_start
from etl.sources.listing import Listing, list_source
from etl.sources.media.corpus import AUDIO_SUFFIXES, is_audio
from etl.sources.registry import FORMATS
from etl.sources.source_file import SourceFile, printable_uri, with_sidecars
from etl.sources.stored_files import Versions
from etl.storage.filesystems import Options

_CONTAINERS = ("parquet", "arrow", "feather", "tar", "tgz")
_TABLES = ("csv", "tsv", "json", "jsonl", "scp")
_CLIP_NAME = re.compile(rf"""[^\s"'/\\,;|]+\.(?:{"|".join(AUDIO_SUFFIXES)})(?![\w.])""", re.I)
_HEAD_BYTES = 16 << 10
_NAMED_FILES = 3


@dataclass(frozen=True)
class FileSource(Source):
    paths: Mapping[str, Sequence[str]]
    options: Options
    output: str
    choose_format: Callable[[list[SourceFile]], Format]
    versions: Versions = field(default_factory=Versions)

    def snapshot(self) -> Snapshot:
        listing = list_source(self.paths, self.options, self.output, self.versions)
        source = self.choose_format(listing.files)
        found = select_files(listing, source, name_of_format(source), self.options)
        on_hub = [hub.parse(path) for paths in self.paths.values() for path in paths if hub.is_hub(path)]
        commits = {address.root: self.versions.commits[address.branch] for address in on_hub}
        return replace(found, read_at={"commits": commits} if commits else {})

    def current_files(self) -> list[SourceFile]:
        return list_source(self.paths, self.options, self.output, self.versions).files


def no_rows_error(files: list[SourceFile]) -> InputError:
    return InputError(f"{files[0]}: the file has no rows" + (", nor has any other." if files[1:] else "."))


def name_of_format(source: Format) -> str:
    return next(name for name in FORMATS if FORMATS.get(name) is type(source))


def select_files(listing: Listing, source: Format, format_name: str, options: Options) -> Snapshot:
    refuse_table_files([file.address or file.uri for file in listing.files if not file.member], options)
    files = every = source.select(listing.files, options)
    rules = dict(listing.skipped)
    if repeats := _repeats(files):
        # A layout may assign its splits otherwise without them.
        files = source.select([file for file in listing.files if file.uri not in repeats], options)
        rules |= dict.fromkeys(repeats, "a link to a file that is read under another name")
    read = _uris(files)
    if getattr(source, "assign_splits", True):
        files = with_hub_splits(files, listing.by_path, options)
    if not source.reads_sheets and (sheets := [str(file) for file in files if file.is_sheet]):
        raise InputError(_left_out(sheets, format_name))
    _refuse_compressed_copies(files)
    unread = [file for file in listing.files if file.uri not in read and file.uri not in rules]
    rules |= source.skip_rules(unread, every, options) if unread else {}

    names = {posixpath.basename(file.uri).rpartition(" ")[2] for file in listing.files} if unread else set()
    strays = [file for file in unread if file.uri not in rules and _holds_records(file, names, options)]
    unused = [path for path, uris in listing.by_path.items() if not any(uri in read or uri in repeats for uri in uris)]
    if strays or unused:
        raise InputError(_left_out(list(map(printable_uri, unused)) or list(map(str, strays)), format_name))
    rules |= {file.uri: f"no part of the format {format_name}" for file in unread if file.uri not in rules}
    skipped: dict[str, list[str]] = {}
    for uri in sorted(rules.keys() - read):
        skipped.setdefault(rules[uri], []).append(printable_uri(uri))
    return Snapshot(source, files, skipped, len(listing.files) + len(listing.skipped))


def _uris(files: Sequence[SourceFile]) -> set[str]:
    return {file.uri for file in with_sidecars(files)}


def _repeats(files: Sequence[SourceFile]) -> set[str]:
    """The further names of local files that several links lead to, with those of their sidecars."""
    by_inode: dict[object, list[SourceFile]] = {}
    for file in (file for file in files if file.inode and file.size_bytes):
        key = tuple((part.inode, part.size_bytes, part.stamp) for part in with_sidecars([file]))
        by_inode.setdefault(key, []).append(file)
    repeats = []
    for names in (names for names in by_inode.values() if names[1:]):
        # The real name is kept, since a link such as `latest` moves on.
        names.sort(key=lambda file: (not os.path.realpath(file.uri).endswith(f"/{file.name}"), file.uri))
        partitions: list[object] = []
        for file in names:
            # Stores that keep equal content once give equal partitions one inode, and their rows differ all the same.
            partition = partition_values(file)
            if partitions and (not partition or partition in partitions):
                if file.split != names[0].split:
                    raise InputError(
                        f"{file} and {names[0]} are one file, through a link, and so its rows would be in both "
                        f"`{file.split}` and `{names[0].split}`. Leave one of them out."
                    )
                repeats.append(file)
            partitions.append(partition)
    repeated = {file.uri for file in repeats}
    return _uris(repeats) - _uris([file for file in files if file.uri not in repeated])


def _refuse_compressed_copies(files: Sequence[SourceFile]) -> None:
    uris = {file.uri for file in files}
    for file in files:
        plain, _, suffix = file.uri.rpartition(".")
        if suffix in ("gz", "zst", "bz2") and plain in uris:
            raise InputError(
                f"{file}: {posixpath.basename(plain)} lies beside it, so the rows would be read twice. Remove one, or "
                "choose the files with a pattern."
            )


def _holds_records(file: SourceFile, listed_names: Collection[str], options: Options) -> bool:
    """Whether an unread file looks like data.

    A table beside a corpus mostly describes that corpus. It is other data if it names clips that are elsewhere.
    """
    suffix = suffix_of(file)
    if suffix in _TABLES:
        lines = text_start(file.read(0, _HEAD_BYTES, options)).splitlines()
        named = _CLIP_NAME.findall("\n".join(lines[:-1] if file.size_bytes > 4096 else lines))
        return bool(named) and not any(name in listed_names for name in named)
    return bool(file.size_bytes) and (is_audio(file) or suffix in _CONTAINERS or file.uri.endswith(".tar.xz"))


def _left_out(places: list[str], format_name: str) -> str:
    others = f"\nNor do {', '.join(places[1:_NAMED_FILES])}" if places[1:] else ""
    more = f" and {len(places) - _NAMED_FILES:,} more" if places[_NAMED_FILES:] else ""
    return (
        f"{places[0]}: this gives no rows, since the source is read in the format {format_name}. A source has one "
        f"format: give the other data its own entry in `sources`, or leave it out of `path`."
        f"{others}{more}{'.' * bool(others)}"
    )
