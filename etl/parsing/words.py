"""The usual words for a missing value, and for true and false."""

import pyarrow as pa
import pyarrow.compute as pc

# Words that always mean a missing value, even in a column of text.
MISSING_TEXT = ("", "N/A", "n/a", "#N/A", "<NA>", "NaN", "NULL", "null", "\\N", "?")
# Words that are missing only among numbers, booleans or times. In text they may be a country, a name or an answer.
DOUBTFUL = ("NA", "na", "N/a", "nan", "NAN", "NaT", "Null", "None", "none", "NONE", "nil", "-", "--", ".")
SPREADSHEET_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!")
MISSING = (*MISSING_TEXT, *DOUBTFUL, *SPREADSHEET_ERRORS)

# Stored parse options of a CSV column. A quoted cell begins or ends with a space; numbers have a decimal comma.
PADDED, DECIMAL_COMMA = "padded", "decimal comma"
# A file with this delimiter has shown the column's decimal mark, or its order of day and month, beyond doubt.
SHOWN = "shows {form} in files delimited by {delimiter}"
# The column holds codes that look like numbers; some codes are whole numbers in a longer form, such as `3.00`.
CODES, WHOLE_CODES = "codes", "whole codes"
# The column holds codes with leading zeros. Their number of digits follows.
ZERO_PADDED = "zero-padded to "
# The column holds dates. The option `earliest_year` follows, if it was given.
YEARS_FROM = "years from "

TRUE, FALSE = ("true", "t", "yes", "y"), ("false", "f", "no", "n")


def is_one_of(texts: pa.Array, words: tuple[str, ...]) -> pa.Array:
    return pc.is_in(texts, pa.array(words, pa.string()))


def with_nulls(values: pa.Array, mask: pa.Array) -> pa.Array:
    return pc.if_else(mask, pa.scalar(None, values.type), values) if mask.true_count else values


def without(texts: pa.Array, words: tuple[str, ...]) -> pa.Array:
    """The texts, with null in place of the given words."""
    return with_nulls(texts, is_one_of(texts, words))


def read_booleans(texts: pa.Array) -> pa.Array:
    """Parse texts as booleans, with null where a text is neither true nor false."""
    lower = pc.ascii_lower(texts)
    true = is_one_of(lower, (*TRUE, "1"))
    return with_nulls(true, pc.invert(pc.or_(true, is_one_of(lower, (*FALSE, "0")))))
