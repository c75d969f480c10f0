"""Infer the fields of JSON files and their types: from a sample, then by a scan for what is still undecided."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from etl.errors import InputError
from etl.sources.base import Part, Probing
from etl.sources.lines.decoded import BLOCK_BYTES, Encoding, excerpt
from etl.sources.lines.file import TextFile
from etl.sources.lines.json_records import Parsed, is_document, parse_lines, parse_range
from etl.sources.lines.json_types import Kinds, exact_type, kinds_of, kinds_of_type, parents_of, type_for, unnest
from etl.sources.lines.ranges import ByteRange, ranges_of, scan_ranges
from etl.storage.filesystems import Options

# The sample is a file's start, and a few windows further on.
_SAMPLE_BYTES, _WINDOWS, _WINDOW_BYTES = 256 << 10, 3, 16 << 10
# An object with more distinct fields than this is a map, keyed by something like an id.
_MOST_NESTED_FIELDS = 1000
_SIMPLE_TYPES = (pa.int64(), pa.float64(), pa.bool_())
_PATTERN = re.compile(r"[*?\[]")
# No JSON writer escapes these characters.
_PLAIN_KEY = re.compile(r"[\w -]+", re.ASCII)


@dataclass
class Fields:
    """The fields of some records, in order of first appearance."""

    kinds: dict[str, Kinds] = field(default_factory=dict)
    first_texts: dict[str, str] = field(default_factory=dict)
    """The start of each field's first string, to show why the field is not numeric."""

    def add(self, name: str, values: Sequence[Any]) -> None:
        kinds = kinds_of(values)
        self.kinds[name] = self.kinds.get(name, kinds) | kinds
        if (0, "text") in kinds and name not in self.first_texts:
            self.first_texts[name] = excerpt(next(value for value in values if type(value) is str)[:40])


def _merged(parts: Iterable[Fields]) -> Fields:
    merged = Fields()
    for fields in parts:
        merged.kinds.update({name: merged.kinds.get(name, kinds) | kinds for name, kinds in fields.kinds.items()})
        merged.first_texts = fields.first_texts | merged.first_texts
    return merged


@dataclass(frozen=True)
class FileSample:
    encoding: Encoding
    parts: list[Part]
    fields: Fields
    unscanned: list[ByteRange]
    """The ranges that a scan must read: the whole file, or none if the sample covered it."""


class FieldNames:
    """Names of fields, and patterns such as `x*`. A pattern reaches into objects only if it has a dot."""

    def __init__(self, words: Collection[str]) -> None:
        self.words = frozenset(words)
        self.patterns = [word for word in self.words if _PATTERN.search(word)]
        parents = parents_of(self.words)
        self.parents = None if any(map(_PATTERN.search, parents)) else parents
        """The keys whose objects hold such fields. None if any key may."""

    def matches(self, name: str, *, nested: bool) -> bool:
        return name in self.words or any(
            fnmatchcase(name, pattern) for pattern in self.patterns if "." in pattern or not nested
        )

    def search_bytes(self) -> list[bytes] | None:
        """Byte strings of which a line must contain one to have any of the fields. None if only parsing can tell."""
        keys = {word: word.rpartition(".")[2] for word in self.words}
        if self.patterns or not all(map(_PLAIN_KEY.fullmatch, keys.values())):
            return None
        return [(f'{key}"' if "." in word else f'"{key}"').encode() for word, key in keys.items()]


