"""The compiled loop that turns Arrow's string views into plain strings, in a fifth of the time of a cast."""

import numpy as np

from etl.compiled import compile_borrowing
from etl.intrinsics import copy_from

# A view is four int32: a length, then a value of up to 12 bytes, or else a prefix, a buffer and an offset.
VIEW_BYTES, INLINE_BYTES = 16, 12


@compile_borrowing
def copy_views(
    views: np.ndarray, present: np.ndarray, buffers: np.ndarray, offsets: np.ndarray, data: np.ndarray
) -> None:
    """`buffers` holds addresses. Fixed-size copies are quickest, and each overwrites the excess of the last."""
    first, end = np.int64(views.ctypes.data), np.int64(0)
    for i in range(len(views)):
        length = np.int64(views[i, 0] * present[i])
        if length <= INLINE_BYTES:
            copy_from(data, end, first + i * VIEW_BYTES + 4, INLINE_BYTES)
        else:
            copy_from(data, end, buffers[views[i, 2]] + views[i, 3], length)
        end += length
        offsets[i + 1] = end
