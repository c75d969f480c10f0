"""Compare float32 and float16 values with numbers that have more digits, from a spec or a float64 column."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

NARROW_FLOATS = (pa.float16(), pa.float32())
# float64 holds every integer up to this one.
EXACT_INTEGERS = 2**53


def nearest(number: float, kind: pa.DataType) -> float:
    """The number as a column of this type stores it. A number that would become zero or infinite is kept."""
    if kind not in NARROW_FLOATS:
        return number
    with np.errstate(over="ignore", under="ignore"):
        rounded = float(np.float64(number).astype(f"f{kind.byte_width}"))
    return rounded if rounded and np.isfinite(rounded) else number


def needs_widening(kind: pa.DataType) -> bool:
    """Whether a plain cast to float64 can miss the number that a value prints as. Arrow's does for decimals too."""
    return kind in NARROW_FLOATS or pa.types.is_decimal(kind)


def widen_floats(values: pa.Array) -> pa.Array:
    """Narrow floats or decimals as the float64 numbers that they print as: 0.7, not 0.699999988.

    Whole numbers stay exact.
    """
    if pa.types.is_decimal(values.type):
        return values.cast(pa.string()).cast(pa.float64())
    exact = values.cast(pa.float64())
    if values.type == pa.float16():
        # Arrow prints a float16 with the digits of a float32.
        printed = pa.array(values.to_numpy(zero_copy_only=False).astype(str).astype(np.float64))
    else:
        printed = values.cast(pa.string()).cast(pa.float64())
    whole = pc.and_(pc.equal(exact, pc.trunc(exact)), pc.less(pc.abs(exact), float(EXACT_INTEGERS)))
    return pc.if_else(whole, exact, printed)
