"""Infer the number format of a text column from its values, or say why it has none."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from etl.parsing.amounts import PERCENT, NumberFormat, read_amounts
from etl.parsing.numbers import DecimalMark

# The first value of each kind that a column holds, with its place, as a message quotes it. Examples merge with `|`.
Examples = dict[str, str]

INVALID, INEXACT, PARENTHESES = "invalid", "inexact", "parentheses"
_AMBIGUOUS, _BARE, _USUAL_POINT, _USUAL_GROUP, _UNIT = "ambiguous", "bare", "usual point", "usual group", "unit "


class NoNumberFormat(ValueError):
    """The message continues a sentence that begins with the column."""


def examples_of(texts: pa.Array, place: str = "") -> Examples:
    amounts = read_amounts(texts)
    point, comma, ambiguous = ~np.isnan(amounts.with_point), ~np.isnan(amounts.with_comma), amounts.ambiguous
    usual, grouped = ambiguous & amounts.usually_point, np.abs(amounts.with_point) > np.abs(amounts.with_comma)
    kinds = {
        INVALID: amounts.invalid,
        INEXACT: np.isfinite(amounts.with_point) & (np.abs(amounts.with_point) > 2**53),
        PARENTHESES: (point | comma) & amounts.in_parentheses,
        ".": point & ~comma,
        ",": comma & ~point,
        _AMBIGUOUS: ambiguous & ~usual,
        _USUAL_POINT: usual & ~grouped,
        _USUAL_GROUP: usual & grouped,
        _BARE: (point | comma) & (amounts.units == "") & (amounts.with_point != 0),
    }
    for unit in np.unique(amounts.units[(point | comma) & (amounts.units != "")]):
        kinds[_UNIT + unit] = (point | comma) & (amounts.units == unit)
    return {kind: f"`{texts[rows.argmax()].as_py()[:80]}`{place}" for kind, rows in kinds.items() if rows.any()}


def examples_for(earlier: NumberFormat) -> Examples:
    """Examples that represent the values that an earlier build has read."""
    kinds = [_UNIT + earlier.unit if earlier.unit else _BARE, *([earlier.decimal] if earlier.decimal else [])]
    return dict.fromkeys(kinds, f"{earlier} in the last version (`update: refit` forgets those)")


def has_unit(examples: Examples) -> bool:
    return any(kind.startswith(_UNIT) for kind in examples)


def number_format(examples: Mapping[str, str], decimal: DecimalMark | None, mark_remedy: str) -> NumberFormat:
    """Raises NoNumberFormat. `decimal` is the mark if an option gives it, and `mark_remedy` says how to give it."""
    if INVALID in examples:
        raise NoNumberFormat(
            f"holds text such as {examples[INVALID]}, not numbers. Use `type: category` or `type: copy`, or remove "
            "such values with `map` or `filter`."
        )
    units = sorted(kind for kind in examples if kind.startswith(_UNIT))
    if len(mixed := [*units, _BARE] if _BARE in examples and _UNIT + PERCENT in units else units) > 1:
        raise NoNumberFormat(
            f"mixes units: it holds {examples[mixed[0]]} and {examples[mixed[1]]}. Convert them to one with `derive`, "
            "or keep one with `filter`."
        )
    shown: list[DecimalMark] = [mark for mark in (".", ",") if mark in examples]
    if len(shown) > 1 or (decimal and shown and shown != [decimal]):
        found = " and ".join(examples[mark] for mark in shown)
        finding = "has both decimal marks" if len(shown) > 1 else f"does not have the decimal mark `{decimal}`"
        raise NoNumberFormat(f"{finding}: it holds {found}. Write its values one way, in the files or with `derive`.")
    mark = decimal or next(iter(shown), "." if _USUAL_GROUP in examples else None)
    if mark is None and _AMBIGUOUS in examples:
        raise NoNumberFormat(f"holds {examples[_AMBIGUOUS]}, which could be either of two numbers. {mark_remedy}")
    return NumberFormat(mark or ("." if _USUAL_POINT in examples else None), units[0][len(_UNIT) :] if units else "")
