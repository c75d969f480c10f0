"""Checks of the reader's numeric arguments."""

import math
from numbers import Integral, Real
from typing import Any

from etl.errors import InputError


def whole(name: str, value: Any, least: int | None = 1) -> int:
    """The argument as a plain int."""
    if isinstance(value, bool) or not isinstance(value, Integral) or (least is not None and int(value) < least):
        bound = "" if least is None else f", {least} or more"
        raise InputError(f"`{name}` must be a whole number{bound}, not {value!r}.")
    return int(value)


def seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise InputError(f"`{name}` must be a number of seconds above 0, not {value!r}.")
    return float(value)
