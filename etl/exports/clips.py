"""Stored samples as audio files."""

import io
from collections.abc import Iterator

import pyarrow as pa

from etl.errors import require
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column


def holds_samples(column: Column) -> bool:
    """Whether the column holds 16-bit samples. Normalized ones are floats beyond full scale, and have no `scale`."""
    return column.layout == "ragged" and column.rate is not None and column.scale is not None


def clip_files(clips: pa.Array, column: Column, audio_format: str) -> Iterator[bytes]:
    """Each row as a mono 16-bit file, which holds the stored samples exactly."""
    soundfile = require("soundfile", "audio")
    for clip in clips:
        if column.codec == audio_format:
            yield clip["encoded"].as_py()
            continue
        if column.codec:
            samples, _ = soundfile.read(io.BytesIO(clip["encoded"].as_buffer()), dtype="int16")
        else:
            samples = to_numpy(clip.values)
        sink = io.BytesIO()
        soundfile.write(sink, samples, round(column.rate or 0), "PCM_16", format=audio_format.upper())
        yield sink.getvalue()
