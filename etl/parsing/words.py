"""The usual spellings of a missing value, and of true and false."""

import pyarrow as pa
import pyarrow.compute as pc

# These mean nothing else, even in a column of text.
MISSING_TEXT = ("", "N/A", "n/a", "#N/A", "<NA>", "NaN", "NULL", "null", "\\N", "?")
# Among numbers, booleans or times these are missing too. In text they may be a country, a name or an answer.
DOUBTFUL = ("NA", "na", "N/a", "nan", "NAN", "NaT", "Null", "None", "none", "NONE", "nil", "-", "--", ".")
SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
MISSING = (*MISSING_TEXT, *DOUBTFUL, *SPREADSHEET_ERRORS)

# Habits of a column of cells: a quoted one begins or ends with a space; its numbers have a decimal comma.
PADDED, DECIMAL_COMMA = "padded", "decimal comma"
# It holds codes that look like numbers; some of those are whole numbers in a longer spelling, such as `3.00` or `1e3`.
CODES, WHOLE_CODES = "codes", "whole codes"
# It holds dates. The option `earliest_year` follows, if it was given.
YEARS_FROM = "years from "

TRUE, FALSE = ("true", "t", "yes", "y"), ("false", "f", "no", "n")


def among(texts: pa.Array, spellings: tuple[str, ...]) -> pa.Array:
    return pc.is_in(texts, pa.array(spellings, pa.string()))


def nulled(values: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, values.type), values) if mask.true_count else values


def without(texts: pa.Array, spellings: tuple[str, ...]) -> pa.Array:
    """Null in place of these spellings."""
    return nulled(texts, among(texts, spellings))


def read_booleans(texts: pa.Array) -> pa.Array:
    """Null where a text spells neither."""
    lower = pc.ascii_lower(texts)
    true = among(lower, (*TRUE, "1"))
    return nulled(true, pc.invert(pc.or_(true, among(lower, (*FALSE, "0")))))
