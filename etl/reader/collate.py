"""From Arrow rows to the arrays of a batch, as the manifest's columns describe them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.reader.older import OlderColumn
from etl.reader.tokens import derive, derived_keys, helper_columns, is_target, items_key
from etl.storage.arrays import offsets_of, pooled, to_arrow, to_numpy, validity
from etl.storage.codecs import decode_into, lengths_of
from etl.storage.columns import UNTRAINED, Column

# From this many values a row, copying row by row beats building an index for every item.
_LONG_ROW_VALUES = 96
# Gathering rows below this size waits mostly for memory, and a window below this size fits in a processor's cache.
_NARROW_ROW_BYTES, _CACHED_BYTES = 512, 16 << 20
_CACHE_LINE_BYTES = 64


class Rows:
    """Arrow rows, converted once so that many batches can be gathered from them."""

    def __init__(self, blocks: Sequence[pa.RecordBatch], columns: Sequence[Column]) -> None:
        self.values: dict[str, Any] = {}
        self.starts: dict[str, np.ndarray] = {}
        self.lengths: dict[str, np.ndarray] = {}
        for column in columns:
            name = column.name
            array = pa.concat_arrays([block[name] for block in blocks]) if len(blocks) > 1 else blocks[0][name]
            if column.codec is not None:
                # Rows are decoded as batches take them, so that an open window stays small.
                self.values[name], self.lengths[name] = array, lengths_of(array).astype(np.int64)
                continue
            if column.layout == "ragged":
                offsets = offsets_of(array).astype(np.int64)
                # A null list may still span items, which `flatten` leaves out.
                lengths = np.diff(offsets) * validity(array)
                self.starts[name], self.lengths[name] = np.cumsum(lengths) - lengths, lengths
                array = array.flatten()
            self.values[name] = array if column.layout == "object" else _numbers(array, column)
            if isinstance(column, OlderColumn):
                self.values[name] = column.known_ids(self.values[name])

    def prefetch(self) -> None:
        """Read narrow rows once in order, which brings them into the cache far sooner than gathering them does."""
        for name, values in self.values.items():
            narrow = isinstance(values, np.ndarray) and name not in self.lengths
            if narrow and 0 < values.nbytes <= min(_NARROW_ROW_BYTES * len(values), _CACHED_BYTES):
                values.reshape(-1).view(np.uint8)[::_CACHE_LINE_BYTES].max()


# Rows, and the indices of those that a batch takes.
Part = tuple[Rows, np.ndarray]


def collate(rows: pa.RecordBatch, columns: Sequence[Column]) -> dict[str, Any]:
    """Turn the rows into one batch, bit for bit as the reader would deliver them."""
    return gather([(Rows([rows], columns), np.arange(rows.num_rows))], columns)


def gather(
    parts: Sequence[Part],
    columns: Sequence[Column],
    multiple: int = 1,
    *,
    real: np.ndarray | None = None,
    widths: Mapping[str, int] | None = None,
) -> dict[str, Any]:
    """Gather one batch. Its arrays are writable and contiguous, and share memory with nothing.

    Where `real` is given, only the rows that it marks have targets. `widths` fixes each ragged column's width.
    """
    batch: dict[str, Any] = {}
    lengths = {
        column.name: np.concatenate([rows.lengths[column.name][picks] for rows, picks in parts])
        for column in columns
        if column.layout == "ragged"
    }
    widths = dict(widths or {name: padded(int(found.max(initial=0)), multiple) for name, found in lengths.items()})
    stacked = stacked_columns(columns) if lengths else {}
    for upper, lower in stacked.items():
        widths[upper] = widths[lower] = max(widths[upper], widths[lower])
    for column in columns:
        name = column.name
        if column.codec is not None:
            batch[name] = _decoded(parts, column, lengths.get(name), widths.get(name, 0))
        elif column.layout == "fixed":
            batch[name] = _fixed(parts, column)
        elif column.layout == "ragged":
            batch[name] = _ragged(parts, column, lengths[name], widths[name])
        else:
            batch[name] = _objects(parts, name)
        if column.one_hot:
            batch[name] = _one_hot(batch[name], column.one_hot)
        if real is not None and is_target(column):
            batch[name][~real] = UNTRAINED
    for upper, lower in stacked.items():
        batch[upper] = np.concatenate([batch[upper], batch[lower]])
        lengths[upper] = np.concatenate([lengths[upper], lengths[lower]])
    helpers, entries = helper_columns(columns) if lengths else (), {}
    for column in columns:
        if (name := column.name) in helpers:
            continue
        entries[items_key(column)] = batch[name]
        if name in lengths:
            counted = np.tile(real, 2) if real is not None and name in stacked else real
            entries |= derive(column, batch, lengths[name], counted)
    return entries


def stacked_columns(columns: Sequence[Column]) -> Mapping[str, str]:
    """For each column, or mask, whose rows have another's below them: the name of that other."""
    stacked = {}
    for upper in columns:
        for lower in columns if upper.below else ():
            if lower.name == upper.below:
                stacked[upper.name] = lower.name
                if upper.mask and lower.mask:
                    stacked[upper.mask] = lower.mask
    return stacked


