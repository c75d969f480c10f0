"""Read each unit once for what `dedup` compares, and store that as signatures. No later step needs the source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.curation import minhash
from etl.curation.words import as_text
from etl.features.ledger import Ledger
from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.files import with_digests
from etl.pipeline.dedup.record import SPAN_BYTES, FileKey, Piece, Span
from etl.pipeline.dedup.rules import DedupRule
from etl.pipeline.prepare.identity import value_hashes
from etl.pipeline.prepare.read import request_of
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.rules import Rules
from etl.rows.transforms import Columns, RowTransforms
from etl.shuffle.keys import mix, salt
from etl.sources.units import POSITION_BITS, Unit, read_unit, split_origins
from etl.storage.arrays import from_values, to_arrow, to_numpy
from etl.storage.records import FileRef, get, put, table_from_bytes, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.table import hashes_of

POSITION, TIME = "position", "time"
# The columns of each rule, after its number. A row whose keys are all 0 has no value to compare.
KEYS, SKETCH, ORDER = "keys", "sketch", "order"
_SIGNED_ROWS = 1 << 13

Arrays = dict[str, np.ndarray]


def sign_unit(
    context: BuildContext, rules: Sequence[DedupRule], early: Rules, unit: Unit
) -> list[tuple[FileKey, Piece]]:
    """`early` are the spec's rules that need no join."""
    keys = {span.number: (span.file.split, span.file.name) for span in unit.ranges}
    pieces, held, size_bytes = list[tuple[int, Piece]](), list[Arrays](), 0
    for origins, columns in _curated(context, early, unit):
        held.append({POSITION: origins, **_signed(context, rules, columns)})
        if (size_bytes := size_bytes + sum(array.nbytes for array in held[-1].values())) >= SPAN_BYTES:
            pieces += _store(context.pending, held)
            held, size_bytes = [], 0
    return [(keys[number], piece) for number, piece in [*pieces, *(_store(context.pending, held) if held else ())]]


def read_span(store: Store, span: Span, rule: int, horizon: float | None) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield the places of the retained rows that have a value under this rule, in rising order, with their columns."""
    by_file: list[tuple[FileRef, list[tuple[int, Piece]]]] = []
    for number, piece in span.pieces:
        if not by_file or by_file[-1][0] != piece.signatures:
            by_file.append((piece.signatures, []))
        by_file[-1][1].append((number, piece))
    for ref, pieces in by_file:
        [batch] = table_from_bytes(get(store, ref)).to_batches()
        stored = {name: to_numpy(column) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
        rows = np.concatenate([np.arange(piece.start, piece.start + piece.rows) for _, piece in pieces])
        numbers = np.repeat([number for number, _ in pieces], [piece.rows for _, piece in pieces])
        wanted = stored[f"{rule} {KEYS}"].max(axis=1) > 0
        if horizon is not None:
            wanted &= stored[TIME] >= horizon
        rows, numbers = rows[wanted[rows]], numbers[wanted[rows]]
        own = {name: stored[f"{rule} {name}"][rows] for name in (KEYS, SKETCH, ORDER) if f"{rule} {name}" in stored}
        yield numbers.astype(np.uint64) << np.uint64(POSITION_BITS) | stored[POSITION][rows], own


def _curated(context: BuildContext, early: Rules, unit: Unit) -> Iterator[tuple[np.ndarray, Columns]]:
    """The rows that reach `dedup`, a few at a time."""
    inputs = pa.schema(field for field in context.rule_inputs if field.name in context.schema.names)
    transforms, needed = RowTransforms.for_inputs(early, inputs, context.function), context.curation.columns
    # A record with a cell that cannot be parsed must not stand for its copies, so plain columns are read too.
    plain = [field.name for field in context.schema if not (field.type.num_fields or field.type == pa.binary())]
    schema = pa.schema(field for field in context.schema if field.name in {*plain, *inputs.names, *needed})
    request = replace(request_of(context), schema=schema.with_metadata(context.schema.metadata or {}), is_partial=True)
    for chunk in read_unit(context.format, unit, request):
        ledger, rows = Ledger(len(chunk.origins)), chunk.rows
        columns = transforms.curated(dict(zip(rows.schema.names, rows.columns, strict=True)), ledger, context.curation)
        kept = np.flatnonzero(ledger.kept)
        for first in range(0, len(kept), _SIGNED_ROWS):
            picks = kept[first : first + _SIGNED_ROWS]
            origins, picked = chunk.origins[picks], {name: columns[name].take(to_arrow(picks)) for name in needed}
            yield origins, with_digests(context, unit, origins, picked)


def _signed(context: BuildContext, rules: Sequence[DedupRule], columns: Columns) -> Arrays:
    arrays: Arrays = {}
    if context.spec.retain and (time := context.spec.time_column):
        arrays[TIME] = TimeAxis(pa.field(time, columns[time].type)).values(columns[time])
    for number, rule in enumerate(rules):
        if threshold := rule.options.near:
            first, *others = texts = [as_text(columns[name]) for name in rule.columns]
            text = pc.binary_join_element_wise(*texts, "\n", null_handling="replace") if others else first
            present, keys, arrays[f"{number} {SKETCH}"] = minhash.signatures(text, threshold, rule.options.ngram)
            arrays[f"{number} {KEYS}"] = keys * present[:, None]
        else:
            arrays[f"{number} {KEYS}"] = sum(_hashes(name, columns[name]) for name in rule.columns)  # type: ignore[assignment]
        if rule.order:
            arrays[f"{number} {ORDER}"] = rule.order.values(columns)
    return arrays


def _hashes(name: str, values: pa.Array) -> np.ndarray:
    """128 bits a value, since 64 would merge some of a billion distinct rows. A missing or empty value gives 0."""
    hashes = np.column_stack([value_hashes(values), value_hashes(values, _second_hashes)])
    return mix(hashes ^ salt(name, 0)) * (hashes[:, :1] != 0)


def _second_hashes(texts: pa.Array) -> np.ndarray:
    prefix, nothing = from_values([b"\xffanother", b""], pa.binary())
    return hashes_of(pc.binary_join_element_wise(prefix, texts.cast(pa.binary()), nothing)) * (
        to_numpy(pc.binary_length(texts)) > 0
    )


def _store(pending: Store, held: list[Arrays]) -> list[tuple[int, Piece]]:
    arrays = {name: np.concatenate([part[name] for part in held]) for name in held[0]}
    numbers, arrays[POSITION] = split_origins(arrays[POSITION])
    batch = pa.RecordBatch.from_arrays(list(map(to_arrow, arrays.values())), list(arrays))
    ref = put(pending, "inputs/signatures", ".arrow", table_to_bytes(batch), durable=False)
    row_bytes = sum(array.nbytes for array in arrays.values()) // len(numbers)
    found = (part.tolist() for part in np.unique(numbers, return_index=True, return_counts=True))
    return [
        (number, Piece(ref, start, rows, int(arrays[POSITION][start]), rows * row_bytes))
        for number, start, rows in zip(*found, strict=True)
    ]
