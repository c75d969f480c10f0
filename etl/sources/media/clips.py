"""A folder of audio clips, each a record, with transcripts beside them."""

import os
import posixpath
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import pyarrow as pa
from pydantic import field_validator

from etl.errors import InputError
from etl.sources.base import BadRecord, Part, Probe, Probing, Records, Request, for_each_file
from etl.sources.lines.decoded import BLOCK_BYTES, WRONG_ENCODING, TextFormat, decoded_lines, undecodable
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.listing import SourceFile
from etl.storage.filesystems import Options

AUDIO_SUFFIXES = frozenset(
    "aac aif aifc aiff amr au caf flac m4a mka mp3 mp4 oga ogg opus sph w64 wav wave webm wma wv".split()  # noqa: SIM905
)
# Of 16-bit samples at 16 kHz. The work of a row follows its clip's length, and not the few bytes that name the clip.
DECODED_BYTES_A_SECOND = 32_000

_COLUMNS = ("audio", "id", "folder", "name")
_TRANSCRIPT_SUFFIXES = (".txt", ".lab")
_LONGEST_TRANSCRIPT_BYTES = 16 << 20
_SPLIT_FOLDER = re.compile(r"(?:^|/)(train|dev|val|valid|validation|test)(?:[-_][^/]*|\d*)/", re.I)


class Corpus(TextFormat):
    """A layout of speech data, which may have its splits in the names of its folders."""

    assign_splits: bool = True
    """Whether `dev` or `validation`, and `test`, go to their own splits where the source also has `train`."""

    # Appended to a table's folder, this gives the folder of its clips. None if the layout has no such folder.
    clip_folder: ClassVar[str | None] = None

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        clips = list(filter(is_audio, unread))
        suffix = self.clip_folder
        folders = set() if suffix is None else {posixpath.dirname(table.uri) + suffix for table in selected}
        if elsewhere := [clip for clip in clips if posixpath.dirname(clip.uri) not in folders]:
            folders |= _named_folders(elsewhere, selected, storage_options)
        rule = "a clip, which is read only if a row names it"
        return {clip.uri: rule for clip in clips if posixpath.dirname(clip.uri) in folders}

    def with_splits(self, files: list[SourceFile], pattern: re.Pattern[str] = _SPLIT_FOLDER) -> list[SourceFile]:
        """Assign splits by path, if the spec gives none and every file has one: a class may be named `train` too."""
        found = [match[1].lower() if (match := pattern.search(file.name)) else None for file in files]
        if not self.assign_splits or None in found or "train" not in found or any(f.split != "train" for f in files):
            return files
        splits = [name if name in ("train", "test") else "validation" for name in found]
        assigned = [replace(file, split=str(split)) for file, split in zip(files, splits, strict=True)]
        return sorted(assigned, key=lambda file: ("train", "validation", "test").index(file.split))

    def text_beside(self, file: SourceFile, options: Options) -> str | BadRecord:
        """A transcript or a caption that has a file of its own, as one line."""
        if file.size_bytes > _LONGEST_TRANSCRIPT_BYTES:
            return BadRecord(0, "transcript too long", f"{file} has {file.size_bytes:,} bytes")
        text = TextFile(file, options)
        try:
            encoding = self.find_encoding(text).name
        except InputError as error:
            return BadRecord(0, WRONG_ENCODING, str(error))
        lines = list(decoded_lines(text, encoding))
        if damaged := next((line for line in lines if not line.valid), None):
            return undecodable(damaged, encoding)._replace(position=0)
        return " ".join(filter(None, (line.text.strip() for line in lines)))


