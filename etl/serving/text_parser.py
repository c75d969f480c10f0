"""Parse the values given to `transform` as the build parsed the text of their source column."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, listed
from etl.parsing.numbers import WHOLE_FLOAT, as_codes
from etl.parsing.times import century_question, read_times, with_full_years
from etl.parsing.typed import is_number
from etl.parsing.words import (
    CODES,
    DECIMAL_COMMA,
    MISSING,
    MISSING_TEXT,
    PADDED,
    WHOLE_CODES,
    YEARS_FROM,
    ZERO_PADDED,
    with_nulls,
    without,
)

_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


class TextParser:
    """Parses the values of one column. `parse_options` is None unless the column came from delimited text."""

    def __init__(self, name: str, missing: tuple[str, ...], parse_options: Collection[str] | None) -> None:
        options = parse_options or ()
        self._name = name
        self._codes, self._whole_codes = CODES in options, WHOLE_CODES in options
        self._missing = MISSING if self._codes and missing == MISSING_TEXT else missing
        years = [option.removeprefix(YEARS_FROM) for option in options if option.startswith(YEARS_FROM)]
        self._earliest_year = years[0] if years else None
        self._digits = max((int(own.removeprefix(ZERO_PADDED)) for own in options if ZERO_PADDED in own), default=0)
        self._trims = parse_options is not None and PADDED not in options
        self._decimal_comma = DECIMAL_COMMA in options
        # A caller that has parsed the row already gives a missing-value marker such as -999 as a number.
        self._markers: set[float] = set()
        for text in missing:
            with suppress(ValueError):
                if not math.isnan(number := float(text)):
                    self._markers.add(number)

    def value(self, value: Any) -> Any:
        if type(value) is not str:
            return None if type(value) in (int, float) and value in self._markers else value
        text = value.strip(" ") if self._trims else value
        if text in self._missing:
            return None
        if self._decimal_comma and re.match(_GROUPED, text):
            raise self._ambiguous_number(text)
        return re.sub(WHOLE_FLOAT, r"\1", text) if self._codes else text

    def values(self, values: pa.Array) -> pa.Array:
        if is_number(values.type) and self._markers:
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return with_nulls(values, pa.array(np.isin(numbers, list(self._markers))))
        if values.type != pa.string():
            return values
        texts = without(pc.ascii_trim(values, " ") if self._trims else values, self._missing)
        if self._decimal_comma and len(ambiguous := texts.filter(pc.match_substring_regex(texts, _GROUPED))):
            raise self._ambiguous_number(ambiguous[0].as_py())
        if self._earliest_year:
            return with_full_years(texts, int(self._earliest_year))
        if self._earliest_year == "" and (undated := read_times(texts).doubtful_century).any():
            question = century_question(texts[undated.argmax()].as_py())
            raise InputError(f"Column `{self._name}`: {question} under `source`, or give the year in full.")
        return as_codes(texts) if self._codes else texts

    def check_codes(self, values: pa.Array) -> None:
        """Refuse numbers that may have lost the digits which tell this column's codes apart."""
        least = pc.min(values).as_py() if self._digits and is_number(values.type) else None
        if least is not None and least < 10 ** (self._digits - 1):
            raise InputError(
                f"Column `{self._name}` holds codes with leading zeros, which the number {least} may have lost. "
                "Give it as text, as the file has it."
            )
        if self._codes and pa.types.is_floating(values.type):
            for number in pc.unique(values).drop_null().to_pylist():
                if math.isfinite(number) and (self._whole_codes or not number.is_integer()):
                    raise InputError(
                        f"Column `{self._name}` holds codes, in which 250.1 and 250.10 differ, so the float {number} "
                        "could be any of several. Give it as text, as the file has it. If the column holds numbers, "
                        f"build with `types: {{{self._name}: float}}` under `source`."
                    )

    def _ambiguous_number(self, text: str) -> InputError:
        return InputError(
            f"Column `{self._name}` was read with a decimal comma, so `{text}` could be either of two numbers. "
            "Give it as a number."
        )


def keys_in_other_case(keys: Iterable[Any], wanted: Collection[str], any_case: Mapping[str, str]) -> dict[str, str]:
    """Map columns to the keys that differ from them only in case or outer spaces, as a CSV header may.

    `any_case` has the columns that may match so, by their names in lower case.
    """
    found: dict[str, str] = {}
    for key in (keys := list(keys)):
        name = any_case.get(key.strip().casefold()) if isinstance(key, str) and key not in wanted else None
        if name is not None and name not in keys and found.setdefault(name, key) != key:
            raise InputError(f"Each of {listed([found[name], key])} could be the column `{name}`. Give only one.")
    return found
