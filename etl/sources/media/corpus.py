"""What the layouts of speech and images share: splits named by folders, and text in files beside the media."""

import os
import posixpath
import re
from collections.abc import Sequence
from typing import ClassVar

from etl.errors import InputError
from etl.sources.base import BadRecord
from etl.sources.lines.decoded import BLOCK_BYTES, WRONG_ENCODING, TextFormat, decoded_lines, undecodable
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.listing import SourceFile
from etl.sources.split_names import in_splits, split_in
from etl.storage.filesystems import Options

AUDIO_SUFFIXES = frozenset(
    "aac aif aifc aiff amr au caf flac m4a mka mp3 mp4 oga ogg opus sph w64 wav wave webm wma wv".split()  # noqa: SIM905
)
# Of 16-bit samples at 16 kHz. The work of a row follows its clip's length, and not the few bytes that name the clip.
DECODED_BYTES_A_SECOND = 32_000
_LONGEST_TRANSCRIPT_BYTES = 16 << 20
_SPLIT_FOLDER = re.compile(r"(?:^|/)(train|dev|val|valid|validation|test)(?:[-_][^/]*|\d*)/", re.I)


class Corpus(TextFormat):
    """A layout of clips or images, which may have its splits in the names of its folders."""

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
        found = [split_in(file.name, pattern) for file in files]
        if not self.assign_splits or None in found or "train" not in found or any(f.split != "train" for f in files):
            return files
        return in_splits(files, found)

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


def is_audio(file: SourceFile) -> bool:
    return suffix_of(file) in AUDIO_SUFFIXES and file.uri.rpartition(".")[2].lower() in AUDIO_SUFFIXES


def _named_folders(clips: Sequence[SourceFile], tables: Sequence[SourceFile], options: Options) -> set[str]:
    """The folders that hold a clip which `tables` name, as `name` or as `folder/name`."""
    folders: dict[bytes, set[str]] = {}
    for clip in clips:
        folder, name = posixpath.split(clip.uri)
        for key in (name, f"{posixpath.basename(folder)}/{name}", f"{posixpath.basename(folder)}/{stem_of(name)}"):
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
    return stem_of(file.uri) in stems or stem_of(stem_of(file.uri)) in stems


def stem_of(path: str) -> str:
    return posixpath.splitext(path)[0]
