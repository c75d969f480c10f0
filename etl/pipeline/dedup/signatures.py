"""Read each unit once for what `dedup` compares, and store that as signatures. No later step needs the source."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.curation import minhash
from etl.curation.words import as_text
from etl.features.ledger import Ledger
from etl.pipeline.cluster.reporting import report
from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.blocks import Arrays, BlockReader, write_blocks
from etl.pipeline.dedup.files import with_digests
from etl.pipeline.dedup.record import SPAN_BYTES, SPAN_ROWS, FileKey, Piece, Span
from etl.pipeline.dedup.rules import DedupRule
from etl.pipeline.prepare.identity import value_hashes
from etl.pipeline.prepare.read import request_of
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.rules import Rules
from etl.rows.transforms import Columns, RowTransforms
from etl.shuffle.keys import mix, salt
from etl.sources.chunks import read_unit
from etl.sources.units import POSITION_BITS, UNIT_FILES, FileRange, Unit, split_origins
from etl.storage.arrays import columns_by_name, from_values, to_arrow, to_numpy
from etl.storage.store import Store
from etl.vocabulary.table import hashes_of

POSITION, TIME = "position", "time"
# The columns of each rule, after its number. A row whose keys are all 0 has no value to compare.
KEYS, SKETCH, ORDER = "keys", "sketch", "order"
_SIGNED_ROWS = 1 << 13


def sign_ranges(
    context: BuildContext, rules: Sequence[DedupRule], early: Rules, ranges: Sequence[FileRange], file_blocks: int
) -> list[tuple[FileKey, Piece]]:
    """Write the signatures of the rows in `ranges`, in files of at most `file_blocks` blocks.

    `early` are the spec's rules that need no join.
    """
    keys = list(dict.fromkeys((span.file.split, span.file.name) for span in ranges))
    numbers = {key: number for number, key in enumerate(keys)}
    numbered = [replace(span, number=numbers[span.file.split, span.file.name]) for span in ranges]
    blocks = _blocks(context, rules, (rows for unit in _units(numbered) for rows in _curated(context, early, unit)))
    # Each file takes its further blocks from the same iterator.
    files = (_store(context.pending, chain([first], islice(blocks, file_blocks - 1))) for first in blocks)
    return [(keys[number], piece) for pieces in files for number, piece in pieces]


def read_span(store: Store, span: Span, rule: int, horizon: float | None) -> Iterator[tuple[np.ndarray, Arrays]]:
    """Yield the places of the retained rows that have a value under this rule, in rising order, with their columns."""
    for group in _in_stored_order(span):
        numbers, starts, counts = np.array([(number, piece.start, piece.rows) for number, piece in group]).T
        reader, ends = BlockReader(store, group[0][1].signatures), starts + counts
        held = zip(reader.holding(starts), reader.holding(ends - 1), strict=True)
        for first, stored in reader.blocks(sorted({block for low, high in held for block in range(low, high + 1)})):
            lows, highs = (np.clip(edges - first, 0, len(stored[POSITION])) for edges in (starts, ends))
            rows, owners = np.concatenate(list(map(np.arange, lows, highs))), np.repeat(numbers, highs - lows)
            wanted = stored[f"{rule} {KEYS}"].max(axis=1) > 0
            if horizon is not None:
                wanted &= stored[TIME] >= horizon
            rows, owners = rows[wanted[rows]], owners[wanted[rows]]
            own = {n: stored[f"{rule} {n}"][rows] for n in (KEYS, SKETCH, ORDER) if f"{rule} {n}" in stored}
            report(0)
            yield owners.astype(np.uint64) << np.uint64(POSITION_BITS) | stored[POSITION][rows], own


def _in_stored_order(span: Span) -> list[list[tuple[int, Piece]]]:
    """The span's pieces, cut wherever one does not follow the last in a file of signatures."""
    groups: list[list[tuple[int, Piece]]] = []
    for number, piece in span.pieces:
        if not groups or (last := groups[-1][-1][1]).signatures != piece.signatures or last.start > piece.start:
            groups.append([])
        groups[-1].append((number, piece))
    return groups


def _units(ranges: Sequence[FileRange]) -> Iterator[Unit]:
    """Group the ranges into units that have one source, a bounded number of files, and one range of each file."""
    unit = Unit()
    for span in ranges:
        last = unit.ranges[-1] if unit.ranges else None
        if last and (
            last.number == span.number or last.file.source != span.file.source or unit.ranges[UNIT_FILES - 1 :]
        ):
            yield unit
            unit = Unit()
        unit.ranges.append(span)
    yield unit


def _blocks(
    context: BuildContext, rules: Sequence[DedupRule], chunks: Iterator[tuple[np.ndarray, Columns]]
) -> Iterator[Arrays]:
    """The signatures, `SPAN_BYTES` at a time. `POSITION` still holds origins."""
    held, size_bytes = list[Arrays](), 0
    for origins, columns in chunks:
        held.append({POSITION: origins, **_signed(context, rules, columns)})
        if (size_bytes := size_bytes + sum(array.nbytes for array in held[-1].values())) >= SPAN_BYTES:
            yield _joined(held)
            held, size_bytes = [], 0
    if held:
        yield _joined(held)


def _joined(parts: list[Arrays]) -> Arrays:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _curated(context: BuildContext, early: Rules, unit: Unit) -> Iterator[tuple[np.ndarray, Columns]]:
    """The rows that reach `dedup`, a few at a time."""
    inputs = pa.schema(field for field in context.rule_inputs if field.name in context.schema.names)
    transforms, needed = RowTransforms.for_inputs(early, inputs, context.function), context.curation.columns
    # A record that will be rejected for a bad cell must not be the copy that is kept, so plain columns are read too.
    plain = [field.name for field in context.schema if not (field.type.num_fields or field.type == pa.binary())]
    schema = pa.schema(field for field in context.schema if field.name in {*plain, *inputs.names, *needed})
    request = replace(request_of(context), schema=schema.with_metadata(context.schema.metadata or {}), is_partial=True)
    for chunk in read_unit(context.format, unit, request):
        ledger, rows = Ledger(len(chunk.origins)), chunk.rows
        columns = transforms.curated(columns_by_name(rows), ledger, context.curation)
        kept = np.flatnonzero(ledger.kept)
        report(0)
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


def _store(pending: Store, blocks: Iterator[Arrays]) -> list[tuple[int, Piece]]:
    """Write blocks as one file, until it has `SPAN_ROWS` rows. Returns a piece for each file of the source."""
    # By the number of each such file: its first row here, and that row's position.
    firsts: dict[int, tuple[int, int]] = {}
    rows = size_bytes = 0

    def keyed() -> Iterator[tuple[int, Arrays]]:
        nonlocal rows, size_bytes
        for arrays in blocks:
            numbers, arrays[POSITION] = split_origins(arrays[POSITION])
            for number, start in zip(*(part.tolist() for part in np.unique(numbers, return_index=True)), strict=True):
                firsts.setdefault(number, (rows + start, int(arrays[POSITION][start])))
            yield rows, arrays
            rows, size_bytes = rows + len(numbers), size_bytes + sum(array.nbytes for array in arrays.values())
            if rows >= SPAN_ROWS:
                return

    file = write_blocks(pending, "inputs/signatures", keyed())
    ends = [*(start for start, _ in firsts.values()), rows][1:]
    return [
        (number, Piece(file, start, end - start, position, (end - start) * (size_bytes // rows)))
        for (number, (start, position)), end in zip(firsts.items(), ends, strict=True)
    ]
