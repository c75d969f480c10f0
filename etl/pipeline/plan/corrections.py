"""What releases up to 0.2.0 may have stored wrongly. The next build of such a dataset redoes its rows, and says why.

A check errs towards rebuilding where the manifest and a look at the source cannot tell. That is safe, since ids and
splits stay. Only the scalers of the columns that a correction names, and its feature, are fitted afresh.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.stored_hashes import hashed_decomposed_text
from etl.pipeline.plan.stored_tokens import has_misplaced_tokens
from etl.rows.numeric_text import used_as_numbers
from etl.sources.base import Format, Probe, Probing, Snapshot
from etl.sources.lines.file import TextFile
from etl.sources.lines.ranges import ByteRange, ranges_of, scan_ranges
from etl.sources.schema import SourceSchema, widen
from etl.sources.source_file import SourceFile
from etl.sources.stored_files import GZIP_ENCODED
from etl.sources.units import RuledFormat
from etl.storage.arrays import has_matrices
from etl.storage.filesystems import Options
from etl.storage.records import schema_from_text
from etl.version import REVISION
from etl.vocabulary.values import composed

# Without any of these, an expression on integers, booleans and text has no NaN, no rounding and no overflow.
_INEXACT = re.compile(r"""[/(]|::|\d\.\d|\d{7}|[\w"]\s*\*\s*[^\d\s]""")
_BARE_NAN = re.compile(rb"[:,\[]\s*(NaN|-?Infinity)\s*[,}\]]")
_OVERLAP_BYTES = 1 << 10
_UNPARSED_CSV = ("malformed row", "repeated header", "row of totals", "wrong encoding")
_READ_NOW = (
    "not UTF-8",
    "name is not UTF-8",
    "invalid vector",
    "wrong vector size",
    "field of the wrong type",
    "malformed conversation",
)


@dataclass(frozen=True)
class Correction:
    fault: str
    """What an earlier release may have done, as in "it could ..."."""
    columns: Sequence[str] = ()
    """The columns whose stored values may be wrong."""
    retyped: bool = False
    """Whether their stored types may be wrong too."""
    feature: str | None = None
    """A feature whose vocabulary is wrong."""


def find_corrections(previous: PreviousVersion, snapshot: Snapshot, probing: Probing) -> list[Correction]:
    if previous.state is None or previous.state.revision == REVISION:
        return []
    if isinstance(snapshot.format, RuledFormat):
        # The checks of the files need the one source that the version had. All its rows are built again anyway.
        return [Correction("store wrong values", _source_schema(previous).names), *_in_features(previous)]
    files = [file for file in snapshot.files if previous.has_file(file)]
    found = [*_in_listing(previous, snapshot), *_in_rules(previous), *_in_features(previous)]
    found += [*_in_texts(previous, probing), *_in_chats(previous, files, probing)]
    if hashed_decomposed_text(previous, snapshot.format, files, replace(probing, known=pa.schema([]))):
        found.append(Correction("hash two ways of writing an accent apart"))
    return (
        [*found, *_in_files(previous, snapshot.format, files, replace(probing, known=pa.schema([])))]
        if files
        else found
    )


def _in_listing(previous: PreviousVersion, snapshot: Snapshot) -> Iterator[Correction]:
    if any(previous.has_uri(uri) for uris in snapshot.skipped.values() for uri in uris):
        yield Correction("read a backup, or read a file twice through a link")
    if any(file.stamp.endswith(GZIP_ENCODED) for file in snapshot.files):
        yield Correction("read only part of an object with `Content-Encoding: gzip`")
    if reasons := [reason for reason in _READ_NOW if reason in previous.manifest.accounts.rejected]:
        yield Correction(f"reject records as `{reasons[0]}` that can be read")


def _in_rules(previous: PreviousVersion) -> Iterator[Correction]:
    assert previous.state is not None
    spec, inputs = (
        previous.manifest.spec,
        schema_from_text(previous.state.rule_inputs) if previous.state.rule_inputs else [],
    )
    derived = spec.get("derive") or {}
    texts = [*derived.values(), *spec.get("filter", ()), *filter(None, [(spec.get("downsample") or {}).get("where")])]
    exact = (pa.types.is_signed_integer, pa.types.is_boolean, pa.types.is_string, pa.types.is_date)
    strings = [field.name for field in inputs if field.type == pa.string()]
    if texts and (
        spec.get("function")
        or any(not any(test(field.type) for test in exact) for field in inputs)
        or any(_INEXACT.search(text) or used_as_numbers(text, strings) for text in texts)
    ):
        yield Correction("take NaN for a number in a rule, or round or overflow there", list(derived))
    split = spec.get("split") or {}
    compared = {*spec.get("map", ()), split.get("column"), split.get("time")}
    if narrow := [
        field.name for field in _source_schema(previous) if field.name in compared and _is_narrow(field.type)
    ]:
        yield Correction("miss a float32 or a decimal that `map` or `split` names", narrow)
    listed = {**spec.get("map", {}), split.get("column"): map("".join, (split.get("values") or {}).values())}
    if accented := [name for name, values in listed.items() if not "".join(values).isascii()]:
        yield Correction("miss a value that `map` or `split` names, if its accents are written another way", accented)


def _in_features(previous: PreviousVersion) -> Iterator[Correction]:
    assert previous.state is not None
    for name, feature in previous.state.features.items():
        options, inputs = feature.options, schema_from_text(feature.inputs)
        limits = [*(options.get("edges") or ()), *(options.get("clip") or ()), options.get("missing")]
        if any(map(_is_narrow, inputs.types)) and any(isinstance(limit, float) for limit in limits):
            yield Correction("miss a float32 or a decimal at a bin's edge or a limit", inputs.names)
        if any(map(pa.types.is_floating, inputs.types)) and _scales_rounding(feature.state):
            yield Correction("scale the rounding errors of a constant column", inputs.names)
        if options["type"] in ("category", "label", "cross"):
            vocabularies = (vocabulary.read(previous.store) for vocabulary in feature.vocabularies)
            if any(composed(values) is not values for values in vocabularies):
                yield Correction("give two ids to two ways of writing an accent", feature=name)
        if options["type"] == "copy" and name == "labels" and any(map(_holds_integer_lists, inputs.types)):
            yield Correction("pad `labels` with a real tag")
        if options.get("separator"):
            yield Correction("cut a printed list at the wrong places")
        if options["type"] == "date" and pa.string() in inputs.types:
            yield Correction("put a year of two digits in the wrong century", inputs.names)
        if options["type"] == "audio":
            yield Correction("store the wrong channel or stretch of a clip, or a clip that is cut off")


def _in_texts(previous: PreviousVersion, probing: Probing) -> Iterator[Correction]:
    assert previous.state is not None
    packing = previous.manifest.packing
    for name, feature in previous.state.features.items():
        options = feature.options
        if options["type"] != "text":
            continue
        if name == "labels":
            yield Correction("pad `labels` with a real token")
        elif packing and packing.column == name and options.get("eos") is None and options.get("tokenizer"):
            yield Correction("pack documents with no EOS between them")
        elif has_misplaced_tokens(previous, name, probing):
            yield Correction("double a BOS or EOS that the text spells, or take one inside a text for the token")


def _in_chats(previous: PreviousVersion, files: Sequence[SourceFile], probing: Probing) -> Iterator[Correction]:
    assert previous.state is not None
    spec = previous.manifest.spec
    readable = spec["source"]["format"] == "json" and not any(map(spec.get, ("map", "function", "derive")))
    for name, feature in previous.state.features.items():
        if feature.options["type"] == "chat":
            # Imported on use, since it loads the tokenizers' modules and Jinja.
            from etl.pipeline.plan.stored_chats import signs_of_faults

            signs = signs_of_faults(name, feature, previous.store) if readable else None
            if signs is None or _any_match(signs, files, probing):
                yield Correction("train on a reply that was garbled or incomplete, or on a special token in a message")


def _in_files(
    previous: PreviousVersion, source: Format, files: Sequence[SourceFile], probing: Probing
) -> Iterator[Correction]:
    name, stored = previous.manifest.spec["source"]["format"], _source_schema(previous)
    if previous.manifest.libraries.get("shard-etl") == "0.1.0" and any(map(has_matrices, stored.types)):
        yield Correction("store wrong values for nested fixed-size lists")
    if name == "webdataset":
        yield Correction("pass over members of a tar")
    if name == "json" and _any_match(_BARE_NAN, files, probing):
        yield Correction("take a bare NaN in JSON for text")
    if name not in ("csv", "parquet", "arrow"):
        return
    probes = source.probe_all(files, probing)
    now = SourceSchema(files, [probe.schema for probe in probes])
    changed = [field.name for field in stored if field.name not in now.found or not _is_read_alike(field, now)]
    # A file that has gone may have had the only copy of a column.
    if changed and len(files) == previous.file_count:
        yield Correction(f"misread the header or the type of column `{changed[0]}`", changed, retyped=True)
    if name == "csv":
        yield from _in_delimited(previous, probes, stored, whole=len(files) == previous.file_count)
        return
    narrow = {field.name for probe in probes for field in probe.schema if _is_narrow(field.type)}
    if mixed := [field.name for field in stored if field.name in narrow and field.type == pa.float64()]:
        yield Correction("round a float32 or a decimal among wider floats", mixed)
    fewest_rows = min(sum(part.rows or 1 for part in probe.parts) or np.inf for probe in probes)
    gaps = {
        column
        for segment in previous.manifest.segments
        for column, count in segment.missing.items()
        if count >= fewest_rows
    }
    if files[1:] and (indexes := [field.name for field in stored if field.name in gaps and field.type == pa.int64()]):
        yield Correction("miss a column that pandas saved as a range index", indexes)


def _in_delimited(
    previous: PreviousVersion, probes: Sequence[Probe], stored: pa.Schema, *, whole: bool
) -> Iterator[Correction]:
    accounts, parts = previous.manifest.accounts, [part for probe in probes for part in probe.parts]
    before = accounts.read, sum(accounts.rejected.get(reason, 0) for reason in _UNPARSED_CSV)
    now = sum(part.rows or 0 for part in parts), sum(probe.unparsed_rows for probe in probes)
    if not whole or before != now or any(part.detail[0].dialect.escape != '"' for part in parts):
        yield Correction("misread the quotes, the first row or the totals of a CSV file")
    if times := [field.name for field in stored if pa.types.is_temporal(field.type)]:
        yield Correction("put a year of two digits in the wrong century", times)


def _source_schema(previous: PreviousVersion) -> pa.Schema:
    return schema_from_text(previous.manifest.source_schema) if previous.manifest.source_schema else pa.schema([])


def _is_read_alike(stored: pa.Field, now: SourceSchema) -> bool:
    [kind] = now.select([stored.name]).types
    return kind == stored.type or (widen(kind, stored.type) == stored.type and "timestamp" not in str(kind))


def _holds_integer_lists(kind: pa.DataType) -> bool:
    return (pa.types.is_list(kind) or pa.types.is_large_list(kind)) and pa.types.is_integer(kind.value_type)


def _is_narrow(kind: pa.DataType) -> bool:
    return kind in (pa.float16(), pa.float32()) or pa.types.is_decimal(kind)


def _scales_rounding(state: dict[str, list[float]]) -> bool:
    if not {"center", "spread"} <= state.keys():
        return False
    center, spread = np.array(state["center"], float), np.array(state["spread"], float)
    width = np.array(state.get("max", center), float) - np.array(state.get("min", center), float)
    return bool(
        ((width > 0) & (width <= 1e-6 * np.abs(state.get("max", center))) | (spread <= 1e-14 * abs(center))).any()
    )


def _any_match(pattern: re.Pattern[bytes], files: Sequence[SourceFile], probing: Probing) -> bool:
    options = probing.storage_options
    ranges = [part for file in files for part in ranges_of(file, TextFile(file, options).can_be_cut)]
    look = partial(_has_match, pattern, options)
    return any(scan_ranges("look for misread values", [(part, look) for part in ranges], probing))


def _has_match(pattern: re.Pattern[bytes], options: Options, part: ByteRange) -> bool:
    """Reads blocks that overlap, and not lines: a JSON array may be one line of any length."""
    file, tail, offset = TextFile(part.file, options), b"", part.start
    for block in file.blocks(1 << 20, part.start, part.stop):
        if pattern.search(text := tail + block):
            return True
        tail, offset = text[-_OVERLAP_BYTES:], offset + len(block)
        if file.can_be_cut and offset >= part.stop + _OVERLAP_BYTES:
            break
    return False
