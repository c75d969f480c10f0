"""Parse numbers with a decimal point or a decimal comma, and with grouped thousands."""

import re
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from etl.parsing.words import with_nulls

DecimalMark = Literal[".", ","]

_GROUPING = " '\u2019\u00a0\u202f"
_MINUS = "\u2212"

# Only what a number holds without loss: `007`, `+49` and twenty digits stay text.
PLAIN_INTEGER = r"^-?(?:0|[1-9]\d{0,17})$"
WHOLE_FLOAT = r"^(-?\d+)\.0$"


def pattern(mark: DecimalMark, *, lossless: bool) -> str:
    point, groups = re.escape(mark), f"[{_grouping(mark)}]"
    grouped = rf"[1-9]\d{{0,2}}(?:{groups}\d{{3}}){{1,4}}"
    if lossless:
        whole, fraction = rf"0|[1-9]\d{{0,14}}|{grouped}", rf"(?:0|[1-9]\d*|{grouped})?{point}\d+"
        # NumPy and Fortran print 5.0 as `5.`.
        whole += r"|(?:0|[1-9]\d{0,14})\." if mark == "." else ""
        body = rf"[-{_MINUS}]?(?:{whole})|[-+{_MINUS}]?(?:{fraction})"
    else:
        body = rf"[-+{_MINUS}]?(?:(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+)"
    return rf"^(?:(?:{body})(?:[eE][-+]?\d{{1,3}})?|[-+]?(?i:inf|infinity))$"


def read_floats(texts: pa.Array, mark: DecimalMark = ".", *, checked: bool = False) -> pa.Array:
    """Parse texts as float64, with null where a text is no number. `checked` skips the validation."""
    if not checked:
        texts = with_nulls(texts, pc.invert(pc.match_substring_regex(texts, pattern(mark, lossless=False))))
    if mark == ".":
        try:
            return texts.cast(pa.float64())
        except pa.ArrowInvalid:
            pass
    bare = pc.replace_substring(pc.replace_substring_regex(texts, f"[{_grouping(mark)}]", ""), _MINUS, "-")
    return pc.replace_substring(bare, ",", ".").cast(pa.float64())


def read_integers(texts: pa.Array, *, checked: bool = False) -> pa.Array:
    """Parse texts as int64, with null where a text is no integer of up to 18 digits."""
    if not checked:
        texts = with_nulls(texts, pc.invert(pc.match_substring_regex(texts, r"^[-+]?0*\d{1,18}$")))
        texts = pc.ascii_ltrim(texts, "+")
    return texts.cast(pa.int64())


def as_codes(texts: pa.Array) -> pa.Array:
    """The texts with `1` in place of `1.0`, which is how pandas writes whole numbers in a column with gaps."""
    return pc.replace_substring_regex(texts, WHOLE_FLOAT, r"\1")


def has_equal_codes(texts: pa.Array) -> bool:
    """Whether two different codes are the same number, as `250.1` and `250.10` are."""
    codes = pc.unique(as_codes(texts))
    values = read_floats(codes).drop_null()
    return len(pc.unique(values)) < len(values)


def _grouping(mark: DecimalMark) -> str:
    return _GROUPING + ("," if mark == "." else ".")
