"""Format numbers for people to read."""

import numpy as np

_SUFFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))


def figure(value: float, unit: str = "") -> str:
    """Format `value` to about four digits, or as a whole number. In the unit `time` it is seconds since 1970."""
    if unit == "time" and abs(value) < 1e14:
        return str(np.datetime64(int(value), "s")).replace("T", " ").removesuffix(" 00:00:00")
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value + 0.0:.4g}"


def brief(value: float, unit: str = "") -> str:
    """Format `value` briefly, for an axis label."""
    if unit == "time":
        return figure(value, unit).partition(" ")[0]
    for size, suffix in _SUFFIXES:
        if max(size, 1e4) <= abs(value) < 1e15 and float(short := f"{value / size:.4g}") * size == value:
            return short + suffix
    return f"{value + 0.0:,.0f}" if 1 <= abs(value) < 1e15 and value == int(value) else f"{value + 0.0:.6g}"


def percent(share: float) -> str:
    """Format `share` as a percentage, without rounding to 0 or to 100."""
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 - 1e-9 else f"{share:.1%}".replace(".0%", "%")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
