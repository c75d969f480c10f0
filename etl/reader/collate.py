"""From Arrow rows to the arrays of a batch, as the manifest's columns describe them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.reader.rows import Part
from etl.reader.rows import Rows as Rows
from etl.reader.tokens import derive, derived_keys, helper_columns, is_target, items_key
from etl.storage.arrays import pooled, to_arrow
from etl.storage.codecs import decode_into
from etl.storage.columns import UNTRAINED, Column
from etl.storage.pixels import holds_pixels, scale_pixels

# From this many values a row, copying row by row beats building an index for every item.
_LONG_ROW_VALUES = 96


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
    """Gather one batch. Its arrays are writable and contiguous, and overlap no others.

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
        if holds_pixels(column):
            batch[name] = _images(parts, column)
        elif column.codec is not None:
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


def gather_nulls(parts: Sequence[Part], batch: Mapping[str, Any], columns: Sequence[Column]) -> dict[str, np.ndarray]:
    """Where the integer and boolean entries of a gathered batch stand for nulls. Other entries are left out."""
    masks: dict[str, np.ndarray] = {}
    for column in columns:
        name, key, at = column.name, items_key(column), 0
        for rows, picks in parts:
            if name in rows.nulls and key in batch:
                here = masks.setdefault(key, np.zeros(batch[key].shape, np.bool_))[at : at + len(picks)]
                if column.layout == "fixed":
                    here[...] = rows.nulls[name][picks]
                else:
                    present, items = _items(rows.starts[name][picks], rows.lengths[name][picks], here.shape[1])
                    here[present] = rows.nulls[name][items]
            at += len(picks)
    return masks


def reordered(entries: Mapping[str, Any], order: np.ndarray, rows: int) -> dict[str, Any]:
    """The entries of a gathered batch of `rows`, with the first of those in another order."""
    order = np.concatenate([order, np.arange(len(order), rows)])
    stacked = np.concatenate([order, order + rows])
    return {
        key: [entry[row] for row in order.tolist()]
        if isinstance(entry, list)
        else entry.take(order if len(entry) == rows else stacked, axis=0)
        for key, entry in entries.items()
    }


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
    stored, picks = parts[0][0].values[column.name], parts[0][1]
    if len(parts) == 1 and isinstance(picks, range) and stored.dtype == column.dtype:
        out = stored[picks.start : picks.stop]
    else:
        out, at = pooled((sum(len(picks) for _, picks in parts), *stored.shape[1:]), column.dtype), 0
        for rows, picks in parts:
            _take(rows.values[column.name], picks, out[at : at + len(picks)])
            at += len(picks)
    _scale(out, column)
    return out


def _take(values: np.ndarray, picks: np.ndarray | range, out: np.ndarray) -> None:
    if isinstance(picks, range):
        out[...] = values[picks.start : picks.stop]
    elif values.dtype == out.dtype:
        # The default mode would gather into a buffer and copy that.
        values.take(picks, axis=0, out=out, mode="clip")
    else:
        out[...] = values.take(picks, axis=0)


def _ragged(parts: Sequence[Part], column: Column, lengths: np.ndarray, width: int) -> np.ndarray:
    name = column.name
    out = pooled((len(lengths), width, *column.shape), column.dtype)
    if out.size >= _LONG_ROW_VALUES * len(out) or any(name in rows.apart for rows, _ in parts):
        _copy_long_rows(out, [items for rows, picks in parts for items in rows.items(name, picks)], column)
        return out
    at = 0
    for rows, picks in parts:
        here = slice(at, at + len(picks))
        _copy_short_rows(out[here], rows.values[name], rows.starts[name][picks], lengths[here], column)
        at += len(picks)
    return out


def _decoded(parts: Sequence[Part], column: Column, lengths: np.ndarray | None, width: int) -> np.ndarray:
    """Decode the rows of a column with a codec. It has `lengths` if it is ragged."""
    encoded = [rows.values[column.name][pick] for rows, picks in parts for pick in picks.tolist()]
    if lengths is None:
        out = pooled((len(encoded), *column.shape), column.dtype)
        targets = list(out)
    else:
        out = pooled((len(encoded), width, *column.shape), column.dtype)
        out.fill(column.pad)
        targets = [row[:length] for row, length in zip(out, lengths.tolist(), strict=True)]
    decode_into(targets, encoded, column)
    for target in targets:
        _scale(target, column)
    return out


def _images(parts: Sequence[Part], column: Column) -> np.ndarray | list[np.ndarray]:
    """Asked for as uint8, they are not scaled or copied."""
    images = [rows.values[column.name][pick] for rows, picks in parts for pick in picks.tolist()]
    if column.codec is not None:
        encoded, images = images, list(pooled((len(images), *column.shape), np.uint8))
        decode_into(images, encoded, column)
    if column.dtype == "uint8":
        return images
    out = pooled((len(images), *column.shape), column.dtype)
    for image, target in zip(images, out, strict=True):
        scale_pixels(image, target, column)
    return out


def _objects(parts: Sequence[Part], name: str) -> list[Any]:
    try:
        return [item for rows, picks in parts for item in rows.values[name].take(to_arrow(picks)).to_pylist()]
    except OverflowError:
        raise InputError(f"`{name}` holds a time that Python has no value for. Check its unit in the source.") from None


def _copy_long_rows(out: np.ndarray, rows: Sequence[np.ndarray], column: Column) -> None:
    # Each call of NumPy may lose the GIL to another thread, so one call pads all rows.
    out[:, min(map(len, rows), default=0) :] = column.pad
    scale = None if column.scale is None else np.array(column.scale, out.dtype)
    for number, items in enumerate(rows):
        target = out[number, : len(items)]
        target[...] = items
        # Two passes over a row in the cache are quicker than NumPy's multiplication with a cast.
        if scale is not None:
            target *= scale


def _copy_short_rows(
    out: np.ndarray, items: np.ndarray, starts: np.ndarray, lengths: np.ndarray, column: Column
) -> None:
    present, picks = _items(starts, lengths, out.shape[1])
    values = items.take(picks, axis=0).astype(out.dtype, copy=False)
    _scale(values, column)
    out[...] = column.pad
    out[present] = values


def _items(starts: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Which places of padded rows hold an item, and the index of each such item."""
    positions = np.arange(width)
    present = positions < lengths[:, None]
    return present, (starts[:, None] + positions)[present]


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
