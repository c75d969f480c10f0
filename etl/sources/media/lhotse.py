"""Lhotse's manifests: cuts, recordings with supervisions, and Shar. Lhotse itself is not needed."""

import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import InputError, RowRejected
from etl.sources.base import BadRecord, Part, Probe, Probing, Records, Request
from etl.sources.lines.decoded import BLOCK_BYTES, excerpt
from etl.sources.lines.file import TextFile, suffix_of
from etl.sources.lines.json_types import as_text
from etl.sources.listing import SourceFile
from etl.sources.media import lhotse_files
from etl.sources.media.corpus import DECODED_BYTES_A_SECOND, Corpus, is_audio
from etl.sources.media.cuts import (
    LABELS,
    Manifest,
    Row,
    custom_fields,
    row_of,
    supervision_groups,
    whole_cut,
)
from etl.sources.split_names import SPLIT_WORD
from etl.storage.filesystems import Options

_COLUMNS = dict.fromkeys(("audio", "id", "cut", "recording", "channel_selector"), pa.string())
_COLUMNS |= {"offset": pa.float64(), "duration": pa.float64()}
# A position is a line's number, and then the number of a supervision in it.
_INDEX_BITS = 12
# A compressed manifest is inflated from its start for each part, so there are not many.
_PART_LINES, _MAX_PARTS, _SAMPLED_LINES, _BATCH_LINES = 256, 128, 8192, 4096
_SHAPE_ERRORS = (AttributeError, KeyError, IndexError, TypeError, ValueError, OverflowError)


class _Line(NamedTuple):
    number: int
    data: bytes
    manifest: Manifest | None


