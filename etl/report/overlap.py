"""Find held-out rows that equal a training row, which make a model look better than it is."""

from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from etl.features.registry import traits_of
from etl.report.columns.readings import DecodedSample
from etl.report.version import Version
from etl.shuffle.keys import derived_keys
from etl.storage.arrays import offsets_of, to_numpy
from etl.storage.codecs import ENCODED
from etl.storage.columns import Column
from etl.storage.records import Record
from etl.vocabulary.table import hashes_between
from etl.vocabulary.values import as_bytes, canonical_type

# Rows with few and small values are often equal by chance. Equal rows must be so many times as common as that.
_ABOVE_CHANCE = 10
# Values of this mean size, such as texts, are taken never to be equal by chance.
_LONG_BYTES = 32
_MAX_POSITIONS = 64


class Overlap(Record):
    equal: int
    """The split's rows, or documents if they are packed, that equal one of the training rows that were read."""
    read: int
    columns: tuple[str, ...]
    """The source columns of the compared features. Empty with joins, whose columns `dedup` does not see."""


def overlaps(version: Version, groups: Mapping[str, DecodedSample]) -> dict[str, Overlap]:
    """Count each held-out split's rows that equal a training row.

    `copy` features are mostly keys, so they are compared only where the other columns tell too little.
    """
    traits = {name: traits_of(feature.type) for name, feature in version.data.features.items()}
    blocks = {split: group.sample.blocks for split, group in groups.items() if group.sample.blocks}
    columns = [
        column
        for column in version.manifest.columns
        if column.feature in traits and not traits[column.feature].identity and not column.only_in
    ]
    if "train" not in blocks or len(blocks) < 2:
        return {}
    packed = [column for column in columns if column.documents][:1]
    encoded = [column for column in columns if traits[column.feature].kind != "copy"]
    for chosen in [packed] if packed else [encoded, columns]:
        if chosen and (found := _overlaps(blocks, chosen, _source_columns(version, chosen))):
            return found
    return {}


def _source_columns(version: Version, columns: Sequence[Column]) -> tuple[str, ...]:
    names = dict.fromkeys(name for column in columns for name in version.data.features[column.feature].columns)
    return () if version.manifest.joins else tuple(names)


def _overlaps(
    blocks: Mapping[str, list[pa.RecordBatch]], columns: Sequence[Column], names: tuple[str, ...]
) -> dict[str, Overlap]:
    def hashes(split: str) -> np.ndarray:
        return np.concatenate([_row_hashes(block, columns) for block in blocks[split]])

    train = hashes("train")
    by_chance = len(train) * np.prod([_chance(blocks["train"], column) for column in columns])
    counts = {split: np.isin(hashes(split), train) for split in blocks if split != "train"}
    return {
        split: Overlap(equal=int(equal.sum()), read=len(equal), columns=names)
        for split, equal in counts.items()
        if equal.sum() > _ABOVE_CHANCE * by_chance * len(equal)
    }


def _row_hashes(block: pa.RecordBatch, columns: Sequence[Column]) -> np.ndarray:
    total = np.zeros(1, np.uint64)
    for column in columns:
        data, offsets = _row_bytes(block, column)
        total = derived_keys(total, hashes_between(data, offsets))
    # Packing cuts documents, and their short ends are equal by chance.
    return total[np.diff(offsets) >= _LONG_BYTES] if column.documents else total


def _row_bytes(block: pa.RecordBatch, column: Column) -> tuple[np.ndarray, np.ndarray]:
    """The stored bytes, and the offsets between those of the rows. A column of structs has none."""
    values, ends = block.column(column.name), np.arange(len(block) + 1)
    if values.type == ENCODED:
        values = values.field("encoded")
    if column.documents:
        values, ends = values.flatten(), np.append(0, np.cumsum(to_numpy(block.column(column.documents).flatten())))
    while hasattr(values, "values") and values.type.num_fields == 1:
        size = getattr(values.type, "list_size", None)
        values, ends = values.values, offsets_of(values)[ends] if size is None else (ends + values.offset) * size
    if pa.types.is_large_string(values.type) or pa.types.is_large_binary(values.type):
        values = values.cast(pa.binary())
    if canonical_type(values.type) is None or values.type == pa.null():
        values, ends = pa.nulls(1, pa.binary()), np.zeros_like(ends)
    data, offsets = as_bytes(values)
    offsets = offsets[ends]
    offsets.setflags(write=False)
    return data, offsets


def _chance(blocks: list[pa.RecordBatch], column: Column) -> float:
    """The chance that two rows are equal in this column, if its positions were independent."""
    parts = [_row_bytes(block, column) for block in blocks]
    sizes = np.concatenate([np.diff(offsets) for _, offsets in parts])
    if column.layout == "fixed" and not column.codec:
        table = np.concatenate([to_numpy(block.column(column.name)).reshape(len(block), -1) for block in blocks])
        positions = list(table.T[:: -(-table.shape[1] // _MAX_POSITIONS) or 1])
    elif column.documents or sizes.mean() >= _LONG_BYTES:
        return 0.0
    else:
        positions = [np.concatenate([hashes_between(*part) for part in parts])]
    shares = (np.unique(values, return_counts=True)[1] for values in positions)
    return float(np.prod([counts @ (counts - 1) / max(1, len(sizes) * (len(sizes) - 1)) for counts in shares]))
