"""WebDataset: tar files in which neighbours that share a name up to its first dot are one record."""

import codecs
import posixpath
import re
import tarfile
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from etl.errors import InputError
from etl.sources.base import BadRecord, Format, Part, Probe, Probing, Records, Request
from etl.sources.lines.json_types import as_text, column_of, type_of
from etl.sources.listing import IMAGE_SUFFIXES, SourceFile
from etl.sources.media.corpus import AUDIO_SUFFIXES
from etl.sources.media.tar import LARGEST_MEMBER_BYTES, TAR_ERRORS, members_of, open_tar
from etl.storage.filesystems import Options

_SAMPLE_RECORDS = 64
_LONE_MEMBERS_SEARCHED = 10_000
_NAME = re.compile(r"((?:.*/)?[^./][^./]*)\.([^/]+)")
# What macOS adds to a folder, and to a tar of it.
_MACOS_METADATA = re.compile(r"(^|/)(\._[^/]*|\.DS_Store)$")


@dataclass
class _Sample:
    position: int
    key: str
    values: dict[str, Any] = field(default_factory=dict)
    fields: dict[str, Any] = field(default_factory=dict)
    """The fields of the sample's JSON member. A member of the same name wins."""
    members: set[str] = field(default_factory=set)
    """The column that each member is named for."""
    size_bytes: int = 0
    bad: BadRecord | None = None

    @property
    def row(self) -> dict[str, Any]:
        # The images of one tar often differ in their extensions.
        images = [value for name, value in self.values.items() if name in IMAGE_SUFFIXES]
        return ({"image": images[0]} if len(images) == 1 else {}) | self.fields | self.values | {"id": self.key}


class WebDataset(Format):
    """Tar files, also compressed. The columns are `id`, `audio`, `text`, the fields of a `.json` member, and any other
    member under its extension. A sample's only image is also `image`."""

    position_unit: ClassVar[str] = "sample"

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return head[257:262] == b"ustar" or any(_is_tar(file) for file in files)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        # Indexes and lists of sizes are often kept beside the tars.
        return [file for file in files if _is_tar(file)] or files

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        return {}

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        # A tar with all its clips before all its transcripts would seem to lack a column. Reading on finds the cause.
        for file in files[:1]:
            with closing(_samples(file, probing.storage_options, frozenset())) as samples:
                next((sample for sample in islice(samples, _LONE_MEMBERS_SEARCHED) if len(sample.members) > 1), None)
        return super().probe_all(files, probing)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        with closing(_samples(file, storage_options, frozenset())) as samples:
            first = list(islice(samples, _SAMPLE_RECORDS))
        rows = [sample.row for sample in first]
        columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
        kinds = {
            name: pa.binary() if bytes in map(type, values) else type_of(values) for name, values in columns.items()
        }
        return Probe(pa.schema(kinds), [Part(0, file.size_bytes, file.size_bytes)] if first else [])

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        pending: list[_Sample] = []
        pending_bytes = 0
        for sample in _samples(file, request.storage_options, frozenset(request.schema.names)):
            pending.append(sample)
            pending_bytes += sample.size_bytes
            if pending_bytes >= request.chunk_bytes or len(pending) == request.chunk_rows:
                yield _records(file, pending, request)
                pending, pending_bytes = [], 0
        if pending:
            yield _records(file, pending, request)


def _is_tar(file: SourceFile) -> bool:
    return bool(re.search(r"\.(tar(\.(gz|bz2|xz))?|tgz)$", file.uri, re.I))


def _records(file: SourceFile, samples: list[_Sample], request: Request) -> Records:
    rows = [sample.row for sample in samples]
    for name in sorted(set[str]().union(*rows) - set(request.schema.names)):
        if request.would_read(name):
            raise InputError(f"{file}: `{name}` is in none of the first {_SAMPLE_RECORDS} samples, but in later ones.")
    columns = {}
    for name, kind in zip(request.schema.names, request.schema.types, strict=True):
        values = [row.get(name) for row in rows]
        if (column := _column(values, kind)) is None:
            for row, (sample, value) in enumerate(zip(samples, values, strict=True)):
                if _column([value], kind) is None:
                    detail = f"{sample.key}: `{name}` held {kind} in the first samples, and is {value!r:.80}"
                    sample.bad, values[row] = BadRecord(sample.position, "field of the wrong type", detail), None
            column = _column(values, kind)
        columns[name] = column
    good = np.flatnonzero([sample.bad is None for sample in samples])
    table, positions = pa.RecordBatch.from_pydict(columns), np.array([sample.position for sample in samples], np.int64)
    bad = [sample.bad for sample in samples if sample.bad]
    return Records(table.take(good) if bad else table, positions[good], bad)


