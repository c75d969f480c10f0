"""Numbers as a spreadsheet shows them: with a currency or a percent sign, and negative ones in parentheses."""

import re
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.parsing.numbers import DecimalMark, read_floats
from etl.parsing.words import MISSING, without
from etl.storage.arrays import to_arrow, to_numpy, validity

PERCENT = "%"

_CODES = (
    "AED ARS AUD BDT BGN BRL CAD CHF CLP CNY COP CZK DKK EGP EUR GBP HKD HUF IDR ILS INR ISK JPY KES KRW MAD MXN MYR "
    "NGN NOK NZD PEN PHP PKR PLN QAR RMB RON RUB SAR SEK SGD THB TRY TWD UAH USD VND ZAR"
)
_SYMBOL = r"[A-Z]{0,2}\$|[¢£¥€฿₠-\u20c0￥円元]|zł|Kč|Ft|kr\.?|Rs\.?|Fr\."
_CURRENCY = re.compile(rf"{_CODES.replace(' ', '|')}|{_SYMBOL}")
_SYNONYMS = {"EUR": "€", "GBP": "£", "INR": "₹", "USD": "$", "US$": "$", "￥": "¥", "kr.": "kr", "Rs.": "Rs"}
# Amounts in these currencies have no decimal comma before three digits, unlike a litre of fuel at `1,859 €`.
_GROUPED_BY_COMMAS = ("$", "£", "¥", "₹", "₩", "円", "元", "JPY", "CNY")
# The sign for each pattern that is left once the unit is removed. `#` marks the digits.
_SIGNS = {"#": 1, "+#": 1, "-#": -1, "#-": -1, "(#)": -1}
_PARTS = r"(?s)^(?P<before>(?:\D*?(?:kr|Rs|Fr)\.)?\D*?)(?P<digits>(?:[.,]?\d(?:.*\d)?\.?)?)(?P<after>\D*)$"
_LAKHS = r"^(\d\d?),(\d\d)(?:,(\d\d))?(?:,(\d\d))?,(\d{3}(?:\.\d+)?)$"


class Amounts(NamedTuple):
    """Texts read with either decimal mark. A value is NaN where its text is missing, or is no number with that mark."""

    with_point: np.ndarray
    with_comma: np.ndarray
    units: np.ndarray
    """A currency, `%` or nothing."""
    usually_point: np.ndarray
    """Where both marks give a number: whether the point is the decimal mark by convention."""
    present: np.ndarray
    in_parentheses: np.ndarray

    @property
    def ambiguous(self) -> np.ndarray:
        return (self.with_point < self.with_comma) | (self.with_point > self.with_comma)

    @property
    def invalid(self) -> np.ndarray:
        return self.present & np.isnan(self.with_point) & np.isnan(self.with_comma)


