"""List the files that a spec's paths name. Zip archives and workbooks are listed as the folders of their members."""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from fsspec.utils import glob_translate

from etl.errors import EtlError, InputError, suggest
from etl.sources import http, hub
from etl.sources.archives.contents import Contents, archive_in, contents_of
from etl.sources.source_file import SourceFile, printable_uri
from etl.sources.stored_files import StoredFiles, Versions
from etl.storage.filesystems import Options, protocol_of, without_secrets

IMAGE_SUFFIXES = frozenset(
    "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg mpo pbm pgm png pnm ppm tif tiff webp".split()  # noqa: SIM905
)
# Cameras name their files so when they shoot in Adobe RGB, as in `_DSC0042.JPG`.
_PHOTO = re.compile(rf"_\w{{3}}\d{{4}}\b.*\.({'|'.join(IMAGE_SUFFIXES)})", re.I)
_PATTERN = re.compile(r"[*?\[]")
_DOCUMENT = re.compile(r"(readme|licen[cs]e|notice)(\.(txt|md|rst))?|.*\.(ya?ml|jinja)", re.I)
_MARKER = re.compile(
    r".*\.(crc|md5|sha\d+)|(md5|sha\d+)sums(\.txt)?|.*:zone\.identifier|.*_\$folder\$|thumbs\.db|desktop\.ini|~\$.*",
    re.I,
)
_LEFTOVER = re.compile(r".*(~|\.(bak|orig|swp|tmp|part|partial|crdownload))", re.I)


@dataclass
class Listing:
    files: list[SourceFile] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    """By URI: the rule by which a file is not among `files`."""
    by_path: dict[str, list[str]] = field(default_factory=dict)
    """By path of the spec: the URIs of its `files`."""


def list_source(
    paths: Mapping[str, Sequence[str]], options: Options, output: str, versions: Versions | None = None
) -> Listing:
    """The files of each split, by name. `paths` are absolute. What lies in the output folder is never input."""
    listing, files = Listing(), dict[str, SourceFile]()
    store = StoredFiles(options, versions or Versions(), _skip_rule)
    marks = _marks_of_queries([entry for entries in paths.values() for entry in entries])
    for split, entries in paths.items():
        found = [_expand(entry, marks.get(entry, ""), store, output, listing.skipped) for entry in entries]
        listing.by_path |= {entry: list(listed) for entry, (_, listed) in zip(entries, found, strict=True)}
        root = without_secrets(_common_folder([folder for folder, _ in found]))
        for uri, file in sorted({uri: file for _, listed in found for uri, file in listed.items()}.items()):
            file = files.setdefault(uri, replace(file, name=without_secrets(uri)[len(root) :].lstrip("/"), split=split))
            if file.split != split:
                raise InputError(f"{file}: the file is in both the `{file.split}` and the `{split}` source.")
    listing.files = list(files.values())
    listing.skipped = {uri: rule for uri, rule in listing.skipped.items() if uri not in files}
    return listing


def list_files(paths: Mapping[str, Sequence[str]], options: Options, output: str) -> list[SourceFile]:
    return list_source(paths, options, output).files


def _marks_of_queries(entries: Sequence[str]) -> dict[str, str]:
    """A query is never stored, so web addresses that differ in nothing else are told apart as `#1`, `#2` and so on."""
    printed = {entry: without_secrets(entry) for entry in entries if http.is_http(entry) and not archive_in(entry)}
    counts, seen, marks = Counter(printed.values()), Counter[str](), {}
    for entry, place in printed.items():
        seen[place] += 1
        marks[entry] = f"#{seen[place]}" if counts[place] > 1 else ""
    return marks


