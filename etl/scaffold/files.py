"""Choose the data files under a path, and write them as the paths of a spec."""

import posixpath
import re
from dataclasses import replace

from etl.errors import InputError
from etl.scaffold.edges import looks_like_edges
from etl.scaffold.sample import Sample, spread
from etl.sources.detect import format_of
from etl.sources.lines.file import suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.sources.media.images import is_image
from etl.sources.split_names import SPLITS, split_in
from etl.spec.split import TRAIN

_PROBED_FILES = 32
# Formats whose files are all of one kind. The other formats choose their files themselves.
FLAT = ("parquet", "json", "csv", "text", "edges", "excel")


def kind_of(file: SourceFile) -> str:
    if file.is_sheet:
        return "xlsx"
    # Parts are often numbered after their dot, or have no dot at all.
    return suffix if "." in posixpath.basename(file.name) and (suffix := suffix_of(file)).isalpha() else ""


def choose_files(path: str, files: list[SourceFile]) -> Sample:
    """The files of one source: all of them, or those of the largest kind."""
    kinds: dict[str, list[SourceFile]] = {}
    for file in [file for file in files if not is_image(file)] or files:
        kinds.setdefault(kind_of(file), []).append(file)
    if manifests := [
        file for kind in ("json", "jsonl") for file in kinds.get(kind, [])[:_PROBED_FILES] if lists_clips(file)
    ]:
        return _sample_of_files(path, files, manifests, "json")
    try:
        whole = format_of(files, {})
    except InputError:
        whole = None
    if whole is not None and whole not in (*FLAT, "images"):
        return Sample({TRAIN: [path]}, whole, files)
    failure = None
    for group in sorted(kinds.values(), key=lambda group: -sum(file.size_bytes for file in group)):
        probed = spread(group, _PROBED_FILES)
        if edges := [file for file in probed if not file.is_sheet and looks_like_edges(file)]:
            return _sample_of_files(path, files, group if edges == probed else edges, "edges")
        try:
            return _sample_of_files(path, files, group, format_of(group, {}))
        except InputError as error:
            failure = failure or error
    assert failure is not None
    raise failure


def lists_clips(file: SourceFile) -> bool:
    return '"audio_filepath"' in text_start(file.read(0, 160 << 10, {}))


def _sample_of_files(path: str, all_files: list[SourceFile], chosen: list[SourceFile], name: str) -> Sample:
    sample = by_split(path, all_files, chosen, name)
    sample.remarks += other_files(all_files, chosen)
    return sample


def by_split(path: str, all_files: list[SourceFile], chosen: list[SourceFile], name: str) -> Sample:
    """The `chosen` files in the format `name`, in the splits that their names tell."""
    splits = [split_in(file.name) for file in chosen]
    remarks, paths = [], dict[str, list[str]]()
    if name != "edges" and TRAIN in splits and len(set(splits)) > 1 and None not in splits:
        chosen = [replace(file, split=str(split)) for file, split in zip(chosen, splits, strict=True)]
        for split in (split for split in SPLITS if split in splits):
            paths[split] = paths_of([file for file in chosen if file.split == split], all_files)
        remarks.append("guess: the files' names tell their splits")
    else:
        paths[TRAIN] = [path] if len(chosen) == len(all_files) else paths_of(chosen, all_files)
    return Sample(paths, name, chosen, remarks)


def other_files(all_files: list[SourceFile], chosen: list[SourceFile]) -> list[str]:
    """A remark on the files that are not among the `chosen`, if there are any."""
    taken = {file.uri for file in chosen}
    others = [file.name for file in all_files if file.uri not in taken]
    more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
    return [f"left out, as files of another kind: {', '.join(others[:3])}{more}"] if others else []


def paths_of(chosen: list[SourceFile], all_files: list[SourceFile]) -> list[str]:
    """One glob that matches exactly the `chosen` files, so that later files match too, or else their paths."""
    uris = [file.uri for file in chosen]
    start = posixpath.commonprefix(uris)
    end = posixpath.commonprefix([uri[len(start) :][::-1] for uri in uris])[::-1]
    start, end = start.rstrip("0123456789-_"), end[end.rfind("/") + 1 :].lstrip("0123456789")
    taken = [file.uri for file in all_files if file.uri.startswith(start) and file.uri.endswith(end)]
    # A pattern looks into no archive that it does not name.
    in_archives = any(file.member and not start.startswith(f"{file.member.archive.uri}/") for file in chosen)
    if len(uris) == 1 or in_archives or taken != uris or re.search(r"[*?\[]", start + end):
        return uris
    if any("/" in uri[len(start) :] for uri in uris):
        return [f"{start}**/*{end}"] if start.endswith("/") else uris
    return [f"{start}*{end}"]
