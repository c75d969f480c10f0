"""Speech corpora in their own layouts: LibriSpeech, LJSpeech and Common Voice."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import BadRecord, Part, Probe, Records, Request
from etl.sources.csv.format import Delimited
from etl.sources.lines.decoded import Line, bad_line, decoded_lines, undecodable
from etl.sources.lines.file import TextFile, suffix_of, text_start
from etl.sources.listing import SourceFile
from etl.sources.media.clips import AUDIO_SUFFIXES, Corpus
from etl.storage.filesystems import Options

Utterance = dict[str, Any]

_BATCH_LINES = 4096
_VOICE_SPLIT = re.compile(r"(?:^|/)(train|dev|test)\.tsv$")


class Utterances(Corpus):
    """Files in which each line is an utterance."""

    @abstractmethod
    def schema_of(self, file: SourceFile) -> pa.Schema: ...

    @abstractmethod
    def utterances(
        self, file: SourceFile, lines: list[Line], part: Part, request: Request
    ) -> list[Utterance | BadRecord]:
        """One for each line."""

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        text = TextFile(file, storage_options)
        encoding = self.find_encoding(text)
        # Small parts, since each line stands for a clip to decode. Their detail is encodings, by a companion's name.
        parts = text.parts(min(part_bytes, 32 << 10))
        return Probe(
            self.schema_of(file), [part._replace(detail={"": encoding.name}) for part in parts], notes=encoding.notes
        )

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text, encoding = TextFile(file, request.storage_options), parts[0].detail[""]
        lines = decoded_lines(text, encoding, parts[0].start)
        within = takewhile(lambda line: line.offset < parts[-1].stop or not text.can_be_cut, lines)
        filled = (line for line in within if line.text.strip())
        while batch := list(islice(filled, min(_BATCH_LINES, request.chunk_rows))):
            sound = [line for line in batch if line.sound]
            found = list(zip(sound, self.utterances(file, sound, parts[0], request), strict=True))
            good = [(line.position, row) for line, row in found if isinstance(row, dict)]
            bad = [row for _, row in found if isinstance(row, BadRecord)]
            yield Records(
                pa.RecordBatch.from_pylist([row for _, row in good], self.schema_of(file)),
                np.array([position for position, _ in good], np.int64),
                bad + [undecodable(line, encoding) for line in batch if not line.sound],
            )


class LibriSpeech(Utterances):
    """`*.trans.txt` files beside FLAC clips. The columns are `audio`, `id`, `text`, `speaker` and `chapter`."""

    tiny_files: ClassVar[bool] = True

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return any(file.uri.endswith(".trans.txt") for file in files)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        return self.with_splits(named(files, r".*\.trans\.txt", "a `*.trans.txt` file"))

    def clip_folder(self, table: SourceFile) -> str:
        return posixpath.dirname(table.uri)

    def schema_of(self, file: SourceFile) -> pa.Schema:
        return pa.schema(dict.fromkeys(("audio", "id", "text", "speaker", "chapter"), pa.string()))

    def utterances(
        self, file: SourceFile, lines: list[Line], part: Part, request: Request
    ) -> list[Utterance | BadRecord]:
        found: list[Utterance | BadRecord] = []
        for line in lines:
            key, text = key_and_rest(line.text)
            origin = dict(zip(("speaker", "chapter"), key.split("-")[:-1], strict=False))
            found.append({"audio": f"{key}.flac", "id": key, "text": text, **origin})
        return found


class LJSpeech(Utterances):
    """A `metadata.csv` with bars and no header, beside `wavs/`. The columns are `audio`, `id`, `text`, which is the
    normalised text where there is one, and `original_text`."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        tables = [file.uri for file in files if file.uri.endswith("/metadata.csv")]
        if tables and files[0].uri not in tables:
            return any(file.uri.startswith(f"{posixpath.dirname(tables[0])}/wavs/") for file in files)
        # A header names its columns with words. An id has a digit, and text has a space.
        return bool(tables and re.match(r"\s*([^|\n,;\t]*\d[^|\n,;\t]*\||[^|\n,;\t]+\|[^|\n]*\w \w)", text_start(head)))

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        whole = any(file.uri.endswith("/metadata.csv") for file in files) and any(
            "wavs/" in file.name for file in files
        )
        return self.with_splits(named(files, r"metadata\.csv" if whole else r".*\.(csv|txt)", "`metadata.csv`"))

    def clip_folder(self, table: SourceFile) -> str:
        return f"{posixpath.dirname(table.uri)}/wavs"

    def schema_of(self, file: SourceFile) -> pa.Schema:
        return pa.schema(dict.fromkeys(("audio", "id", "text", "original_text"), pa.string()))

    def utterances(
        self, file: SourceFile, lines: list[Line], part: Part, request: Request
    ) -> list[Utterance | BadRecord]:
        found: list[Utterance | BadRecord] = []
        for line in lines:
            key, *texts = (cell.strip() for cell in line.text.split("|"))
            if not texts or any(texts[2:]):
                found.append(bad_line(line, "malformed row", "expected `id|text` or `id|text|normalised text`"))
                continue
            name = key if key.rpartition(".")[2].lower() in AUDIO_SUFFIXES else f"{key}.wav"
            text = (texts[1] if texts[1:] else "") or texts[0]
            found.append(
                {"audio": name if "/" in name else f"wavs/{name}", "id": key, "text": text, "original_text": texts[0]}
            )
        return found