def sample_file(text: TextFile, encoding: Encoding, part_bytes: int, wanted: FieldNames) -> FileSample:
    file, document, sample = text.file, is_document(text), Parsed()
    for parsed in parse_range(text, encoding.name, _SAMPLE_BYTES, 0, file.size_bytes):
        sample.records += parsed.records
        sample.bad += parsed.bad[:1]
        sample.size_bytes += parsed.size_bytes
        if sample.size_bytes >= _SAMPLE_BYTES:
            break
    if sample.bad and not sample.records:
        first = sample.bad[0]
        raise InputError(
            f"{file}, line {first.position}: {first.reason} ({first.detail}), and no object follows. "
            "Move the file away, or choose the files with a pattern such as `*.jsonl`."
        )
    complete, can_be_cut = sample.size_bytes < _SAMPLE_BYTES, text.can_be_cut and not document
    if can_be_cut and not complete:
        for window in range(1, _WINDOWS + 1):
            start = max(0, file.size_bytes * window // _WINDOWS - _WINDOW_BYTES)
            for lines in text.lines_within(4 * _WINDOW_BYTES, start, start + _WINDOW_BYTES, numbered=False):
                sample.records += parse_lines(lines, encoding.name).records
    parts = [] if complete and not sample.records else text.parts(None if document else part_bytes)
    return FileSample(
        encoding,
        [part._replace(detail=encoding.name) for part in parts],
        _sampled_fields(sample.records, wanted),
        [] if complete else ranges_of(file, can_be_cut),
    )


def scan_fields(samples: Sequence[FileSample], words: Collection[str], probing: Probing) -> list[Fields]:
    """Each file's fields. Those that `words` name are inferred from all its records, the rest from its sample.

    A field that the samples show to be text stays text, so it needs no scan.
    """
    kinds = _merged(sample.fields for sample in samples).kinds
    undecided = [word for word in words if word not in kinds or exact_type(kinds[word]) not in (None, pa.string())]
    names, results = FieldNames(undecided), [sample.fields for sample in samples]
    ranges = [(n, byte_range) for n, sample in enumerate(samples) for byte_range in sample.unscanned if names.words]
    types = {name: type_for(kinds[name]) for name in sorted(names.words) if name in kinds and "." not in name}
    simple = pa.schema((name, kind) for name, kind in types.items() if kind in _SIMPLE_TYPES)
    scan = partial(_scan, names, simple, probing.storage_options)
    scans = [(byte_range, partial(scan, samples[n].encoding.name)) for n, byte_range in ranges]
    for (n, _), fields in zip(ranges, scan_ranges("find types", scans, probing), strict=True):
        results[n] = _merged([results[n], fields])
    return results


def field_types(files: Sequence[Fields], known: pa.Schema) -> dict[str, pa.DataType]:
    """For each field, the type that holds its values in all these files and in earlier builds."""
    earlier = dict(zip(known.names, known.types, strict=True))
    types = {}
    for name, kinds in _merged(files).kinds.items():
        types[name] = type_for(kinds)
        # Lists would be rejected one by one as text. Left as lists, they stop the build with a type conflict.
        if name in earlier and not (earlier[name] == pa.string() and pa.types.is_list(types[name])):
            types[name] = type_for(kinds | kinds_of_type(earlier[name]))
    return types


def _values_by_field(records: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return values


def _sampled_fields(records: Sequence[dict[str, Any]], wanted: FieldNames) -> Fields:
    """The fields of sampled records. A map contributes only its `wanted` keys."""
    top_level = set[str]().union(*records)
    unnest(records, None)
    columns, fields = _values_by_field(records), Fields()
    nested = Counter(name.partition(".")[0] for name in columns if name not in top_level)
    for name, values in columns.items():
        in_map = name not in top_level and nested[name.partition(".")[0]] > _MOST_NESTED_FIELDS
        if not in_map or wanted.matches(name, nested=True):
            fields.add(name, values)
    return fields


def _scan(names: FieldNames, simple: pa.Schema, options: Options, encoding: str, byte_range: ByteRange) -> Fields:
    """Infer the fields `names` from a range. `simple` has those that the samples show as numbers or booleans."""
    text, fields = TextFile(byte_range.file, options), Fields()
    keys = FieldNames(names.words - set(simple.names)).search_bytes()
    if keys is None or is_document(text):
        for parsed in parse_range(text, encoding, BLOCK_BYTES, byte_range.start, byte_range.stop):
            _add_matching(fields, parsed.records, names)
        return fields
    for lines in text.lines_within(BLOCK_BYTES, byte_range.start, byte_range.stop, numbered=False):
        data = b"\n".join(lines.texts)
        if any(key in data for key in keys) or (extremes := _extremes(data, simple)) is None:
            _add_matching(fields, parse_lines(lines, encoding).records, names)
            continue
        for name, values in extremes.items():
            fields.add(name, values)
    return fields


def _add_matching(fields: Fields, records: Sequence[dict[str, Any]], names: FieldNames) -> None:
    top_level = set[str]().union(*records) if names.patterns else set()
    unnest(records, names.parents)
    if names.patterns:
        for name, values in _values_by_field(records).items():
            if names.matches(name, nested=name not in top_level):
                fields.add(name, values)
        return
    for name in sorted(names.words):
        if values := [record[name] for record in records if name in record]:
            fields.add(name, values)


def _extremes(lines: bytes, schema: pa.Schema) -> dict[str, list[Any]] | None:
    """Each field's least and greatest value, by Arrow's faster parser. None unless the types surely hold all values."""
    if not len(schema):
        return {}
    # Arrow can crash on a block that starts with a bare `null`.
    if not lines.startswith(b"{"):
        return None
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(lines),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(lines) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="ignore"),
        )
    except pa.ArrowInvalid:
        return None
    columns = {name: table[name] for name in schema.names if table[name].null_count < len(table)}
    extremes = {name: list(pc.min_max(column).as_py().values()) for name, column in columns.items()}
    # Arrow rounds a large integer to a float silently.
    rounded = any(type(value) is float and abs(value) >= 2**53 for values in extremes.values() for value in values)
    return None if rounded else extremes
