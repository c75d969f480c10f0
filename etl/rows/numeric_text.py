"""Find the text columns that rules read as numbers, from a stored schema or from a stored expression."""

from collections.abc import Collection, Iterable

import pyarrow as pa

from etl.parsing.amounts import AS_TEXT, NumberFormat
from etl.rows.expression import Expression


def formats_of(fields: Iterable[pa.Field]) -> dict[str, NumberFormat]:
    """The formats that `NumberFormat.attached` recorded in the fields, `AS_TEXT` included."""
    found = {
        field.name: AS_TEXT if b"read_as" in (field.metadata or {}) else NumberFormat.of(field) for field in fields
    }
    return {name: number_format for name, number_format in found.items() if number_format}


def used_as_numbers(text: str, names: Collection[str]) -> list[str]:
    """The text columns in `names` that the expression would read as numbers if they held amounts."""
    expression = Expression(text, None)
    types = {name: pa.string() if name in names else pa.int64() for name in expression.columns}
    return list(expression.read_numbers(types, lambda name, only_amounts: NumberFormat(None, "")))
