"""The ways in which the source spelled a column, applied to a row that comes without its file."""

import math
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from copy import copy
from typing import Any, Self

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
    nulled,
    without,
)

_GROUPED = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"


class TextParser:
    """`habits` is None unless the column was read from delimited text."""

    def __init__(self, name: str, missing: tuple[str, ...], habits: Collection[str] | None) -> None:
        self._codes, self._whole_codes = CODES in (habits or ()), WHOLE_CODES in (habits or ())
        self._refuses_floats = self._codes
        self._name, self._missing = name, MISSING if self._codes and missing == MISSING_TEXT else missing
        self._earliest_year = next((h.removeprefix(YEARS_FROM) for h in habits or () if h.startswith(YEARS_FROM)), None)
        self._trims = habits is not None and PADDED not in habits
        self._groups = habits is not None and DECIMAL_COMMA in habits
        # Whoever has parsed the row gives a marker such as -999 as a number.
        self._markers: set[float] = set()
        for text in missing:
            with suppress(ValueError):
                if not math.isnan(number := float(text)):
                    self._markers.add(number)

    def for_numbers(self) -> Self:
        """The parser for a feature that reads the column as numbers, where 250.1 and 250.10 are equal."""
        parser = copy(self)
        parser._refuses_floats = False
        return parser

    def value(self, value: Any) -> Any:
        if type(value) is not str:
            return None if type(value) in (int, float) and value in self._markers else value
        text = value.strip(" ") if self._trims else value
        if text in self._missing:
            return None
        if self._groups and re.match(_GROUPED, text):
            raise self._doubt(text)
        return re.sub(WHOLE_FLOAT, r"\1", text) if self._codes else text

    def values(self, values: pa.Array) -> pa.Array:
        if is_number(values.type) and self._markers:
            numbers = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
            return nulled(values, pa.array(np.isin(numbers, list(self._markers))))
        if values.type != pa.string():
            return values
        texts = without(pc.ascii_trim(values, " ") if self._trims else values, self._missing)
        if self._groups and len(doubtful := texts.filter(pc.match_substring_regex(texts, _GROUPED))):
            raise self._doubt(doubtful[0].as_py())
        if self._earliest_year:
            return with_full_years(texts, int(self._earliest_year))
        if self._earliest_year == "" and (undated := read_times(texts).doubtful_century).any():
            question = century_question(texts[undated.argmax()].as_py())
            raise InputError(f"Column `{self._name}`: {question} under `source`, or give the year in full.")
        return as_codes(texts) if self._codes else texts

    def check_codes(self, values: pa.Array) -> None:
        """Refuse floats that may have lost the digits which tell this column's codes apart."""
        if self._refuses_floats and pa.types.is_floating(values.type):
            for number in pc.unique(values).drop_null().to_pylist():
                if math.isfinite(number) and (self._whole_codes or not number.is_integer()):
                    raise InputError(
                        f"Column `{self._name}` holds codes, in which 250.1 and 250.10 differ, so the float {number} "
                        "could be any of several. Give it as text, as the file has it. If the column holds numbers, "
                        f"build with `types: {{{self._name}: float}}` under `source`."
                    )

    def _doubt(self, text: str) -> InputError:
        return InputError(
            f"Column `{self._name}` was read with a decimal comma, so `{text}` could be either of two numbers. "
            "Give it as a number."
        )


def keys_in_other_case(keys: Iterable[Any], wanted: Collection[str], headed: Mapping[str, str]) -> dict[str, str]:
    """The key that stands for a column, as a header would. `headed` has the columns by their names in lower case."""
    found: dict[str, str] = {}
    for key in (keys := list(keys)):
        name = headed.get(key.strip().casefold()) if isinstance(key, str) and key not in wanted else None
        if name is not None and name not in keys and found.setdefault(name, key) != key:
            raise InputError(f"Each of {listed([found[name], key])} could be the column `{name}`. Give only one.")
    return found
