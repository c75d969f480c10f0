"""A folder of audio clips, each a record, with transcripts beside them."""

import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar

import pyarrow as pa
from pydantic import field_validator

from etl.errors import InputError
from etl.sources.base import Part, Probe, Probing, Request, for_each_file
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.sources.media.corpus import is_audio, stem_of
from etl.sources.media.one_per_file import OnePerFile
from etl.storage.filesystems import Options

_COLUMNS = ("audio", "id", "folder", "name")
_TRANSCRIPT_SUFFIXES = (".txt", ".lab")


class Clips(OnePerFile):
    """Audio files, recognised by their extensions. The columns are `audio`, `id`, `folder`, `name` and `text`."""

    position_unit: ClassVar[str] = "clip"
    beside_rule: ClassVar[str] = "named after a clip, and not its transcript"

    transcript_suffix: str | None = None
    """What a transcript's name has in place of its clip's extension. By default `.txt`, or else `.lab`."""
    name_pattern: str | None = None
    """A regular expression to search each `id` for. Its named groups become columns of text."""

    @field_validator("name_pattern")
    @classmethod
    def _names_columns(cls, pattern: str | None) -> str | None:
        try:
            groups = re.compile(pattern).groupindex if pattern is not None else {"": 0}
        except re.error as error:
            raise ValueError(f"this is not a regular expression ({error})") from None
        if not groups or not groups.keys().isdisjoint(_COLUMNS):
            raise ValueError(f"name its groups, as in `(?P<speaker>[a-z]+)_`, but not {', '.join(_COLUMNS)}")
        return pattern

    @staticmethod
    def is_record(file: SourceFile) -> bool:
        return is_audio(file)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        by_uri = {file.uri: file for file in files}
        suffixes = (self.transcript_suffix,) if self.transcript_suffix else _TRANSCRIPT_SUFFIXES
        clips = []
        for file in self.record_files(files, "an audio file"):
            beside = (by_uri.get(stem + suffix) for suffix in suffixes for stem in (stem_of(file.uri), file.uri))
            clips.append(replace(file, sidecars=tuple(filter(None, beside))[:1]))
        return self.with_splits(clips)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        probes = super().probe_all(files, probing)
        if self.encoding or probing.sampled:
            return probes
        notes = for_each_file("find encodings", partial(self._encoding_notes, probing.storage_options), files, probing)
        return [replace(probe, notes=note) if note else probe for probe, note in zip(probes, notes, strict=True)]

    def _encoding_notes(self, options: Options, clip: SourceFile) -> dict[str, str]:
        # A transcript that fits no encoding is rejected when it is read.
        with suppress(InputError):
            return self.find_encoding(TextFile(clip.sidecars[0], options)).notes if clip.sidecars else {}
        return {}

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        names = dict.fromkeys([*self.row(file), *(["text"] if file.sidecars else [])], pa.string())
        return Probe(pa.schema(names), [Part(0, 1, len(file.name), 1)])

    def row(self, file: SourceFile, request: Request | None = None) -> dict[str, str | None]:
        folder, name = posixpath.split(str(file))
        values = posixpath.basename(file.uri), stem_of(file.name), posixpath.basename(folder), stem_of(name)
        row: dict[str, str | None] = dict(zip(_COLUMNS, values, strict=True))
        if self.name_pattern:
            match = re.search(self.name_pattern, stem_of(file.name))
            row |= match.groupdict() if match else dict.fromkeys(re.compile(self.name_pattern).groupindex)
        return row
