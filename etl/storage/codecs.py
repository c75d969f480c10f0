"""Codecs: columns whose rows are stored in fewer bytes than their items take. docs/format.md defines each."""

import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError, require
from etl.storage.arrays import offsets_of, to_numpy
from etl.storage.columns import Column

# A ragged column with a codec: each row's number of items, and their encoding.
ENCODED = pa.struct({"length": pa.int32(), "encoded": pa.binary()})
# Hugging Face's struct for a clip or an image.
FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_THREADS = 4
_IMAGE_OPTIONS = {"png": {"compress_level": 1}, "jpeg": {"quality": 90, "subsampling": 0}}


def is_ragged(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or kind == ENCODED


def lengths_of(array: pa.Array) -> np.ndarray:
    """The items in each row of a ragged column."""
    return to_numpy(array.field("length")) if array.type == ENCODED else np.diff(offsets_of(array))


def encode_audio(samples: np.ndarray, rate: int, audio_format: str) -> bytes:
    """int16 samples as a mono file, `flac` or `wav`."""
    sink = io.BytesIO()
    require("soundfile", "audio").write(sink, samples, rate, "PCM_16", format=audio_format.upper())
    return sink.getvalue()


def decode_flac(row: pa.Scalar) -> np.ndarray:
    """A row of an ENCODED column, as int16 samples."""
    return require("soundfile", "audio").read(io.BytesIO(row["encoded"].as_buffer()), dtype="int16")[0]


def encode_image(pixels: np.ndarray, codec: str) -> bytes:
    """uint8 `[3, H, W]` as a file."""
    sink, pillow = io.BytesIO(), require("PIL.Image", "image")
    pillow.merge("RGB", list(map(pillow.fromarray, pixels))).save(sink, codec, **_IMAGE_OPTIONS[codec])
    return sink.getvalue()


def decode_into(targets: Sequence[np.ndarray], rows: Sequence[pa.Scalar], column: Column) -> None:
    """Fill each target, which has the shape of one row in a batch, less any padding."""
    if column.codec not in _DECODERS:
        raise DatasetError(f"Column `{column.name}` has the codec `{column.codec}`. Upgrade shard-etl to read it.")
    decode = _DECODERS[column.codec]
    with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as pool:
        list(pool.map(decode, rows, targets))


def _flac(row: pa.Scalar, out: np.ndarray) -> None:
    out[:] = decode_flac(row)


def _hold_last(row: pa.Scalar, out: np.ndarray) -> None:
    frames = to_numpy(row.values)
    out[:, : len(frames)] = frames.T
    out[:, len(frames) :] = frames[-1][:, None]


def _image(row: pa.Scalar, out: np.ndarray) -> None:
    file = io.BytesIO(row["encoded"].as_buffer())
    out[...] = require("PIL.Image", "image").open(file, formats=("PNG", "JPEG")).split()


_DECODERS: dict[str, Callable[[pa.Scalar, np.ndarray], None]] = {
    "flac": _flac,
    "hold_last": _hold_last,
    "png": _image,
    "jpeg": _image,
}