class Clips(Corpus):
    """Audio files, recognised by their extensions. The columns are `audio`, `id`, `folder`, `name` and `text`."""

    position_unit: ClassVar[str] = "clip"
    tiny_files: ClassVar[bool] = True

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

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        stems = [_stem(file.uri) for file in files if is_audio(file)]
        clip_stems = set(stems)
        # A file that is named after a clip belongs to it, whatever its type.
        return len(stems) > sum(not is_named_after(file, clip_stems) for file in files)

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions + 1, [self.position_unit] * len(positions)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        by_uri = {file.uri: file for file in files}
        suffixes = (self.transcript_suffix,) if self.transcript_suffix else _TRANSCRIPT_SUFFIXES
        clips = []
        for file in filter(is_audio, files):
            if re.search("[\udc80-\udcff]", file.uri):
                raise InputError(f"{file.uri!a}: the file's name is not UTF-8. Rename it.")
            beside = (by_uri.get(stem + suffix) for suffix in suffixes for stem in (_stem(file.uri), file.uri))
            clips.append(replace(file, sidecars=tuple(filter(None, beside))[:1]))
        if not clips:
            raise InputError(f"{files[0]}: neither this file nor any other has the extension of an audio file.")
        return self.with_splits(clips)

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        stems = {_stem(file.uri) for file in selected}
        rule = "named after a clip, and not its transcript"
        return {file.uri: rule for file in unread if is_named_after(file, stems)}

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
        names = dict.fromkeys([*self._row(file), *(["text"] if file.sidecars else [])], pa.string())
        return Probe(pa.schema(names), [Part(0, 1, len(file.name), 1)])

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        row, bad = self._row(file), None
        if file.sidecars and "text" in request.schema.names:
            text = self.text_beside(file.sidecars[0], request.storage_options)
            row["text"], bad = (text, None) if isinstance(text, str) else (None, text)
        wanted = [name for name in row if name in request.schema.names] or ["audio"]
        rows = pa.RecordBatch.from_arrays([pa.array([row[name]], pa.string()) for name in wanted], wanted)
        yield Records(rows.slice(0, 0), np.zeros(0, np.int64), [bad]) if bad else Records(rows, np.zeros(1, np.int64))

    def _row(self, file: SourceFile) -> dict[str, str | None]:
        folder, name = posixpath.split(str(file))
        values = posixpath.basename(file.uri), _stem(file.name), posixpath.basename(folder), _stem(name)
        row: dict[str, str | None] = dict(zip(_COLUMNS, values, strict=True))
        if self.name_pattern:
            match = re.search(self.name_pattern, _stem(file.name))
            row |= match.groupdict() if match else dict.fromkeys(re.compile(self.name_pattern).groupindex)
        return row


def is_audio(file: SourceFile) -> bool:
    return suffix_of(file) in AUDIO_SUFFIXES and file.uri.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def _named_folders(clips: Sequence[SourceFile], tables: Sequence[SourceFile], options: Options) -> set[str]:
    """The folders that hold a clip which `tables` name, as `name` or as `folder/name`."""
    folders: dict[bytes, set[str]] = {}
    for clip in clips:
        folder, name = posixpath.split(clip.uri)
        for key in (name, f"{posixpath.basename(folder)}/{name}", f"{posixpath.basename(folder)}/{_stem(name)}"):
            # Tables are cut at spaces, so a name with a space is matched by its last word.
            folders.setdefault(os.fsencode(key).split()[-1], set()).add(folder)
    named, wanted = set[str](), len({posixpath.dirname(clip.uri) for clip in clips})
    for table in (table for file in tables for table in (file, *file.sidecars)):
        for lines in TextFile(table, options).lines(BLOCK_BYTES, numbered=False):
            for path in re.findall(rb"[^\s|]+", b"\n".join(lines.texts)):
                named |= folders.pop(b"/".join(path.removeprefix(b"./").split(b"/")[-2:]), set())
            if len(named) == wanted:
                return named
    return named


def is_named_after(file: SourceFile, stems: set[str]) -> bool:
    return _stem(file.uri) in stems or _stem(_stem(file.uri)) in stems


def _stem(path: str) -> str:
    return posixpath.splitext(path)[0]
