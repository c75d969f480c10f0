"""Pillow's bilinear resize, to within one level, arranged so that a processor takes many pixels at once."""

import numpy as np

from etl.compiled import kernel

# Weights are fixed-point numbers with so many bits after the point.
_BITS = 22
# So many rows are transposed at a time, which stay in the processor's nearest cache.
_BAND_ROWS = 32


def resize(pixels: np.ndarray, box: tuple[float, ...], height: int, width: int) -> np.ndarray:
    """From uint32 `[h, w]` that hold RGBX, to uint8 `[3, height, width]`. `box` is Pillow's."""
    left, top, right, bottom = map(np.float32, box)
    columns, column_weights = _weights(pixels.shape[1], left, right, width)
    rows, row_weights = _weights(pixels.shape[0], top, bottom, height)
    lines = _transposed(pixels, columns[0], min(pixels.shape[1], columns[-1] + column_weights.shape[1]))
    narrow, out = np.empty((width, len(pixels)), np.uint32), np.empty((3, height, width), np.uint8)
    _mix(lines.view(np.uint8), columns - columns[0], column_weights, narrow.view(np.uint8))
    for plane, target in zip(_planes(narrow), out, strict=True):
        _mix(plane, rows, row_weights, target)
    return out


@kernel
def channel_sums(planes: np.ndarray) -> np.ndarray:
    """For uint8 `[3, n]`: the sum of each channel's values, and then that of their squares."""
    sums = np.zeros(6, np.int64)
    for channel in range(3):
        total = squares = np.int64(0)
        plane = planes[channel]
        for i in range(len(plane)):
            total += np.int64(plane[i])
            squares += np.int64(np.uint16(np.uint16(plane[i]) * np.uint16(plane[i])))
        sums[channel], sums[3 + channel] = total, squares
    return sums


@kernel
def _weights(side: int, start: np.float32, stop: np.float32, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For each of `count` new pixels along an axis: the first old one that it draws on, and the weights from there."""
    step = np.float64(stop - start) / count
    reach = max(step, 1.0)
    firsts, weights = np.empty(count, np.int64), np.zeros((count, 4 * (int(2 * reach) // 4 + 1)), np.int32)
    shares = np.empty(weights.shape[1])
    for i in range(count):
        centre, total = start + (i + 0.5) * step, 0.0
        first = max(0, int(centre - reach + 0.5))
        firsts[i] = first
        taps = min(side, int(centre + reach + 0.5)) - first
        for tap in range(taps):
            shares[tap] = max(0.0, 1 - abs((first + tap - centre + 0.5) * (1 / reach)))
            total += shares[tap]
        for tap in range(taps):
            weights[i, tap] = int(0.5 + shares[tap] / total * (1 << _BITS))
    return firsts, weights


@kernel
def _mix(lines: np.ndarray, firsts: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    """Make each line of `out` a weighted mean of neighbouring `lines`, of which each pass adds four."""
    totals, last = np.empty(lines.shape[1], np.int32), len(lines) - 1
    for i in range(len(out)):
        target = out[i]
        totals.fill(1 << _BITS - 1)
        for tap in range(0, weights.shape[1], 4):
            # A line beyond the last has no weight.
            at, a, b, c, d = (
                firsts[i] + tap,
                weights[i, tap],
                weights[i, tap + 1],
                weights[i, tap + 2],
                weights[i, tap + 3],
            )
            if tap and not a:
                break
            first, second = lines[min(at, last)], lines[min(at + 1, last)]
            third, fourth = lines[min(at + 2, last)], lines[min(at + 3, last)]
            for x in range(len(totals)):
                totals[x] += np.int32(a * first[x] + b * second[x] + c * third[x] + d * fourth[x])
        for x in range(len(totals)):
            target[x] = totals[x] >> _BITS


@kernel
def _transposed(pixels: np.ndarray, start: int, stop: int) -> np.ndarray:
    """The columns from `start` to `stop`, as lines."""
    lines = np.empty((stop - start, len(pixels)), np.uint32)
    for top in range(0, len(pixels), _BAND_ROWS):
        band = pixels[top : top + _BAND_ROWS]
        for x in range(len(lines)):
            line = lines[x, top:]
            for y in range(len(band)):
                line[y] = band[y, start + x]
    return lines


@kernel
def _planes(columns: np.ndarray) -> np.ndarray:
    """From RGBX as `[w, h]` to `[3, h, w]`."""
    width, height = columns.shape
    planes, row = np.empty((3, height, width), np.uint8), np.empty(width, np.uint32)
    for y in range(height):
        for x in range(width):
            row[x] = columns[x, y]
        red, green, blue = planes[0, y], planes[1, y], planes[2, y]
        for x in range(width):
            red[x], green[x], blue[x] = row[x] & 255, row[x] >> 8 & 255, row[x] >> 16 & 255
    return planes
