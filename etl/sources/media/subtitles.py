"""Long recordings with SRT or WebVTT subtitles beside them. Each cue is a record."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed
from etl.options import format_size
from etl.sources.base import WHOLE_FILE, BadRecord, Part, Probe, Records, Request
from etl.sources.lines.decoded import decoded_lines
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.sources.media.corpus import AUDIO_SUFFIXES, DECODED_BYTES_A_SECOND, Corpus, is_named_after, stem_of
from etl.sources.media.cues import Cue, parse_cues, spoken
from etl.storage.filesystems import Options

_SUBTITLES = re.compile(r"(.*)\.(srt|vtt)", re.I | re.S)
_LANGUAGE = re.compile(r"(.*)\.([a-z]{2,3}(?:[-_][A-Za-z0-9]+)*)", re.S)
_RECORDINGS = AUDIO_SUFFIXES | {"avi", "flv", "m4b", "m4v", "mkv", "mov", "mpeg", "mpg", "wmv"}
_LOSSLESS = ("wav", "flac")
_LARGEST_SUBTITLES_BYTES = 16 << 20
# A recording below this size, with a transcript too, is a clip.
_CLIP_BYTES = 2 << 20
_TIMES = {"offset": pa.float64(), "duration": pa.float64()}


class Subtitles(Corpus):
    """Recordings or videos, each with a `.srt` or `.vtt` file of its name. The columns are `audio`, `id`, `text`,
    `recording`, `offset` and `duration`, and where the files tell them, `language` and `speaker`."""

    tiny_files: ClassVar[bool] = True

    language: str | None = None
    """Where a recording has subtitles in several: the `en` of `talk.en.vtt`."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        recordings = {file.uri: file for _, file, _ in _pairs(files) if file}
        transcribed = {stem_of(file.uri) for file in files if file.uri.endswith((".txt", ".lab"))}
        long = [
            file
            for file in recordings.values()
            if file.size_bytes > _CLIP_BYTES or stem_of(file.uri) not in transcribed
        ]
        return bool(long) and 2 * len(recordings) >= len({stem_of(file.uri) for file in files if _is_recording(file)})

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        pairs, by_recording = list(_pairs(files)), dict[str, dict[str | None, SourceFile]]()
        if not any(recording for _, recording, _ in pairs):
            raise InputError(
                f"{files[0]}: no `.srt` or `.vtt` file has a recording of its name beside it. Give their folder as the "
                "source."
            )
        # WebVTT comes last, and so is taken: it may name speakers.
        for file, recording, language in sorted(pairs, key=lambda pair: pair[0].uri[-3:].lower()):
            if self.language is None or language in (self.language, None):
                key = stem_of(recording.uri if recording else file.uri)
                by_recording.setdefault(key, {})[language] = replace(file, sidecars=(recording,) if recording else ())
        chosen = []
        for by_language in by_recording.values():
            if len(languages := sorted(filter(None, by_language))) > 1:
                raise InputError(
                    f"{by_language[languages[0]]}: its recording has subtitles in {listed(languages)}. Set `language` "
                    "under `source` to the one that is spoken."
                )
            chosen.append(by_language[languages[0] if languages else None])
        if not chosen:
            raise InputError(f"{pairs[0][0]}: neither these subtitles nor any others are in `{self.language}`.")
        return self.with_splits(sorted(chosen, key=lambda file: file.uri))

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        stems = {stem_of(recording.uri) for file in selected for recording in file.sidecars}
        rules = {file.uri: "a recording without subtitles" for file in unread if _is_recording(file)}
        beside = (file for file in unread if is_named_after(file, stems))
        return rules | {file.uri: "named after a recording, and not the one or the subtitles read" for file in beside}

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        if file.size_bytes > _LARGEST_SUBTITLES_BYTES:
            raise InputError(f"{file}: subtitles may have {format_size(_LARGEST_SUBTITLES_BYTES)} at most.")
        text = TextFile(file, storage_options)
        encoding = self.find_encoding(text)
        cues, bad, left_out = _cues(text, encoding.name)
        rows = [_row(file, cue) for cue in cues]
        names = ["audio", "id", "text", "recording", *(n for n in ("language", "speaker") if any(r[n] for r in rows))]
        note = f"In {file}, {left_out:,} cues have no words of their own, and so are no records."
        # One part, so that one task goes through the recording once.
        size_bytes = sum(cue.end_ms - cue.start_ms for cue in cues) * DECODED_BYTES_A_SECOND // 1000
        parts = [Part(0, 1, size_bytes + file.size_bytes, len(cues) + len(bad), encoding.name)] if cues or bad else []
        notes = encoding.notes or ({WHOLE_FILE: note} if left_out else {})
        return Probe(pa.schema(dict.fromkeys(names, pa.string()) | _TIMES), parts, notes=notes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        cues, bad, _ = _cues(TextFile(file, request.storage_options), parts[0].detail)
        names = ("audio", "id", "text", "recording", "language", "speaker")
        schema = pa.schema(dict.fromkeys(names, pa.string()) | _TIMES)
        rows = pa.RecordBatch.from_pylist([_row(file, cue) for cue in cues], schema)
        yield from Records(rows, np.array([cue.position for cue in cues], np.int64), bad).in_slices(request.chunk_rows)


def _cues(text: TextFile, encoding: str) -> tuple[list[Cue], list[BadRecord], int]:
    """The cues that are records, the bad ones, and the number of others."""
    written, bad = parse_cues(decoded_lines(text, encoding), encoding)
    cues = spoken(written)
    return cues, bad, len(written) - len(cues)


def _row(file: SourceFile, cue: Cue) -> dict[str, Any]:
    [(_, recording, language)] = _pairs([file, *file.sidecars])
    name = stem_of((recording or file).name)
    return {
        "audio": posixpath.basename(recording.uri) if recording else None,
        "id": f"{name}-{cue.start_ms:08}-{cue.end_ms:08}",
        "text": " ".join(cue.lines),
        "recording": name,
        "language": language,
        "speaker": cue.speaker,
        "offset": cue.start_ms / 1000,
        "duration": (cue.end_ms - cue.start_ms) / 1000,
    }


def _pairs(files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, SourceFile | None, str | None]]:
    """Each file of subtitles, with its recording and its language: `talk.srt`, `talk.mp3.srt` or `talk.en.srt`."""
    if not (subtitles := [(file, match[1]) for file in files if (match := _SUBTITLES.fullmatch(file.uri))]):
        return
    ranked = sorted(filter(_is_recording, files), key=lambda file: file.uri.lower().endswith(_LOSSLESS))
    recordings = {name: file for file in ranked for name in (stem_of(file.uri), file.uri)}
    for file, stem in subtitles:
        tagged = None if stem in recordings else _LANGUAGE.fullmatch(stem)
        yield file, recordings.get(tagged[1] if tagged else stem), tagged[2] if tagged else None


def _is_recording(file: SourceFile) -> bool:
    return file.uri.rpartition(".")[2].lower() in _RECORDINGS
