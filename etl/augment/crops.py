"""Cutting and enlarging one `[3, H, W]` image. Given the `stored` column, they take its pixels and scale them."""

from typing import NamedTuple

import numpy as np

from etl.storage.arrays import pooled
from etl.storage.columns import Column
from etl.storage.pixels import scale_pixels


def cut(image: np.ndarray, out: np.ndarray, top: int, left: int, flips: bool, stored: Column | None) -> None:
    """Fill `out` with the part whose corner is at `top` and `left`, and with zeros where that is off the image."""
    (height, width), up, before = out.shape[1:], max(-top, 0), max(-left, 0)
    part = image[:, max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
    bottom, right = up + part.shape[1], before + part.shape[2]
    if flips or part.shape != out.shape:
        # Reversing all values at once is far quicker than row by row. It turns the channels and the rows back too.
        framed = np.zeros(out.shape, image.dtype)
        (framed[::-1, ::-1] if flips else framed)[:, up:bottom, before:right] = part
        part = _reversed(framed) if flips else framed
    if stored:
        scale_pixels(part, out, stored)
    else:
        out[...] = part
    if (up, bottom, before, right) != (0, height, 0, width):
        seen = out[..., ::-1] if flips else out
        seen[:, :up] = seen[:, bottom:] = seen[:, :, :before] = seen[:, :, right:] = 0


def _reversed(values: np.ndarray) -> np.ndarray:
    flat = values.reshape(-1)
    if flat.itemsize == 1 and not flat.size % 8:
        # NumPy swaps the bytes of a word sooner than it moves them one by one.
        return flat.view(">u8")[::-1].astype("<u8").view(flat.dtype).reshape(values.shape)
    return flat[::-1].reshape(values.shape)


class Samples(NamedTuple):
    """Where an enlargement's pixels lie along one axis: between two of `span`, with the weight of the second."""

    span: slice
    first: np.ndarray
    second: np.ndarray
    weights: np.ndarray


def samples(side: int, shares: np.ndarray, draws: np.ndarray, flips: np.ndarray) -> list[Samples]:
    """For each image, the samples of a share of the side, at the place that its draw picks."""
    places = (draws * side * (1 - shares))[:, None] + (np.arange(side) + 0.5) * shares[:, None] - 0.5
    places = np.where(flips[:, None], places[:, ::-1], places).clip(0, side - 1)
    first = places.astype(np.intp)
    second, weights = np.minimum(first + 1, side - 1), (places - first).astype(np.float32)
    starts = first.min(axis=1, keepdims=True)
    spans = map(slice, starts[:, 0].tolist(), (second.max(axis=1) + 1).tolist())
    return list(map(Samples, spans, first - starts, second - starts, weights[:, :, None, None]))


def enlarge(image: np.ndarray, out: np.ndarray, rows: Samples, columns: Samples, stored: Column | None) -> None:
    """Interpolate bilinearly. NumPy is quick only at taking whole rows, so each axis is made the first in turn."""
    part = image[:, rows.span, columns.span]
    channels, height, width = part.shape
    # Arrays of this size from NumPy's own allocator cost a page fault for every page.
    source, first, rise = pooled((3, out.size), np.float32)
    turned = source[: part.size].reshape(width, channels, height)
    if stored:
        scale_pixels(part.transpose(2, 0, 1), turned, stored, axis=1)
    else:
        turned[...] = part.transpose(2, 0, 1)
    wide, step = _between(turned, columns, first, rise)
    wide += step
    upright = source[: wide.size].reshape(wide.T.shape)
    upright[...] = wide.T
    np.add(*_between(upright, rows, first, rise), out=out.swapaxes(0, 1))


def _between(values: np.ndarray, at: Samples, *buffers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two terms whose sum is the interpolation along the first axis, in two flat buffers."""
    first, rise = (own[: len(at.first) * values[0].size].reshape(-1, *values.shape[1:]) for own in buffers)
    # The default mode would gather into a buffer and copy that.
    values.take(at.first, 0, first, "clip")
    values.take(at.second, 0, rise, "clip")
    rise -= first
    rise *= at.weights
    return first, rise
