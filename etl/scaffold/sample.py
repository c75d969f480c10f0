"""Choose the data files under a path, and read a sample of rows from across them."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.scaffold.edges import looks_like_edges
from etl.sources.base import BadRecord, Format, Probing, Request
from etl.sources.csv.format import AmbiguousValueError
from etl.sources.detect import format_of
from etl.sources.lines.file import suffix_of, text_start
from etl.sources.listing import Listing, SourceFile, list_files
from etl.sources.registry import FORMATS
from etl.sources.schema import SourceSchema
from etl.sources.selection import no_rows_error, select_files
from etl.sources.units import FileRange, Unit, read_unit, split_origins
from etl.spec.split import TRAIN

T = TypeVar("T")

_FILES, _PARTS, _ROWS, _BYTES = 32, 32, 32_000, 64 << 20
_PART_BYTES = 1 << 20
# Formats whose files are all of one kind. The other formats choose their files themselves.
_FLAT = ("parquet", "json", "csv", "text", "edges")
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|valid|validation|val|dev|test)(?![a-z])", re.I)


@dataclass
class Sample:
    paths: dict[str, list[str]]
    """The paths or patterns of each split."""
    format: str
    files: list[SourceFile]
    remarks: list[str] = field(default_factory=list)
    rows: pa.Table = field(default_factory=lambda: pa.table({}))
    unreadable: dict[str, str] = field(default_factory=dict)
    """Columns that could not be read, and why."""
    hints: dict[str, str] = field(default_factory=dict)
    file_numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each row, the index of its file in `read_files`."""
    read_files: list[SourceFile] = field(default_factory=list)


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to `count` items, evenly spaced from the first to the last."""
    return list(items) if len(items) <= count else [items[n * (len(items) - 1) // (count - 1)] for n in range(count)]


def take_sample(path: str, output: str) -> Sample:
    sample = _choose(path, list_files({TRAIN: [path]}, {}, output))
    kind = FORMATS.get(sample.format)
    assert kind is not None
    source = kind()
    sample.files = select_files(Listing(sample.files), source, sample.format, {}).files
    if sample.format != "edges":
        _read(sample, source)
    return sample


def _choose(path: str, files: list[SourceFile]) -> Sample:
    kinds: dict[str, list[SourceFile]] = {}
    for file in files:
        # Parts are often numbered after their dot, or have no dot at all.
        kinds.setdefault(suffix if "." in file.name and (suffix := suffix_of(file)).isalpha() else "", []).append(file)
    if manifests := [file for kind in ("json", "jsonl") for file in kinds.get(kind, [])[:_FILES] if _lists_clips(file)]:
        return _sample_of_files(path, files, manifests, "json")
    try:
        whole = format_of(files, {})
    except InputError:
        whole = None
    if whole is not None and whole not in _FLAT:
        return Sample({TRAIN: [path]}, whole, files)
    failure = None
    for group in sorted(kinds.values(), key=lambda group: -sum(file.size_bytes for file in group)):
        probed = spread(group, _FILES)
        if edges := [file for file in probed if looks_like_edges(file)]:
            return _sample_of_files(path, files, group if edges == probed else edges, "edges")
        try:
            return _sample_of_files(path, files, group, format_of(group, {}))
        except InputError as error:
            failure = failure or error
    assert failure is not None
    raise failure


def _lists_clips(file: SourceFile) -> bool:
    return '"audio_filepath"' in text_start(file.read(0, 160 << 10, {}))


def _sample_of_files(path: str, all_files: list[SourceFile], chosen: list[SourceFile], name: str) -> Sample:
    words = [match[1].lower() if (match := _SPLIT_WORD.search(file.name)) else None for file in chosen]
    splits = [word if word in (TRAIN, "test", None) else "validation" for word in words]
    remarks, paths = [], dict[str, list[str]]()
    if name != "edges" and TRAIN in splits and len(set(splits)) > 1 and None not in splits:
        chosen = [replace(file, split=str(split)) for file, split in zip(chosen, splits, strict=True)]
        for split in (split for split in (TRAIN, "validation", "test") if split in splits):
            paths[split] = _paths_of([file for file in chosen if file.split == split], all_files)
        remarks.append("guess: the files' names tell their splits")
    else:
        paths[TRAIN] = [path] if len(chosen) == len(all_files) else _paths_of(chosen, all_files)
    taken = {file.uri for file in chosen}
    if others := [file.name for file in all_files if file.uri not in taken]:
        more = f" and {len(others) - 3:,} more" if len(others) > 3 else ""
        remarks.append(f"left out, as files of another kind: {', '.join(others[:3])}{more}")
    return Sample(paths, name, chosen, remarks)


def _paths_of(chosen: list[SourceFile], all_files: list[SourceFile]) -> list[str]:
    """One glob that matches exactly the `chosen` files, so that later files match too, or else their paths."""
    uris = [file.uri for file in chosen]
    start = posixpath.commonprefix(uris)
    end = posixpath.commonprefix([uri[len(start) :][::-1] for uri in uris])[::-1]
    start, end = start.rstrip("0123456789-_"), end[end.rfind("/") + 1 :].lstrip("0123456789")
    taken = [file.uri for file in all_files if file.uri.startswith(start) and file.uri.endswith(end)]
    if len(uris) == 1 or taken != uris or re.search(r"[*?\[]", start + end):
        return uris
    if any("/" in uri[len(start) :] for uri in uris):
        return [f"{start}**/*{end}"] if start.endswith("/") else uris
    return [f"{start}*{end}"]


def _read(sample: Sample, source: Format) -> None:
    training = [file for file in sample.files if file.split == TRAIN]
    sample.read_files = files = spread(training or sample.files, 1024 if source.tiny_files else _FILES)
    large = sum(file.size_bytes for file in files) > _BYTES
    probes = source.probe_all(files, Probing(_PART_BYTES, {}, sampled=large))
    columns, fields = SourceSchema(files, [probe.schema for probe in probes]), {}
    sample.hints = {name: hint for probe in probes for name, hint in probe.hints.items()}
    notes = {name: note for probe in reversed(probes) for name, note in probe.notes.items()}
    sample.remarks += dict.fromkeys(notes.values())
    for name in columns.names:
        try:
            fields[name] = columns.select([name]).field(0)
        except InputError as error:
            sample.unreadable[name] = str(error)
    parts = [
        FileRange(n, file, [part])
        for n, (file, probe) in enumerate(zip(files, probes, strict=True))
        for part in probe.parts
    ]
    if not (parts := spread(parts, 1024 if source.tiny_files else _PARTS)):
        raise no_rows_error(files)
    while True:
        schema = pa.schema(column for name, column in fields.items() if name not in sample.unreadable)
        try:
            return _read_parts(sample, source, parts, Request(schema, 1 << 20, nested=frozenset(schema.names)))
        except AmbiguousValueError as ambiguity:
            sample.unreadable[ambiguity.column] = str(ambiguity)


def _read_parts(sample: Sample, source: Format, parts: list[FileRange], request: Request) -> None:
    batches, origins, bad = [], [], list[tuple[int, BadRecord]]()
    for part in parts:
        size_bytes = 0
        for chunk in read_unit(source, Unit([replace(part, take=_ROWS // len(parts))]), request):
            batches.append(chunk.rows)
            origins.append(chunk.origins)
            bad += chunk.bad
            size_bytes += chunk.rows.nbytes
            if size_bytes > _BYTES // len(parts):
                break
    sample.rows = pa.Table.from_batches(batches, request.schema)
    if not len(sample.rows):
        raise InputError(f"{parts[0].file}: no row could be read as {sample.format}.")
    sample.file_numbers = split_origins(np.concatenate(origins))[0]
    for reason, count in Counter(record.reason for _, record in bad).items():
        number, first = next(pair for pair in bad if pair[1].reason == reason)
        sample.remarks.append(
            f"{count:,} of the sample's {len(bad) + len(sample.rows):,} records cannot be read: {reason} "
            f"({sample.read_files[number].name}: {first.detail})."
        )