class CommonVoice(Corpus):
    """Common Voice's tables, beside `clips/`. To their columns it adds `audio`, the same as `path`, and `text`."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        known = any(re.search(r"/(validated|clip_durations|common_voice[^/]*)\.tsv$", file.uri) for file in files)
        return (known and _has_clips(files)) or bool(re.match(r"\s*client_id\tpath\t", text_start(head)))

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        tables = named(files, r".*\.tsv(\.\w+)?", "a `*.tsv` file") if _has_clips(files) else files
        if _has_clips(files):
            # A release lists most clips in several tables.
            tables = (
                [file for file in tables if _VOICE_SPLIT.search(file.uri)]
                or [file for file in tables if file.uri.endswith("/validated.tsv")]
                or tables
            )
        return self.with_splits(tables, _VOICE_SPLIT)

    def clip_folder(self, table: SourceFile) -> str:
        return f"{posixpath.dirname(table.uri)}/clips"

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        releases = {posixpath.dirname(table.uri) for table in selected}
        others = (file for file in unread if posixpath.dirname(file.uri) in releases and suffix_of(file) == "tsv")
        rules = {file.uri: "a release's other table, which repeats clips or holds unchecked ones" for file in others}
        return rules | super().skip_rules(unread, selected, storage_options)

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        probe = self._table.probe(file, part_bytes, storage_options)
        return replace(probe, schema=pa.schema([*probe.schema, ("audio", pa.string()), ("text", pa.string())]))

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        own = [field for field in request.schema if field.name not in ("audio", "text", "path", "sentence")]
        schema = pa.schema([*own, ("path", pa.string()), ("sentence", pa.string())])
        for records in self._table.read(file, parts, replace(request, schema=schema)):
            columns = dict(zip(records.rows.schema.names, records.rows.columns, strict=True))
            paths = [path and (path if "/" in path else f"clips/{path}") for path in columns["path"].to_pylist()]
            columns["audio"] = columns["path"] = pa.array(paths, pa.string())
            yield replace(records, rows=pa.RecordBatch.from_pydict(columns | {"text": columns["sentence"]}))

    @property
    def _table(self) -> Delimited:
        # Sentences keep their quotation marks bare, and one corpus has nothing but digits.
        types: Any = dict.fromkeys(("path", "sentence"), "string")
        return Delimited(delimiter="\t", quoted=False, encoding=self.encoding, types=types)


def named(files: list[SourceFile], pattern: str, described: str) -> list[SourceFile]:
    chosen = [file for file in files if re.fullmatch(pattern, posixpath.basename(file.uri))]
    if not chosen:
        raise InputError(f"{files[0]}: this layout needs {described}, and the source has none.")
    return chosen


def key_and_rest(line: str) -> tuple[str, str]:
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest).strip()


def _has_clips(files: Sequence[SourceFile]) -> bool:
    return any(posixpath.dirname(file.uri).endswith("/clips") for file in files)
