"""Stored samples as audio files."""

from collections.abc import Iterator

import pyarrow as pa

from etl.storage.arrays import to_numpy
from etl.storage.codecs import decode_flac, encode_audio
from etl.storage.columns import Column


def holds_samples(column: Column) -> bool:
    """Whether the column holds 16-bit samples. Normalized ones are floats beyond full scale, and have no `scale`."""
    return column.layout == "ragged" and column.rate is not None and column.scale is not None


def clip_files(clips: pa.Array, column: Column, audio_format: str) -> Iterator[bytes]:
    """Each row as a mono 16-bit file, which holds the stored samples exactly."""
    for clip in clips:
        if column.codec == audio_format:
            yield clip["encoded"].as_py()
        else:
            samples = decode_flac(clip) if column.codec else to_numpy(clip.values)
            yield encode_audio(samples, round(column.rate or 0), audio_format)
