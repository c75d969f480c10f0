"""WebDataset: tars in which a row is a sequence of members that share a name."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

import numpy as np
import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import InputError
from etl.exports.clips import holds_samples
from etl.exports.formats.base import Format, Sink
from etl.exports.formats.tar import Tar
from etl.exports.options import ExportOptions
from etl.exports.parts import Part
from etl.exports.rows import PlainRows
from etl.exports.values import json_bytes, json_values
from etl.reader.collate import collate
from etl.storage.arrays import offsets_of, validity
from etl.storage.columns import Column, describe
from etl.storage.pixels import holds_pixels, image_format

# Python objects take many times the memory of the Arrow values that they come from.
_ROWS_AT_ONCE = 1024


class WebDataset(Format):
    def __init__(self, data: Dataset, options: ExportOptions) -> None:
        super().__init__(options.world_size)
        self._rows = PlainRows(data, options.audio_format)
        stored = {column.name: column for column in data.manifest.columns}
        # The extension of each column that is a member. The others share one of JSON.
        self._members: dict[str, str] = {}
        for field in self._rows.schema:
            column, plain = stored.get(field.name), describe(field.name, field.name, field.type)
            if column and holds_samples(column):
                self._members[field.name] = options.audio_format
            elif column and holds_pixels(column):
                self._members[field.name] = image_format(column)
            elif pa.types.is_binary(field.type) or pa.types.is_large_binary(field.type):
                self._members[field.name] = "bin"
            # Release 0.2.0 described integers with a null among them as objects.
            elif (plain.layout == "ragged" or plain.shape) and not (column and column.layout == "object"):
                self._members[field.name] = "npy"
        _check_names(data, list(self._members))

    def files(self, part: Part) -> list[str]:
        return [f"{part.folder}/part-{part.number:05}.tar"]

    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        tar, row = Tar(sinks[0]), 0
        for rows in self._rows.convert(blocks):
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                members = self._contents(rows.slice(start, _ROWS_AT_ONCE))
                for contents in zip(*members.values(), strict=True):
                    for ending, content in zip(members, contents, strict=True):
                        if content is not None:
                            tar.add(f"{part.key(row)}.{ending}", content)
                    row += 1
        tar.end()
        return row

    def _contents(self, rows: pa.RecordBatch) -> dict[str, Iterable[bytes | None]]:
        fields = {name: json_values(rows[name]) for name in rows.schema.names if name not in self._members}
        # The JSON member is written even if empty, so that a row whose bytes are all null is still a sample.
        members: dict[str, Iterable[bytes | None]] = {
            "json": (json_bytes({name: values[row] for name, values in fields.items()}) for row in range(len(rows)))
        }
        for name, extension in self._members.items():
            if extension == "npy":
                contents = map(_npy, _arrays(rows[name], name))
            else:
                contents = (rows[name] if extension == "bin" else rows[name].field("bytes")).to_pylist()
            members[f"{name}.{extension}"] = contents
        return members


def _arrays(values: pa.Array, name: str) -> Iterator[np.ndarray]:
    """Each row as a batch would have it, but with no padding."""
    column = describe(name, name, values.type)
    if column.layout == "fixed":
        return iter(_numbers(values, column))
    items = _numbers(values.flatten(), column.model_copy(update={"layout": "fixed"}))
    lengths = np.diff(offsets_of(values))
    return iter(np.split(items, np.cumsum(lengths * validity(values))[:-1]))


def _numbers(values: pa.Array, column: Column) -> np.ndarray:
    return collate(pa.record_batch({column.name: values}), [column])[column.name]


def _npy(array: np.ndarray) -> bytes:
    return _npy_header(array.dtype.str, array.shape) + array.tobytes()


@lru_cache(4096)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": dtype, "fortran_order": False, "shape": shape})
    return header.getvalue()


def _check_names(data: Dataset, names: Sequence[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if re.search(r"[/\\\x00-\x1f]|^_", name):
            raise InputError(
                f"{data.store}: `{name}` cannot be part of a member's name in WebDataset, which has no slash or "
                "control character and leaves those that start with `_` undecoded. Rename it, or use `--to parquet`."
            )
        if (other := seen.setdefault(name.lower(), name)) != name:
            raise InputError(
                f"{data.store}: WebDataset reads names in lower case, so `{other}` and `{name}` would be one. "
                "Rename one, or use `--to parquet`."
            )
