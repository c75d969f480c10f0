"""Parquet files, as Hugging Face `datasets` and dataframe libraries read them."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.exports.clips import holds_samples
from etl.exports.formats.base import Format, Sink
from etl.exports.options import ExportOptions
from etl.exports.parts import Part
from etl.exports.rows import PlainRows
from etl.frames import position_names
from etl.storage.arrays import to_arrow
from etl.storage.pixels import holds_pixels

_ROW_GROUP_BYTES = 16 << 20
# `datasets` guesses splits from folders' names. It renames others, leaves them out, or merges them with one of these.
_GUESSED_SPLITS = {"train", "validation", "test"}


class Parquet(Format):
    def __init__(self, data: Dataset, options: ExportOptions) -> None:
        super().__init__(options.world_size)
        self._rows = PlainRows(data, options.audio_format)
        self._spread = _spread_names(data, self._rows) if options.spread else {}
        fields = []
        for field in self._rows.schema:
            _check_type(data, field)
            names = self._spread.get(field.name)
            fields += [pa.field(name, field.type.value_type) for name in names] if names else [field]
        # With this, `datasets` decodes the clips and the images.
        files = {
            column.name: {"_type": "Audio", "sampling_rate": round(column.rate or 0)}
            for column in self._rows.columns
            if holds_samples(column)
        } | {column.name: {"_type": "Image"} for column in self._rows.columns if holds_pixels(column)}
        self._schema = pa.schema(fields, {"huggingface": json.dumps({"info": {"features": files}})} if files else None)

    def files(self, part: Part) -> list[str]:
        return [f"{part.folder}/part-{part.number:05}.parquet"]

    def descriptions(self, parts: Sequence[Part]) -> dict[str, str]:
        splits = list(dict.fromkeys(part.split for part in parts))
        if _GUESSED_SPLITS.issuperset(splits):
            return {}
        entries: dict[str, dict[str, str]] = {}
        for split in splits:
            name = split.replace("-", "_")
            while name != split and (name in splits or name in entries):
                name += "_"
            entries[name] = {"split": name, "path": f"{split}/*.parquet"}
        configs = json.dumps([{"config_name": "default", "data_files": list(entries.values())}])
        return {"README.md": f"---\nconfigs: {configs}\n---\n"}

    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        rows = 0
        with pq.ParquetWriter(pa.PythonFile(_File(sinks[0]), "w"), self._schema, compression="zstd") as writer:
            for group in _row_groups(map(self._shaped, self._rows.convert(blocks))):
                writer.write_table(group, row_group_size=len(group))
                rows += len(group)
        return rows

    def _shaped(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        arrays = []
        for name, values in zip(rows.schema.names, rows.columns, strict=True):
            if width := len(self._spread.get(name, ())):
                arrays += _spread_columns(values, width)
            else:
                arrays.append(values)
        return pa.RecordBatch.from_arrays(arrays, schema=self._schema)


class _File:
    """Gives a `Sink` the file interface that pyarrow needs."""

    closed = False

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: Any) -> None:
        self._sink.write(data)


def _spread_columns(values: pa.Array, width: int) -> list[pa.Array]:
    if values.null_count:
        return [pc.list_element(values, position) for position in range(width)]
    items, starts = values.flatten(), np.arange(len(values)) * width
    return [items.take(to_arrow(starts + position)) for position in range(width)]


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size_bytes = [], 0
    for batch in batches:
        held.append(batch)
        if (size_bytes := size_bytes + batch.nbytes) >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held, size_bytes = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _check_type(data: Dataset, field: pa.Field) -> None:
    try:
        pq.ParquetWriter(pa.MockOutputStream(), pa.schema([field])).close()
    except pa.ArrowException as error:
        raise InputError(
            f"{data.store}: `{field.name}` holds {field.type}, which Parquet cannot ({error}). Use `--to webdataset`."
        ) from None


def _spread_names(data: Dataset, rows: PlainRows) -> dict[str, list[str]]:
    """For each feature with several values a row, the names of its spread columns, as in `Dataset.frames`."""
    features = data.features
    if data.manifest.packing:
        columns = {column.name: column for column in rows.columns}
        features = {
            name: replace(feature, layout=columns[name].layout, shape=columns[name].shape)
            for name, feature in features.items()
        }
    spread = position_names(features)
    if not spread:
        raise InputError(f"{data.store}: --spread has nothing to spread, as no feature has several values a row.")
    uses = Counter(column for name in rows.schema.names for column in spread.get(name, [name]))
    if twice := [name for name, count in uses.items() if count > 1]:
        raise InputError(f"{data.store}: --spread would give two columns the name {listed(twice)}. Rename a feature.")
    return spread