def _expand(
    entry: str, mark: str, store: StoredFiles, output: str, skipped: dict[str, str]
) -> tuple[str, dict[str, SourceFile]]:
    """The folder that names start from, and the files to consider. The others are added to `skipped`."""
    outer, folder, stored = _stored(entry, store)
    if mark:
        stored = [replace(file, uri=http.without_query(file.uri) + mark, address=file.uri) for file in stored]
    named = stored[0].uri if len(stored) == 1 and outer in (stored[0].uri, stored[0].address) else None
    real = cache(lambda folder: f"{os.path.realpath(folder) if protocol_of(folder) == 'file' else folder}/")
    inside = {file.uri for file in stored if not named and real(posixpath.dirname(file.uri)).startswith(real(output))}
    if len(inside) == len(stored):
        raise InputError(
            f"{without_secrets(entry)}: all its files are in the output folder. Give the output a folder of its own."
        )
    skipped |= dict.fromkeys(inside, "in the output folder")
    outside = [file for file in stored if file.uri not in inside]
    found = contents_of(outside, store.options, named, lambda uri: _skip_rule(uri[len(folder) :]))
    if outer != entry:
        named = http.without_query(entry)
        folder, found = _within(named, without_secrets(outer), found)
    elif named and named not in found.files and not next(iter(found.files.values())).is_sheet:
        folder = http.without_query(named)
    rules = {uri: found.rules.get(uri) or _skip_rule(uri[len(folder) :]) for uri in found.files if uri != named}
    rules |= {uri: "a script or a description of the Hub's" for uri in rules if hub.is_about_dataset(uri)}
    skipped |= {uri: rule for uri, rule in rules.items() if rule}
    kept = {uri: file for uri, file in found.files.items() if not rules.get(uri)}
    if not kept:
        first = min(found.files)
        finding = f"only markers such as {posixpath.basename(first)}"
        if first in found.rules:
            finding = f"and {printable_uri(first)} is {found.rules[first]}"
        raise InputError(f"{without_secrets(entry)}: no data files here, {finding}.")
    for file in kept.values():
        if file.member:
            file.member.check_readable()
    return folder, kept


def _stored(entry: str, store: StoredFiles) -> tuple[str, str, list[SourceFile]]:
    """The path up to any archive that it leads through, the folder that names start from, and the files there."""
    outer, is_web = archive_in(entry) or entry, http.is_http(entry)
    if is_web and outer != entry:
        # Some servers have addresses such as `data.zip/content`.
        with suppress(EtlError):
            if files := list(store.below(entry)):
                return entry, posixpath.dirname(http.without_query(entry)), files
    if files := list(store.below(outer)):
        return outer, posixpath.dirname(http.without_query(outer)) if files[0].uri == outer else outer, files
    if (magic := _PATTERN.search(outer)) and not is_web:
        if files := list({file.uri: file for file in store.matching(outer)}.values()):
            return outer, posixpath.dirname(outer[: magic.start()]), files
        raise InputError(f"{without_secrets(entry)}: no file matches this pattern.")
    raise InputError(_nothing_at(outer))


def _within(entry: str, outer: str, found: Contents) -> tuple[str, Contents]:
    """The part of the archives' contents that a path into them names, and the folder that names start from."""
    if entry in found.files:
        folder, uris = posixpath.dirname(entry), [entry]
    elif uris := [uri for uri in found.files if uri.startswith(f"{entry}/")]:
        folder = entry
    elif magic := _PATTERN.search(entry):
        pattern = re.compile(glob_translate(entry).removesuffix(r"\Z") + r"(/|\Z)")
        folder, uris = posixpath.dirname(entry[: magic.start()]), list(filter(pattern.match, found.files))
    if not uris:
        raise InputError(f"{without_secrets(entry)}: no such file, folder or sheet. {_hint(entry, outer, found.files)}")
    return folder, Contents({uri: found.files[uri] for uri in uris}, found.rules)


def _hint(entry: str, outer: str, uris: Collection[str]) -> str:
    names = (without_secrets(uri)[len(outer) + 1 :] for uri in uris)
    return suggest(without_secrets(entry)[len(outer) + 1 :], [name for name in names if not _skip_rule(name)])


def _skip_rule(name: str) -> str:
    """The rule that skips a file, or an empty string. Spark and Hive skip such names too."""
    *folders, last = name.split("/")
    hidden = any(folder.startswith(".") or (folder.startswith("_") and "=" not in folder) for folder in folders)
    if hidden or (last.startswith((".", "_")) and not _PHOTO.fullmatch(last)):
        return "the name, or a folder's, starts with `.` or `_`"
    if _MARKER.fullmatch(last):
        return "a checksum, or a marker that a program left"
    if _LEFTOVER.fullmatch(last):
        return "a backup, or a download that has not ended"
    return "a README, a licence, YAML or a template" if _DOCUMENT.fullmatch(last) else ""


def _common_folder(folders: list[str]) -> str:
    return "/".join(os.path.commonprefix([folder.split("/") for folder in folders]))  # noqa: RUF071


def _nothing_at(entry: str) -> str:
    if http.is_http(entry) and "*" in http.without_query(entry):
        return f"{without_secrets(entry)}: a web server lists no files, so give each address in place of a pattern."
    if protocol_of(entry) != "file":
        return f"{without_secrets(entry)}: no such file or folder."
    path = Path(entry)
    if path.is_dir():
        return f"{entry}: the folder has no files."
    hint = suggest(path.name, sorted(child.name for child in path.parent.iterdir())) if path.parent.is_dir() else ""
    return f"{entry}: no such file or folder." + (f" {hint}" if hint.startswith("Did") else "")
