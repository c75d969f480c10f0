"""Columns of images: from the stored 8-bit pixels to a batch's values, and to image files."""

from functools import cache

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_numpy
from etl.storage.codecs import encode_image
from etl.storage.columns import Column


def holds_pixels(column: Column) -> bool:
    return column.mean is not None


def scale_pixels(image: np.ndarray, out: np.ndarray, column: Column, axis: int = 0) -> None:
    """Scale one image, which stays in a processor's cache between the passes. `axis` is that of its channels."""
    factors, shifts = _scaling(tuple(column.mean or ()), tuple(column.std or ()))
    if axis:
        # Repeated along the last axis, they give NumPy longer loops.
        factors, shifts = (own[:, 0].repeat(out.shape[2], 1) for own in (factors, shifts))
    out[...] = image
    out *= factors
    out += shifts


@cache
def _scaling(mean: tuple[float, ...], std: tuple[float, ...]) -> tuple[np.ndarray, np.ndarray]:
    means, deviations = np.reshape(mean, (-1, 1, 1)), np.reshape(std, (-1, 1, 1))
    return (1 / (255 * deviations)).astype(np.float32), (-means / deviations).astype(np.float32)


def image_files(images: pa.Array, column: Column) -> list[bytes]:
    """Each row as a file that holds the stored pixels exactly. `image_format` gives its format."""
    if column.codec:
        return images.field("encoded").to_pylist()
    return [encode_image(pixels, "png") for pixels in to_numpy(images)]


def image_format(column: Column) -> str:
    return column.codec or "png"