def batch_keys(columns: Sequence[Column]) -> list[str]:
    return [key for column in columns for key in (items_key(column), *derived_keys(column).values())]


def padded(length: int, multiple: int) -> int:
    return -(-length // multiple) * multiple


def _fixed(parts: Sequence[Part], column: Column) -> np.ndarray:
    stored = parts[0][0].values[column.name]
    out = pooled((sum(len(picks) for _, picks in parts), *stored.shape[1:]), column.dtype)
    at = 0
    for rows, picks in parts:
        values, target = rows.values[column.name], out[at : at + len(picks)]
        if values.dtype == out.dtype:
            # The default mode would gather into a buffer and copy that.
            values.take(picks, axis=0, out=target, mode="clip")
        else:
            target[...] = values.take(picks, axis=0)
        at += len(picks)
    _scale(out, column)
    return out


def _ragged(parts: Sequence[Part], column: Column, lengths: np.ndarray, width: int) -> np.ndarray:
    name = column.name
    out = np.empty((len(lengths), width, *parts[0][0].values[name].shape[1:]), column.dtype)
    at = 0
    for rows, picks in parts:
        here = slice(at, at + len(picks))
        copy = _copy_long_rows if out.size >= _LONG_ROW_VALUES * len(out) else _copy_short_rows
        copy(out[here], rows.values[name], rows.starts[name][picks], lengths[here], column)
        at += len(picks)
    return out


def _decoded(parts: Sequence[Part], column: Column, lengths: np.ndarray | None, width: int) -> np.ndarray:
    """Decode the rows of a column with a codec. It has `lengths` if it is ragged."""
    encoded = [rows.values[column.name][pick] for rows, picks in parts for pick in picks.tolist()]
    if lengths is None:
        out = np.empty((len(encoded), *column.shape), column.dtype)
        targets = list(out)
    else:
        out = np.full((len(encoded), width, *column.shape), column.pad, column.dtype)
        targets = [row[:length] for row, length in zip(out, lengths.tolist(), strict=True)]
    decode_into(targets, encoded, column)
    for target in targets:
        _scale(target, column)
    return out


def _objects(parts: Sequence[Part], name: str) -> list[Any]:
    try:
        return [item for rows, picks in parts for item in rows.values[name].take(to_arrow(picks)).to_pylist()]
    except OverflowError:
        raise InputError(f"`{name}` holds a time that Python has no value for. Check its unit in the source.") from None


def _copy_long_rows(
    out: np.ndarray, items: np.ndarray, starts: np.ndarray, lengths: np.ndarray, column: Column
) -> None:
    for row, start, length in zip(out, starts.tolist(), lengths.tolist(), strict=True):
        if column.scale is None:
            row[:length] = items[start : start + length]
        else:
            np.multiply(items[start : start + length], out.dtype.type(column.scale), row[:length], dtype=out.dtype)
        row[length:] = column.pad


def _copy_short_rows(
    out: np.ndarray, items: np.ndarray, starts: np.ndarray, lengths: np.ndarray, column: Column
) -> None:
    positions = np.arange(out.shape[1])
    present = positions < lengths[:, None]
    values = items.take((starts[:, None] + positions)[present], axis=0).astype(out.dtype, copy=False)
    _scale(values, column)
    out[...] = column.pad
    out[present] = values


def _one_hot(ids: np.ndarray, cardinalities: tuple[int, ...]) -> np.ndarray:
    """One-hot vectors of several columns side by side, or a list's multi-hot vector. The padding id has no entry."""
    widths = np.array(cardinalities) - 1
    hot, table = np.zeros((len(ids), widths.sum()), np.float32), ids if ids.ndim == 2 else ids[:, None]
    rows, positions = np.nonzero(table)
    hot[rows, (table + (np.cumsum(widths) - widths - 1))[rows, positions]] = 1
    return hot


def _scale(values: np.ndarray, column: Column) -> None:
    if column.scale is not None:
        values *= values.dtype.type(column.scale)


def _numbers(array: pa.Array, column: Column) -> np.ndarray:
    """The values in their stored type, or in the batch's type where that is needed to mark a null."""
    dtype = np.dtype(column.dtype)
    values = to_numpy(array)
    if dtype.kind in "mM":
        values = values.astype(np.int64, copy=False).view(dtype)
    nulls = _nulls(array)
    if not nulls:
        return values
    if dtype.kind not in "fmM":
        raise InputError(f"`{column.name}` holds a null, and its batch type, {dtype}, has no value for one.")
    values = values.astype(dtype)
    for depth, absent in nulls:
        values[absent.reshape(values.shape[:depth])] = np.nan if dtype.kind == "f" else dtype.type("NaT")
    return values


def _nulls(array: pa.Array) -> list[tuple[int, np.ndarray]]:
    """Where nested fixed-size lists have nulls, with the number of axes that each mask covers."""
    found, depth = [], 1
    while True:
        if array.null_count:
            found.append((depth, ~validity(array)))
        if not pa.types.is_fixed_size_list(array.type):
            return found
        size = array.type.list_size
        array, depth = array.values.slice(array.offset * size, len(array) * size), depth + 1
