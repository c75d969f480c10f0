"""Read a clip that a row holds as an array of samples, as Hugging Face's decoded audio struct does."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.audio.request import BadAudio, DecodeRequest
from etl.features.lists import is_list
from etl.storage.arrays import to_numpy

_MAX_CHANNELS = 1024


def frames_of(array: pa.Array, wanted: DecodeRequest) -> np.ndarray:
    """Return an `array` of samples as float32 `[frames, channels]`. Of two axes, the shorter is the channels."""
    shape = (len(array), 1)
    if is_list(array.type):
        lengths = pc.unique(pc.list_value_length(array)).to_pylist() or [1]
        if len(lengths) > 1 or None in lengths or min(len(array), lengths[0]) > _MAX_CHANNELS:
            raise BadAudio("undecodable audio", "its array is not a few channels of one length")
        shape, array = (len(array), lengths[0]), array.flatten()
    if not len(array):
        return np.zeros((0, 1), np.float32)
    if array.null_count:
        array = array.cast(pa.float64(), safe=False).fill_null(math.nan)
    frames = _full_scale(to_numpy(array), wanted).reshape(shape)
    return frames.T if shape[0] <= shape[1] else frames


def _full_scale(values: np.ndarray, wanted: DecodeRequest) -> np.ndarray:
    """Scale samples to float32 from -1 to 1. JSON and Python widen integers, so the type does not give the depth."""
    floats = values.astype(np.float32, copy=False)
    peak = max(floats.max(), -floats.min())
    if values.dtype.kind == "f" and (wanted.legacy or not 1 < peak < math.inf or (floats % 1).any()):
        return floats
    if values.dtype.itemsize == 1 or values.dtype == np.uint16:
        half = np.float32(1 << 8 * values.dtype.itemsize - 1)
        return floats / half - (values.dtype.kind == "u")
    if peak <= 1 << 15:
        return floats / np.float32(1 << 15)
    if 1 << 23 < peak <= 1 << 31:
        return floats / np.float32(1 << 31)
    raise BadAudio("undecodable audio", f"its integers reach {peak:,.0f}, which does not tell their depth. Give floats")
