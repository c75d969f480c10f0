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
from etl.sources.media.corpus import AUDIO_SUFFIXES, Corpus
from etl.storage.arrays import columns_by_name
from etl.storage.filesystems import Options

Utterance = dict[str, Any]
Parsed = Utterance | BadRecord

_BATCH_LINES = 4096
_VOICE_SPLIT = re.compile(r"(?:^|/)(train|dev|test)\.tsv$")


class Utterances(Corpus):
    """A corpus whose tables have one utterance on each line."""

    columns: ClassVar[tuple[str, ...]]

    @abstractmethod
    def utterance(self, file: SourceFile, line: Line) -> Parsed: ...

    def utterances(self, file: SourceFile, lines: list[Line], part: Part, request: Request) -> list[Parsed]:
        """One result for each line. A format overrides this to join other tables a batch at a time."""
        return [self.utterance(file, line) for line in lines]

    def schema_of(self, file: SourceFile) -> pa.Schema:
        return pa.schema(dict.fromkeys(self.columns, pa.string()))

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        text = TextFile(file, storage_options)
        found = {file.uri: self.find_encoding(text)}
        found |= {sidecar.uri: self.find_encoding(TextFile(sidecar, storage_options)) for sidecar in file.sidecars}
        encodings = {uri: encoding.name for uri, encoding in found.items()}
        notes = next(filter(None, (found[table.uri].notes for table in (*file.sidecars, file))), {})
        # Parts are small, since each line means a clip to decode.
        parts = [part._replace(detail=encodings) for part in text.parts(min(part_bytes, 32 << 10))]
        return Probe(self.schema_of(file), parts, notes=notes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        text, encoding = TextFile(file, request.storage_options), parts[0].detail[file.uri]
        lines = decoded_lines(text, encoding, parts[0].start)
        within = takewhile(lambda line: line.offset < parts[-1].stop or not text.can_be_cut, lines)
        nonblank = (line for line in within if line.text.strip())
        while batch := list(islice(nonblank, min(_BATCH_LINES, request.chunk_rows))):
            valid = [line for line in batch if line.valid]
            found = list(zip(valid, self.utterances(file, valid, parts[0], request), strict=True))
            good = [(line.position, row) for line, row in found if isinstance(row, dict)]
            bad = [row for _, row in found if isinstance(row, BadRecord)]
            yield Records(
                pa.RecordBatch.from_pylist([row for _, row in good], self.schema_of(file)),
                np.array([position for position, _ in good], np.int64),
                bad + [undecodable(line, encoding) for line in batch if not line.valid],
            )


class LibriSpeech(Utterances):
    """`*.trans.txt` files beside FLAC clips. The columns are `audio`, `id`, `text`, `speaker` and `chapter`."""

    tiny_files: ClassVar[bool] = True
    columns = ("audio", "id", "text", "speaker", "chapter")
    clip_folder = ""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return any(file.uri.endswith(".trans.txt") for file in files)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        return self.with_splits(files_named(files, r".*\.trans\.txt", "a `*.trans.txt` file"))

    def utterance(self, file: SourceFile, line: Line) -> Parsed:
        key, text = key_and_rest(line.text)
        origin = dict(zip(("speaker", "chapter"), key.split("-")[:-1], strict=False))
        return {"audio": f"{key}.flac", "id": key, "text": text, **origin}


class LJSpeech(Utterances):
    """A `metadata.csv` with bars and no header, beside `wavs/`. The columns are `audio`, `id`, `text`, which is the
    normalised text where there is one, and `original_text`."""

    columns = ("audio", "id", "text", "original_text")
    clip_folder = "/wavs"

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        tables = [file.uri for file in files if file.uri.endswith("/metadata.csv")]
        if tables and files[0].uri not in tables:
            return any(file.uri.startswith(f"{posixpath.dirname(tables[0])}/wavs/") for file in files)
        # A header names its columns with words. An id has a digit, and text has a space.
        return bool(tables and re.match(r"\s*([^|\n,;\t]*\d[^|\n,;\t]*\||[^|\n,;\t]+\|[^|\n]*\w \w)", text_start(head)))

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        has_table = any(file.uri.endswith("/metadata.csv") for file in files)
        whole = has_table and any("wavs/" in file.name for file in files)
        return self.with_splits(files_named(files, r"metadata\.csv" if whole else r".*\.(csv|txt)", "`metadata.csv`"))

    def utterance(self, file: SourceFile, line: Line) -> Parsed:
        key, *texts = (cell.strip() for cell in line.text.split("|"))
        if not texts or any(texts[2:]):
            return bad_line(line, "malformed row", "expected `id|text` or `id|text|normalised text`")
        name = key if key.rpartition(".")[2].lower() in AUDIO_SUFFIXES else f"{key}.wav"
        text = (texts[1] if texts[1:] else "") or texts[0]
        return {"audio": name if "/" in name else f"wavs/{name}", "id": key, "text": text, "original_text": texts[0]}


class CommonVoice(Corpus):
    """Common Voice's tables, beside `clips/`. To their columns it adds `audio`, the same as `path`, and `text`."""

    clip_folder = "/clips"

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        known = any(re.search(r"/(validated|clip_durations|common_voice[^/]*)\.tsv$", file.uri) for file in files)
        return (known and _has_clips(files)) or bool(re.match(r"\s*client_id\tpath\t", text_start(head)))

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        if _has_clips(files):
            tables = files_named(files, r".*\.tsv(\.\w+)?", "a `*.tsv` file")
            # A release lists most clips in several tables.
            splits = [file for file in tables if _VOICE_SPLIT.search(file.uri)]
            files = splits or [file for file in tables if file.uri.endswith("/validated.tsv")] or tables
        return self.with_splits(files, _VOICE_SPLIT)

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
        others = [field for field in request.schema if field.name not in ("audio", "text", "path", "sentence")]
        schema = pa.schema([*others, ("path", pa.string()), ("sentence", pa.string())])
        for records in self._table.read(file, parts, replace(request, schema=schema)):
            columns = columns_by_name(records.rows)
            paths = [path and (path if "/" in path else f"clips/{path}") for path in columns["path"].to_pylist()]
            columns["audio"] = columns["path"] = pa.array(paths, pa.string())
            yield replace(records, rows=pa.RecordBatch.from_pydict(columns | {"text": columns["sentence"]}))

    @property
    def _table(self) -> Delimited:
        # Quotation marks in sentences are not escaped, and the sentences of one corpus are all digits.
        types: Any = dict.fromkeys(("path", "sentence"), "string")
        return Delimited(delimiter="\t", quoted=False, encoding=self.encoding, types=types)


def files_named(files: list[SourceFile], pattern: str, described: str) -> list[SourceFile]:
    chosen = [file for file in files if re.fullmatch(pattern, posixpath.basename(file.uri))]
    if not chosen:
        raise InputError(f"{files[0]}: this layout needs {described}, and the source has none.")
    return chosen


def key_and_rest(line: str) -> tuple[str, str]:
    key, *rest = line.split(maxsplit=1)
    return key, "".join(rest).strip()


def _has_clips(files: Sequence[SourceFile]) -> bool:
    return any(posixpath.dirname(file.uri).endswith("/clips") for file in files)
