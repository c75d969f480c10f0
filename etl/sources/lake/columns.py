"""A table's columns, and finding them in a data file that was written before some were renamed, added or widened."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import offsets_of, to_arrow

_FIELD_ID = b"PARQUET:field_id"


class TableColumn(NamedTuple):
    """A column of a table, or a field within one."""

    name: str
    type: pa.DataType
    field_id: int | None
    """The id by which it is found in a file that has field ids."""
    stored_names: tuple[str, ...]
    """The names by which it is found in any other file."""
    children: tuple["TableColumn", ...] = ()
    """A struct's fields, a list's item, or a map's key and value."""
    default: Any = None
    """Its value in a file that lacks it."""

    def place_among(self, fields: Sequence[pa.Field]) -> int | None:
        if self.field_id is not None and has_field_ids(fields):
            return next((n for n, field in enumerate(fields) if _field_id(field) == self.field_id), None)
        names = [field.name for field in fields]
        # Spark, which writes most tables, ignores case.
        for spell in (str, str.lower):
            wanted = set(map(spell, self.stored_names))
            if (place := next((n for n, name in enumerate(names) if spell(name) in wanted), None)) is not None:
                return place
        return None

    def repeated(self, value: Any, count: int) -> pa.Array:
        return pa.repeat(pa.scalar(value, self.type), count)

    def converted(self, values: pa.Array, stored: pa.DataType) -> pa.Array:
        """A file's values under the table's names and types. `stored` is their type there, with its field ids."""
        if not self.children or pa.types.is_null(values.type):
            # Tables count microseconds, and their libraries drop any finer digits too.
            return values.cast(self.type, safe=not pa.types.is_timestamp(values.type))
        absent = values.is_null() if values.null_count else None
        if pa.types.is_struct(self.type):
            arrays = [
                child.repeated(child.default, len(values))
                if (place := child.place_among(list(stored))) is None
                else child.converted(values.field(place), stored.field(place).type)
                for child in self.children
            ]
            return pa.StructArray.from_arrays(arrays, fields=list(self.type), mask=absent)
        if pa.types.is_map(self.type):
            kinds, offsets = (stored.key_type, stored.item_type), to_arrow(offsets_of(values))
            entries = map(TableColumn.converted, self.children, (values.keys, values.items), kinds)
            return pa.MapArray.from_arrays(offsets, *entries, mask=absent)
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int32())
        offsets = pa.concat_arrays([pa.repeat(pa.scalar(0, pa.int32()), 1), pc.cumulative_sum_checked(lengths)])
        items = self.children[0].converted(values.flatten(), stored.value_type)
        return pa.ListArray.from_arrays(offsets, items, mask=absent)


def has_field_ids(fields: Sequence[pa.Field]) -> bool:
    return any(_field_id(field) is not None for field in fields)


def inner_fields(kind: pa.DataType) -> list[pa.Field]:
    """The fields of a type, in the order of `TableColumn.children`."""
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(number) for number in range(kind.num_fields)]


def _field_id(field: pa.Field) -> int | None:
    text = (field.metadata or {}).get(_FIELD_ID)
    return None if text is None else int(text)
