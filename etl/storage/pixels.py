"""Columns of images: from the stored 8-bit pixels to a batch's values, and to image files."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_numpy
from etl.storage.codecs import encode_image
from etl.storage.columns import Column


def holds_pixels(column: Column) -> bool:
    return column.mean is not None


def scale_pixels(images: Sequence[np.ndarray], out: np.ndarray, column: Column) -> None:
    """Scale one channel of one image at a time, which stays in a processor's cache between the passes."""
    factors, shifts = _scaling(tuple(column.mean or ()), tuple(column.std or ()))
    for image, target in zip(images, out, strict=True):
        for channel, plane, factor, shift in zip(image, target, factors, shifts, strict=True):
            plane[...] = channel
            plane *= factor
            plane += shift


@cache
def _scaling(mean: tuple[float, ...], std: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    return (1 / (255 * np.array(std))).astype(np.float32), (-np.array(mean) / np.array(std)).astype(np.float32)


def image_files(images: pa.Array, column: Column) -> list[bytes]:
    """Each row as a file that holds the stored pixels exactly. `image_format` gives its format."""
    if column.codec:
        return images.field("encoded").to_pylist()
    return [encode_image(pixels, "png") for pixels in to_numpy(images)]


def image_format(column: Column) -> str:
    return column.codec or "png"
