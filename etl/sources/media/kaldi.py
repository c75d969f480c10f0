"""Kaldi data directories: `wav.scp`, and `text`, `utt2spk`, `segments` and `reco2file_and_channel` where they exist."""

import math
import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import pyarrow as pa

from etl.errors import InputError
from etl.sources.base import Part, Probe, Request
from etl.sources.lines.decoded import Line, bad_line, decoded_lines, undecodable
from etl.sources.lines.file import TextFile
from etl.sources.listing import SourceFile
from etl.sources.media.commands import REMEDY, decoded_file
from etl.sources.media.corpora import Parsed, Utterance, Utterances, files_named, key_and_rest
from etl.storage.filesystems import Options

_TABLES = {"text": "text", "utt2spk": "speaker"}
_CHANNELS = "reco2file_and_channel"
# `reco2file_and_channel` numbers the sides of a call from 1, but the fifth field of `segments` numbers channels from 0.
_SIDES = {"A": "A", "B": "B", "1": "A", "2": "B"}
# A table this small is read whole. A larger one is bisected, since Kaldi keeps them sorted.
_SEARCHED_BYTES = 256 << 10


class Kaldi(Utterances):
    """The columns are `audio`, `id`, `text` and `speaker`, with segments also `recording`, `offset` and `duration`,
    and `channel_selector` where the tables or `sph2pipe` name channels."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return any(file.uri.endswith("/wav.scp") for file in files)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        by_uri = {file.uri: file for file in files}
        if len(files) == 1:
            raise InputError(f"{files[0]}: give the folder as the source, so that `text` and `segments` are read too.")
        chosen = []
        for scp in files_named(files, r"wav\.scp", "`wav.scp`"):
            # Kaldi's scripts leave copies of the tables in split4/1/ and the like.
            if not re.search(r"(^|/)split\d+(utt)?/\d+/wav\.scp$", scp.name):
                folder = posixpath.dirname(scp.uri)
                tables = [by_uri.get(f"{folder}/{name}") for name in ("segments", "wav.scp", *_TABLES, _CHANNELS)]
                first, *others = filter(None, tables)
                chosen.append(replace(first, sidecars=tuple(others)))
        return self.with_splits(chosen)

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        folders = tuple(f"{posixpath.dirname(table.uri)}/" for table in selected)
        tables = (file for file in unread if file.uri.startswith(folders) and file.uri.endswith(".scp"))
        rules = {file.uri: "a list of features, or a copy that Kaldi's scripts made" for file in tables}
        return rules | super().skip_rules(unread, selected, storage_options)

    def schema_of(self, file: SourceFile) -> pa.Schema:
        tables = _sidecars(file)
        names = ["audio", "id", *(column for name, column in _TABLES.items() if name in tables), "channel_selector"]
        times = {"recording": pa.string(), "offset": pa.float64(), "duration": pa.float64()}
        return pa.schema(dict.fromkeys(names, pa.string()) | (times if "wav.scp" in tables else {}))

    def probe(self, file: SourceFile, part_bytes: int, storage_options: Options) -> Probe:
        probe = super().probe(file, part_bytes, storage_options)
        tables = _sidecars(file)
        if _CHANNELS in tables or any(self._names_channels(table, storage_options) for table in (file, *file.sidecars)):
            return probe
        return replace(probe, schema=probe.schema.remove(probe.schema.get_field_index("channel_selector")))

    def _names_channels(self, table: SourceFile, options: Options) -> bool:
        if (name := posixpath.basename(table.uri)) not in ("segments", "wav.scp"):
            return False
        text = TextFile(table, options)
        lines = (line.text for line in decoded_lines(text, self.find_encoding(text).name))
        if name == "segments":
            return any(len(line.split()) == 5 for line in lines)
        return any("sph2pipe" in line and re.search(r"\s-c", line) for line in lines)

    def utterance(self, file: SourceFile, line: Line) -> Parsed:
        if file.uri.endswith("/segments"):
            return _segment(line)
        return dict(zip(("id", "audio"), key_and_rest(line.text), strict=True))

    def utterances(self, file: SourceFile, lines: list[Line], part: Part, request: Request) -> list[Parsed]:
        rows, tables = super().utterances(file, lines, part, request), _sidecars(file)
        recording = "recording" if "wav.scp" in tables else "id"
        # Each join is a table's name, the column that it gives, and the column that holds its keys.
        joins = [(name, column, "id") for name, column in _TABLES.items() if column in request.schema.names]
        joins += [("wav.scp", "audio", recording), (_CHANNELS, "file_and_side", recording)]
        for name, column, key in (join for join in joins if join[0] in tables):
            keys, encoding = {row[key] for row in rows if isinstance(row, dict)}, part.detail[tables[name].uri]
            entries = _look_up(TextFile(tables[name], request.storage_options), encoding, keys)
            for number, row in enumerate(rows):
                if isinstance(row, dict) and (entry := entries.get(row[key])):
                    row[column] = key_and_rest(entry.text)[1]
                    if not entry.valid:
                        rows[number] = undecodable(entry, encoding)._replace(position=lines[number].position)
        return [_checked(line, row) if isinstance(row, dict) else row for line, row in zip(lines, rows, strict=True)]


def _sidecars(file: SourceFile) -> dict[str, SourceFile]:
    return {posixpath.basename(table.uri): table for table in file.sidecars}


def _segment(line: Line) -> Parsed:
    try:
        key, recording, first, last, *channel = line.text.split()
        start, end = float(first), float(last)
    except ValueError:
        start = end = math.nan
    if not (0 <= start < end < math.inf or (start >= 0 and end == -1)) or channel[1:]:
        return bad_line(line, "malformed row", "expected `utterance recording start end`, and at most a channel")
    row = {"id": key, "recording": recording, "offset": start, "duration": None if end == -1 else end - start}
    return row | {"channel_selector": channel[0] if channel else None}


def _checked(line: Line, row: Utterance) -> Parsed:
    path = row.get("audio")
    if not path:
        return bad_line(line, "missing audio", "wav.scp has no file for it")
    if path.endswith("|") or path.startswith("|") or path == "-":
        if (decoded := decoded_file(path)) is None:
            return bad_line(line._replace(text=path), "shell command", REMEDY)
        row["audio"] = decoded.path
        if decoded.side:
            # The other tables number the channels of the command's output.
            if row.get("channel_selector") not in (None, "0"):
                return bad_line(line, "bad channel", f"`{path}` gives one channel, which is number 0")
            row["channel_selector"] = decoded.side
    if re.search(r"\.ark:\d+(\[.*\])?$", path):
        return bad_line(line._replace(text=path), "Kaldi archive", "only audio files are read")
    if "file_and_side" in row and not row.get("channel_selector"):
        row["channel_selector"] = _SIDES.get("".join(row["file_and_side"].split()[1:]).upper())
        if row["channel_selector"] is None:
            return bad_line(line, "bad channel", f"{_CHANNELS} has `{row['file_and_side']}`, not a file and A or B")
    return row


def _look_up(text: TextFile, encoding: str, keys: set[str]) -> dict[str, Line]:
    """Find the line of each key in a table. If bisecting misses a key, the table may be unsorted and is read whole."""

    def among(lines: Iterable[Line]) -> dict[str, Line]:
        return {key: line for line in lines if (key := _key(line)) in keys}

    if keys and text.can_be_cut and text.file.size_bytes > _SEARCHED_BYTES:
        first, last = min(keys), max(keys)
        low, high = 0, text.file.size_bytes
        while high - low > _SEARCHED_BYTES // 4:
            middle = (low + high) // 2
            line = next(decoded_lines(text, encoding, middle, numbered=False), None)
            low, high = (middle, high) if line and "" < _key(line) < first else (low, middle)
        lines = decoded_lines(text, encoding, low, numbered=False)
        if len(found := among(takewhile(lambda line: _key(line) <= last, lines))) == len(keys):
            return found
    return among(decoded_lines(text, encoding)) if keys else {}


def _key(line: Line) -> str:
    return "".join(line.text.split(maxsplit=1)[:1])