def _column(values: list[Any], kind: pa.DataType) -> pa.Array | None:
    if kind == pa.binary():
        return pa.array(values, kind) if all(value is None or type(value) is bytes for value in values) else None
    if bytes in map(type, values):
        return None
    return column_of(list(map(as_text, values)) if kind == pa.string() else values, kind)


def _samples(file: SourceFile, options: Options, wanted: frozenset[str]) -> Generator[_Sample, None, None]:
    """The samples of a tar. Raises InputError if the members of one are not neighbours."""
    earlier: dict[str, tuple[str, ...]] = {}
    with closing(_group_members(file, options, wanted)) as samples:
        for sample in samples:
            keys = [sample.key] if sample.members else []
            if sample.members in ({"audio"}, {"text"}):
                # Clips and transcripts are often kept in two folders.
                keys.append(f"*/{posixpath.basename(sample.key)}")
            for key in keys:
                # A key that comes again with the same members is another sample, as in tars that were merged.
                if key in earlier and sample.members.isdisjoint(earlier[key]):
                    raise InputError(
                        f"{file}, sample {sample.position}: the `{min(sample.members)}` of `{sample.key}` is apart "
                        f"from its `{min(earlier[key])}`. A sample's members must be neighbours, with one folder and "
                        "name. Pack the tar again from one folder, with `tar --sort=name`."
                    )
                earlier[key] = tuple(sample.members)
            yield sample


def _group_members(file: SourceFile, options: Options, wanted: frozenset[str]) -> Generator[_Sample, None, None]:
    """Group consecutive members with one key into samples. Unwanted binary members are left empty."""
    sample = None
    try:
        with open_tar(file, options) as archive:
            for member in members_of(archive):
                if member.isdir() or _MACOS_METADATA.search(member.name):
                    continue
                if not (match := _NAME.fullmatch(member.name.removeprefix("./"))):
                    # The member takes no new position, since positions decide the splits of the samples after it.
                    position = sample.position if sample else 1
                    detail = f"{member.name}: its name is not a key, a dot and an extension"
                    yield _Sample(position, member.name, bad=BadRecord(position, "member of no sample", detail))
                    continue
                if sample is None or match[1] != sample.key:
                    if sample is not None:
                        yield sample
                    sample = _Sample(sample.position + 1 if sample else 1, match[1])
                if problem := _add_member(sample, archive, member, match[2].lower(), wanted):
                    sample.bad = BadRecord(sample.position, problem[0], f"{member.name}: {problem[1]}")
    except TAR_ERRORS as error:
        place = f", after sample {sample.position}" if sample else ""
        raise InputError(f"{file}{place}: not a tar file, or damaged or cut off ({error}).") from None
    if sample is not None:
        yield sample


def _add_member(
    sample: _Sample, archive: tarfile.TarFile, member: tarfile.TarInfo, extension: str, wanted: frozenset[str]
) -> tuple[str, str] | None:
    """Add a member to its sample. Returns a reason and a detail if the sample must be rejected."""
    name = "audio" if extension in AUDIO_SUFFIXES else "text" if extension in ("txt", "text") else extension
    textual = extension.rpartition(".")[2] in ("txt", "text", "json", "cls")
    if not member.isfile():
        return "malformed sample", "it is a link, not a file"
    if name in sample.members:
        return "malformed sample", f"the sample has `{name}` already"
    sample.members.add(name)
    if not textual and name not in wanted and not (name in IMAGE_SUFFIXES and "image" in wanted):
        sample.values[name] = b""
        return None
    if member.size > LARGEST_MEMBER_BYTES:
        return "member too large", f"it has more than {LARGEST_MEMBER_BYTES >> 20} MiB"
    data = archive.extractfile(member).read()  # type: ignore[union-attr]
    sample.size_bytes += len(data)
    try:
        if extension == "json" and type(parsed := from_json(data.removeprefix(codecs.BOM_UTF8))) is dict:
            sample.fields = parsed
        elif extension == "cls":
            sample.values[name] = int(data)
        else:
            sample.values[name] = data.decode("utf-8-sig").strip() if textual else data
    except ValueError as error:
        return "malformed sample", str(error)
    return None
