"""Convert stored rows so that they can be read without the manifest: unpacked, decoded, and with their labels."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import DatasetError
from etl.exports.clips import clip_files, holds_samples
from etl.reader.collate import collate
from etl.reader.tokens import UNTRAINED, derived_keys, helper_columns, items_key
from etl.storage.arrays import as_lists, columns_by_name, to_arrow, to_numpy
from etl.storage.codecs import FILE, lengths_of
from etl.storage.columns import Column
from etl.storage.pixels import holds_pixels, image_files

_SLICE_BYTES = 4 << 20


class PlainRows:
    """Converts blocks to rows whose columns have the names and values of a batch, without padding."""

    def __init__(self, data: Dataset, audio_format: str) -> None:
        manifest = data.manifest
        self._audio_format = audio_format
        self._stored = manifest.columns
        self._packed = next((column for column in self._stored if column.documents), None)
        described = manifest.packing.columns if manifest.packing else manifest.columns
        self.columns = [column for column in described if column.name not in helper_columns(described)]
        self._token_types = {
            name: _token_type(manifest.shard_schema.field(name).type, feature.cardinalities)
            for name, feature in data.features.items()
            if feature.kind in ("text", "chat")
        }
        for column in self.columns:
            if column.codec not in (None, "flac", "hold_last", "png", "jpeg"):
                raise DatasetError(f"Column `{column.name}` has the codec `{column.codec}`. Upgrade shard-etl.")
        self.schema = self._converted(pa.RecordBatch.from_pylist([], manifest.shard_schema)).schema

    def convert(self, blocks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        # One-hot vectors and Whisper's frames take thousands of times what is stored of them.
        expanded_bytes = sum(4 * math.prod(_expanded_shape(column)) for column in self.columns if _expands(column))
        for block in blocks:
            step = max(1, _SLICE_BYTES // (expanded_bytes + block.nbytes // len(block) + 1))
            for start in range(0, len(block), step):
                yield self._converted(block.slice(start, step))

    def _converted(self, block: pa.RecordBatch) -> pa.RecordBatch:
        stored = self._unpacked(block) if self._packed else columns_by_name(block)
        arrays = {}
        for column in self.columns:
            values = stored[column.name]
            if holds_samples(column):
                files = clip_files(values, column, self._audio_format)
                arrays[column.name] = pa.array([{"bytes": file, "path": None} for file in files], FILE)
            elif holds_pixels(column):
                arrays[column.name] = pa.array([{"bytes": file} for file in image_files(values, column)], FILE)
            elif _expands(column):
                arrays[column.name] = _expanded(values, column)
            elif column.below:
                arrays |= self._pair(stored, column)
            elif column.name in self._token_types:
                arrays |= _tokens(values, stored.get(column.mask or ""), column, self._token_types[column.name])
            else:
                arrays[column.name] = values
        return pa.record_batch(arrays)

    def _pair(self, stored: dict[str, pa.Array], column: Column) -> dict[str, pa.Array]:
        """A preference pair as TRL's trainers keep it: the prompt that its rows share, and the rest of each."""
        below = next(other for other in self._stored if other.name == column.below)
        arrays = {}
        for name, side, trained in (("prompt", column, False), ("chosen", column, True), ("rejected", below, True)):
            rows, wanted = stored[side.name], to_numpy(stored[str(side.mask)].flatten()) == trained
            ids = to_numpy(rows.flatten())[wanted].astype(self._token_types[column.name])
            counts = np.diff(np.append(0, np.cumsum(wanted))[np.append(0, np.cumsum(lengths_of(rows)))])
            arrays[f"{name}_ids"] = as_lists(to_arrow(ids), counts)
        return arrays

    def _unpacked(self, block: pa.RecordBatch) -> dict[str, pa.Array]:
        """Unpack a block into one row for each document."""
        packed = self._packed
        assert packed is not None
        lengths = to_numpy(block[packed.documents].flatten())
        arrays = {}
        for column in self._stored:
            items = block[column.name].flatten()
            joined = column.feature == packed.feature and column.name != packed.documents
            arrays[column.name] = as_lists(items, lengths) if joined else items
        return arrays


def _token_type(stored: pa.DataType, cardinalities: list[int]) -> str:
    """The dtype of exported tokens: signed, as labels and PyTorch need."""
    size = cardinalities[0] if cardinalities else 1 << stored.value_type.bit_width
    return "int32" if size <= 1 << 31 else "int64"


def _tokens(values: pa.Array, trained: pa.Array | None, column: Column, dtype: str) -> dict[str, pa.Array]:
    ids, lengths, keys = to_numpy(values.flatten()).astype(dtype), lengths_of(values), derived_keys(column)
    found = {items_key(column): ids}
    if "attention_mask" in keys:
        found[keys["attention_mask"]] = np.ones(len(ids), np.int8)
    if "completion_mask" in keys and trained is not None:
        found[keys["completion_mask"]] = to_numpy(trained.flatten()).astype(np.int8)
    if "labels" in keys:
        untrained = ids.dtype.type(UNTRAINED)
        found[keys["labels"]] = ids if trained is None else np.where(to_numpy(trained.flatten()), ids, untrained)
    return {name: as_lists(to_arrow(items), lengths) for name, items in found.items()}


def _expands(column: Column) -> bool:
    return bool(column.one_hot) or column.codec == "hold_last"


def _expanded_shape(column: Column) -> tuple[int, ...]:
    return (sum(column.one_hot) - len(column.one_hot),) if column.one_hot else column.shape


def _expanded(values: pa.Array, column: Column) -> pa.Array:
    if not len(values):
        return to_arrow(np.empty((0, *_expanded_shape(column)), np.float32))
    return to_arrow(collate(pa.record_batch({column.name: values}), [column])[column.name])
