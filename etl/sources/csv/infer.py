"""Inferring a column's type from its cells. `TypeCandidates` can be merged, so ranges are scanned in parallel."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.parsing import numbers, words
from etl.parsing.times import NO_TIME, POSIX_EARLIEST_YEAR, may_hold_times, read_times
from etl.parsing.words import MISSING

NAIVE, ZONED = pa.timestamp("us"), pa.timestamp("us", "UTC")

_DECIMALS: tuple[numbers.DecimalMark, ...] = (".", ",")
_ORDERS = frozenset({"day first", "month first"})
FORMS = frozenset({*_DECIMALS, *_ORDERS})
_ALL = FORMS | {"integer", "boolean"}
_FIRST_VALUES = 32
# Numbers as a program prints them, which a float gives back letter for letter but for a final `.0`.
_SHORTEST = r"^-?(?:0|[1-9]\d{0,14})(?:\.0|\.\d*[1-9])?$"
# Ways to write a number that a float does not preserve, and by which two codes may differ.
_LOSSY = {
    "zero after point": r"\.\d+0$",
    "forgotten digits": r",(?:\d|\d{3,})0$|^[-+]?\.|\.$|^\+|^-?0\.0{6}|(?:\d\.?){16,}$",
    # An exponent with a sign, as in the `1.000e+00` of `numpy.savetxt`, is a program's number and no code.
    words.WHOLE_CODES: r"^-?\d+\.00+$|\d[eE]\d",
}
_COMPARED_VALUES = 1024


class TypeCandidates(NamedTuple):
    fits: frozenset[str] = _ALL
    """The formats that every value has: `integer`, `boolean`, either decimal mark, either order of day and month."""
    signs: frozenset[str] = frozenset()
    """Traits that at least one cell has, such as `time`, `zone` or `has ,`."""

    def updated(self, cells: pa.Array, missing: tuple[str, ...] = MISSING) -> "TypeCandidates":
        absent = words.is_one_of(cells, missing)
        signs = self.signs | (set(pc.unique(cells.filter(absent)).to_pylist()) & set(words.DOUBTFUL))
        if pc.starts_with(cells, " ").true_count or pc.ends_with(cells, " ").true_count:
            signs |= {words.PADDED}
        if not self.fits or not len(values := words.with_nulls(cells, absent).drop_null()):
            return TypeCandidates(self.fits, signs)
        # A few values rule out most formats, which the rest then need not be tried against.
        seen = TypeCandidates(self.fits, signs | {"value"})._narrowed(values[:_FIRST_VALUES])
        return seen._narrowed(values[_FIRST_VALUES:]) if seen.fits and len(values) > _FIRST_VALUES else seen

    def merge(self, other: "TypeCandidates") -> "TypeCandidates":
        return TypeCandidates(self.fits & other.fits, self.signs | other.signs)

    @property
    def is_typed(self) -> bool:
        return "value" in self.signs and bool(self.fits - {"boolean"})

    @property
    def shown(self) -> set[str]:
        """The decimal mark and the order of day and month, where the values rule out the other one."""
        return {
            form for pair in (_DECIMALS, _ORDERS) if len(found := self.fits.intersection(pair)) == 1 for form in found
        }

    def could_be_codes(self, delimiter: str) -> bool:
        """Whether some value is a number in a form that a float would not preserve, such as `250.10` or `12E4`."""
        grouped = delimiter == ";" and "," in self.fits  # `1.200` may be 1200
        return any(sign in self.signs for sign in _LOSSY if not (grouped and sign == "zero after point"))

    def holds(self, kind: pa.DataType) -> bool:
        """Whether every value is one of this type."""
        if kind in (pa.date32(), NAIVE, ZONED):
            ruled_out = {pa.date32(): "time", NAIVE: "zone", ZONED: "no zone"}[kind]
            return bool(self.fits & _ORDERS) and ruled_out not in self.signs
        needed = {pa.int64(): ["integer"], pa.float64(): [".", ","], pa.bool_(): ["boolean"]}
        return kind == pa.string() or not self.fits.isdisjoint(needed.get(kind, ()))

    def _narrowed(self, values: pa.Array) -> "TypeCandidates":
        fits, signs = set[str](), set(self.signs)
        if "integer" in self.fits and _all_match(values, numbers.PLAIN_INTEGER):
            fits.add("integer")
        elif "integer" in self.fits and len(padded := values.filter(pc.match_substring_regex(values, r"^0\d+$"))):
            signs.add(f"{words.ZERO_PADDED}{pc.max(pc.binary_length(padded))}")
        if fits and pc.max(pc.binary_length(values)).as_py() <= 15:
            fits.update(_DECIMALS)
        else:
            shortest = "." in self.fits and self.signs.isdisjoint(_LOSSY) and _all_match(values, _SHORTEST)
            for mark in (mark for mark in _DECIMALS if mark in self.fits):
                if (shortest and mark == ".") or _all_match(values, numbers.pattern(mark, lossless=True)):
                    fits.add(mark)
            if fits - {"integer"}:
                signs.update(self._lossy_signs(values, shortest))
            if fits >= set(_DECIMALS):
                signs.update(f"has {mark}" for mark in _DECIMALS if pc.any(pc.match_substring(values, mark)).as_py())
        if not fits and "boolean" in self.fits:
            seen = set(pc.unique(pc.ascii_lower(values)).to_pylist())
            if seen <= {*words.TRUE, *words.FALSE}:
                fits.add("boolean")
                signs.update(f"says {word}" for word in seen)
        if not fits and self.fits & _ORDERS and may_hold_times(values):
            times = read_times(values, POSIX_EARLIEST_YEAR)
            readings = {"day first": times.day_first, "month first": times.month_first}
            fits.update(order for order, micros in readings.items() if (micros != NO_TIME).all())
            shown = {"time": times.timed, "zone": times.zoned, "no zone": ~times.zoned}
            shown["order"] = times.day_first != times.month_first
            signs.update(sign for sign, where in shown.items() if np.any(where))
        return TypeCandidates(self.fits & fits, frozenset(signs))

    def _lossy_signs(self, numeric: pa.Array, shortest: bool) -> Iterator[str]:
        """Signs of what a float would lose of these numbers."""
        if shortest:
            if pc.max(pc.binary_length(numeric)).as_py() > 16 or pc.starts_with(numeric, "0.000000").true_count:
                yield "forgotten digits"
            return
        if "sampled" not in self.signs:
            found = {
                "equal_codes": numbers.has_equal_codes(numeric[:_COMPARED_VALUES]),
                "sampled": len(numeric) > _FIRST_VALUES,
            }
            yield from filter(found.get, found)
        if "," not in self.fits and not self.signs.isdisjoint(_LOSSY):
            # Only the sign of whole codes can still matter, and few values need its pattern.
            data = np.frombuffer(numeric.buffers()[2], np.uint8)
            if words.WHOLE_CODES in self.signs or data.max() <= ord("9"):
                numeric = numeric.filter(pc.ends_with(numeric, "00"))
        for sign, pattern in _LOSSY.items():
            if sign not in self.signs and pc.match_substring_regex(numeric, pattern).true_count:
                yield sign


# What integers of up to 15 characters show.
SHORT_INTEGERS = TypeCandidates(frozenset({"integer", *_DECIMALS}), frozenset({"value"}))


def type_of(files: Iterable[TypeCandidates], known: pa.DataType | None) -> pa.DataType:
    """The narrowest type that holds the column in every file, each in its own format. A `known` one is kept."""
    candidates = set(files)
    signs = frozenset[str]().union(*(column.signs for column in candidates))
    if "value" not in signs:
        return known or pa.null()
    # One of `yes` and `no` alone may be Norway, and `F` a grade.
    said = {sign.removeprefix("says ") for sign in signs}
    pairs = zip(words.TRUE, words.FALSE, strict=True)
    boolean = bool(said & {"true", "false"}) or any(said >= set(pair) for pair in pairs)
    kinds = [known, pa.int64(), pa.float64(), pa.bool_() if boolean else None, pa.date32(), NAIVE, ZONED]
    return next((kind for kind in kinds if kind and all(column.holds(kind) for column in candidates)), pa.string())


def _all_match(values: pa.Array, pattern: str) -> bool:
    return pc.match_substring_regex(values, pattern).false_count == 0