class NumberFormat(NamedTuple):
    """How a column of text writes its numbers. It travels as the metadata of the column's Arrow field."""

    decimal: DecimalMark | None
    """None while no value has shown which decimal mark is used."""
    unit: str
    amounts: bool = False
    """Whether rules take the column for amounts, because it has a unit or parentheses. Other digits may be codes."""

    @classmethod
    def of(cls, field: pa.Field) -> "NumberFormat | None":
        if b"unit" not in (stored := field.metadata or {}):
            return None
        return cls(stored[b"decimal"].decode() or None, stored[b"unit"].decode(), b"amounts" in stored)

    def attached(self, field: pa.Field) -> pa.Field:
        if self == AS_TEXT:
            return field.with_metadata({"read_as": "text"})
        metadata = {"decimal": self.decimal or "", "unit": self.unit}
        return field.with_metadata(metadata | {"amounts": "yes"} if self.amounts else metadata)

    def read(self, texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
        """The numbers as float64, and which texts are neither missing nor a number in this format."""
        amounts = read_amounts(texts)
        if self.decimal:
            values = amounts.with_point if self.decimal == "." else amounts.with_comma
        else:
            values = np.where(np.isnan(amounts.with_point), amounts.with_comma, amounts.with_point)
            values[amounts.ambiguous & ~amounts.usually_point] = np.nan
        # A bare 12 among percentages may be 12% or 1200%. Among amounts of money it has only one meaning.
        fits = (amounts.units == self.unit) | ((amounts.units == "") & ((self.unit != PERCENT) | (values == 0)))
        valid = fits & ~np.isnan(values)
        return pa.array(values, mask=~valid), amounts.present & ~valid

    def write(self, number: float) -> str:
        """A text that `read` gives back as this number."""
        scale, suffix = (2, PERCENT) if self.unit == PERCENT else (0, "")
        digits = format(Decimal(str(number)).scaleb(scale), "f")
        # Three decimals could be taken for a group of thousands.
        digits = re.sub(r"(\.\d{3})$", r"\g<1>0", digits)
        return digits.replace(".", self.decimal or ".") + suffix

    def __str__(self) -> str:
        kind = "percentages" if self.unit == PERCENT else f"amounts in {self.unit}" if self.unit else "plain numbers"
        return kind + {".": " with a decimal point", ",": " with a decimal comma", None: ""}[self.decimal]


# Marks a column that a rule orders or joins as text. It is recorded so that later files do not change that.
AS_TEXT = NumberFormat(None, "text")


def read_amounts(texts: pa.Array) -> Amounts:
    encoded = pc.dictionary_encode(texts.cast(pa.string()).fill_null(""))
    return Amounts(*(values[to_numpy(encoded.indices)] for values in _read_distinct(encoded.dictionary)))


def _read_distinct(texts: pa.Array) -> Amounts:
    texts = without(pc.utf8_trim_whitespace(pc.replace_substring_regex(texts, r"\p{Zs}", " ")), MISSING)
    before, digits, after = (part.fill_null("") for part in pc.extract_regex(texts, _PARTS).flatten())
    # A column has few different surroundings, so each is looked at once.
    joints = pc.if_else(pc.equal(digits, ""), "", "#")
    surroundings = pc.dictionary_encode(pc.binary_join_element_wise(before, after, joints))
    found = [_sign_and_unit(text) for text in surroundings.dictionary.to_pylist()]
    indices = to_numpy(surroundings.indices)
    signs = np.array([sign for sign, _ in found], np.float64)[indices]
    units = np.array([unit for _, unit in found], np.str_)[indices]

    commas = to_numpy(pc.match_substring(digits, ","))
    customary = np.isin(units, _GROUPED_BY_COMMAS) | ((units == "") & to_numpy(pc.equal(before, "(")))
    digits = pc.replace_substring_regex(pc.if_else(to_arrow(signs == 0), "0", digits), _LAKHS, r"\1\2\3\4\5")
    # Dividing by 100 would round twice, and 12.3% would not equal 0.123.
    digits = pc.binary_join_element_wise(digits, pc.if_else(to_arrow(units == PERCENT), "e-2", ""), "")
    infinite = to_numpy(pc.match_substring_regex(texts, r"(?i)^[-+]?inf(inity)?$").fill_null(False))
    digits, signs = pc.if_else(to_arrow(infinite), texts, digits), np.where(infinite, 1, signs)
    with_point, with_comma = (
        signs * to_numpy(read_floats(digits, mark).fill_null(np.nan)) + 0.0 for mark in (".", ",")
    )
    usually_point = np.where(commas, customary, np.isin(units, ("", PERCENT)))
    return Amounts(
        with_point, with_comma, units, usually_point, validity(texts), to_numpy(pc.match_substring(before, "("))
    )


def _sign_and_unit(surroundings: str) -> tuple[float, str]:
    """The sign is NaN if the text is no amount, and 0 for the dash with which accountants write a zero."""
    text = re.sub("[\u2212\u2013\u2014]", "-", surroundings.replace(" ", ""))
    units = [_SYNONYMS.get(unit, unit) for unit in _CURRENCY.findall(text)]
    rest = _CURRENCY.sub("", text)
    if not units and PERCENT in rest:
        units, rest = [PERCENT], rest.replace(PERCENT, "", 1)
    # In `$5 CAD` the code says which dollar is meant.
    named = set(units) - {"$", "¥"} or set(units)
    if len(named) > 1 or len(units) > 2:
        return np.nan, ""
    return 0 if units and rest == "-" else _SIGNS.get(rest, np.nan), next(iter(named), "")