class Lhotse(Corpus):
    """Lhotse's cuts, its recordings with supervisions, or Shar. The columns are `audio`, `id`, `cut`, `recording`,
    `offset`, `duration` and `channel_selector`, a supervision's `text`, `speaker`, `language` and `gender`, and the
    single values under `custom`."""

    record: Literal["supervision", "cut"] = "supervision"
    """`cut` takes each cut whole, with its supervisions' texts joined. A cut without any is one record either way."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        kinds = set(map(lhotse_files.kind_by_name, files))
        first = next((file for file in files if file.size_bytes), files[0])
        if suffix_of(first) == "jsonl" and (kind := lhotse_files.kind_by_content(head)):
            return kind != "supervisions" or "recordings" in kinds
        named = "cuts" in kinds or {"recordings", "supervisions"} <= kinds
        return named and not lhotse_files.kind_by_name(first)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        return self.with_splits(lhotse_files.record_files(files, storage_options), SPLIT_WORD)

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        shar = {posixpath.dirname(file.uri) for file in selected if lhotse_files.is_shar(file)}
        fields = (file for file in unread if posixpath.dirname(file.uri) in shar and "/recording." not in file.uri)
        return (
            {file.uri: "a clip, which is read only if a row names it" for file in unread if is_audio(file)}
            | {file.uri: "a field of Shar other than `recording`" for file in fields}
            | {
                file.uri: "a manifest that the records do not need"
                for file in unread
                if lhotse_files.kind_by_name(file)
            }
        )

    def places(self, positions: np.ndarray) -> tuple[np.ndarray, list[str]]:
        return positions >> _INDEX_BITS, ["line"] * len(positions)

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        most = _SAMPLED_LINES if probing.sampled else None
        tasks = [partial(self._probe, file, most, probing.storage_options) for file in files]
        return probing.run("count cuts", tasks)

    def _probe(self, file: SourceFile, most_lines: int | None, options: Options) -> Probe:
        """Parts count the lines that are not blank. Their detail is the file's schema and encoding."""
        encoding = self.find_encoding(text := TextFile(file, options), most_lines and BLOCK_BYTES)
        parts, types, lines = list[Part](), dict[str, set[type]](), islice(_lines(text, encoding.name), most_lines)
        while batch := list(islice(lines, _PART_LINES)):
            rows, seconds = 0, 0.0
            for manifest in (line.manifest or {} for line in batch):
                if not file.sidecars:
                    _refuse_shar_without_tar(file, manifest)
                groups = [[manifest]] if "recording_id" in manifest else self._groups(file, manifest)
                rows, length = rows + len(groups), manifest.get("duration")
                seconds += length if isinstance(length, int | float) and 0 < length < 1e9 else 1
                for one in (one for group in groups for one in group or [{}] if isinstance(one, dict)):
                    labels = {label: "" for label in LABELS if one.get(label) is not None}
                    for name, value in (custom_fields(manifest, one) | labels).items():
                        types.setdefault(name, set()).add(_python_type(value))
            start = parts[-1].stop if parts else 0
            parts.append(Part(start, start + len(batch), round(seconds * DECODED_BYTES_A_SECOND) + 1, rows))
        found = {name: _arrow_type(kinds) for name, kinds in types.items() if name not in _COLUMNS}
        schema = pa.schema(_COLUMNS | found | ({"audio": pa.binary()} if lhotse_files.is_shar(file) else {}))
        step = max(1, len(parts) if lhotse_files.is_shar(file) else -(-len(parts) // _MAX_PARTS))
        parts = [_merged(parts[first : first + step], (schema, encoding.name)) for first in range(0, len(parts), step)]
        return Probe(schema if parts else pa.schema([]), parts, notes=encoding.notes)

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        (schema, encoding), options = parts[0].detail, request.storage_options
        schema = pa.schema(field for field in schema if field.name in ("id", *request.schema.names))
        lines = _lines(TextFile(file, options), encoding, parts[0].start, parts[-1].stop)
        if lhotse_files.is_shar(file):
            found = self._shar_records(file, lines, request)
        elif file.sidecars:
            found = self._supervision_records(file, lines, options)
        else:
            found = (record for line in lines for record in self._records(file, line, line.manifest))
        held, held_bytes = list[tuple[int, Row | BadRecord]](), 0
        for position, row in found:
            held.append((position, row))
            if isinstance(row, dict):
                held_bytes += sum(len(value) for value in row.values() if isinstance(value, str | bytes))
            if held_bytes >= request.chunk_bytes or len(held) == min(_BATCH_LINES, request.chunk_rows):
                yield _as_records(held, schema)
                held, held_bytes = [], 0
        if held:
            yield _as_records(held, schema)

    def _groups(self, file: SourceFile, cut: Manifest, per_supervision: bool = False) -> list[list[Manifest]]:
        groups = supervision_groups(cut, per_supervision or self.record == "supervision")
        if len(groups) > 1 << _INDEX_BITS:
            raise InputError(f"{file}: a cut has over {1 << _INDEX_BITS:,} supervisions. Use `trim_to_supervisions`.")
        return groups

    def _records(
        self, file: SourceFile, line: _Line, cut: Manifest | None, per_supervision: bool = False
    ) -> Iterator[tuple[int, Row | BadRecord]]:
        first, shown = line.number << _INDEX_BITS, partial(excerpt, line.data[:200].decode(errors="replace"))
        if cut is None:
            yield first, BadRecord(first, "malformed row", f"expected a JSON object: {shown()}")
            return
        with suppress(*_SHAPE_ERRORS):
            cut = whole_cut(cut, []) if "sources" in cut else cut
        for position, group in enumerate(self._groups(file, cut, per_supervision), first):
            try:
                yield position, row_of(cut, group, per_supervision or self.record == "supervision")
            except RowRejected as error:
                yield position, BadRecord(position, error.reason, f"{cut.get('id')}: {error.detail}")
            except _SHAPE_ERRORS as error:
                finding = f"it lacks {error}" if isinstance(error, KeyError) else "it is not as Lhotse writes it"
                yield position, BadRecord(position, "malformed row", f"{finding}: {shown()}")

    def _supervision_records(
        self, file: SourceFile, lines: Iterator[_Line], options: Options
    ) -> Iterator[tuple[int, Row | BadRecord]]:
        text = TextFile(file.sidecars[0], options)
        recordings = lhotse_files.Recordings(text, self.find_encoding(text, BLOCK_BYTES).name)
        while batch := list(islice(lines, _BATCH_LINES)):
            names = [str((line.manifest or {}).get("recording_id")) for line in batch]
            found = recordings.find(set(names))
            for line, name in zip(batch, names, strict=True):
                cut = None
                with suppress(*_SHAPE_ERRORS):
                    cut = line.manifest and whole_cut(found[name], [line.manifest])
                if line.manifest and not cut:
                    position = line.number << _INDEX_BITS
                    yield position, BadRecord(position, "missing audio", f"{file.sidecars[0]} has no recording {name}")
                else:
                    yield from self._records(file, line, cut or None, per_supervision=True)

    def _shar_records(
        self, file: SourceFile, lines: Iterator[_Line], request: Request
    ) -> Iterator[tuple[int, Row | BadRecord]]:
        tar, wanted = file.sidecars[0], "audio" in request.schema.names
        clips = lhotse_files.shar_clips(tar, request.storage_options)
        for line in lines:
            name, clip = next(clips, (None, None)) if wanted else (None, None)
            if wanted and line.manifest and name != str(line.manifest.get("id")):
                finding = "has ended" if name is None else f"has `{name}` in its place"
                raise InputError(f"{file}, line {line.number}: {tar} {finding}. The two must list the same cuts.")
            for position, row in self._records(file, line, line.manifest):
                yield position, row | {"audio": clip} if isinstance(row, dict) else row


def _lines(text: TextFile, encoding: str, start: int = 0, stop: int | None = None) -> Iterator[_Line]:
    """Some of the lines that are not blank."""
    texts = (data for lines in text.lines(BLOCK_BYTES) for data in lines.texts)
    for number, data in islice((pair for pair in enumerate(texts, 1) if pair[1].strip()), start, stop):
        yield _Line(number, data, lhotse_files.parsed(data, encoding))


def _refuse_shar_without_tar(file: SourceFile, cut: Manifest) -> None:
    kind = None
    with suppress(*_SHAPE_ERRORS):
        kind = cut["recording"]["sources"][0]["type"]
    if kind == "shar":
        raise InputError(
            f"{file}: these cuts are of Shar, and the source lacks their `recording` tar. Give the folder."
        )


def _merged(parts: list[Part], detail: Any) -> Part:
    size_bytes, rows = sum(part.size_bytes for part in parts), sum(part.rows or 0 for part in parts)
    return Part(parts[0].start, parts[-1].stop, size_bytes, rows, detail)


def _python_type(value: Any) -> type:
    return str if type(value) is int and abs(value) >> 63 else type(value)


def _arrow_type(kinds: set[type]) -> pa.DataType:
    if kinds <= {int, float}:
        return pa.float64() if float in kinds else pa.int64()
    return pa.bool_() if kinds == {bool} else pa.string()


def _as_records(found: list[tuple[int, Row | BadRecord]], schema: pa.Schema) -> Records:
    good = [(position, row) for position, row in found if isinstance(row, dict)]
    columns = []
    for field in schema:
        values = [row.get(field.name) for _, row in good]
        if convert := {pa.string(): as_text, pa.float64(): float}.get(field.type):
            values = [None if value is None else convert(value) for value in values]
        columns.append(pa.array(values, field.type))
    positions = np.array([position for position, _ in good], np.int64)
    bad = [row for _, row in found if isinstance(row, BadRecord)]
    return Records(pa.RecordBatch.from_arrays(columns, schema=schema), positions, bad)
