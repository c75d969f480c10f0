"""Convert the columns that joins read, of a table or of the source, to the types that they had in the build."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.features.copy import CopyEncoder
from etl.features.protocols import Coerces
from etl.joins.tables import holds_numbers
from etl.parsing.typed import is_number, is_time, read_as
from etl.rows.transforms import Columns
from etl.serving.convert import convert, widened
from etl.serving.text_parser import TextParser

_UNITS = {"s": "second", "ms": "millisecond", "us": "microsecond", "ns": "nanosecond"}


class TableColumns:
    def __init__(
        self, schema: pa.Schema, missing: Mapping[str, tuple[str, ...]], parse_options: Mapping[str, tuple[str, ...]]
    ) -> None:
        self.schema = schema
        self.any_case = {name.casefold(): name for name in parse_options if name in schema.names}
        self._parsers = {
            name: TextParser(name, missing.get(name, ()), parse_options.get(name))
            for name in (*missing, *parse_options)
        }

    def convert(self, fields: Iterable[pa.Field], given: Mapping[str, Any], count: int) -> Columns:
        """A column that is not `given` is missing in every row."""
        columns = {}
        for field in fields:
            values = widened(field, given.get(field.name))
            if field.type == pa.string() and not holds_numbers(field):
                self._refuse_numbers(field.name, values)
            coercion = _Times(field.name) if is_time(field.type) else CopyEncoder("", self.schema, flat=False)
            columns[field.name] = convert(coercion, field, values, count, self._parsers.get(field.name))[0]
        return columns

    def _refuse_numbers(self, name: str, values: Any) -> None:
        """Refuse numbers for a column of text. pandas reads the key `007` as 7, which would match nothing."""
        if not isinstance(values, list):
            values = pc.unique(values).to_pylist() if values is not None and is_number(values.type) else []
        parser = self._parsers.get(name)
        for value in values:
            if type(value) in (int, float) and value == value and not (parser and parser.value(value) is None):
                raise InputError(
                    f"Column `{name}` held text, in which `007` and `7` differ, so the number {value} could be any of "
                    f"several values. Give it as text, as pandas does with `dtype={{{name!r}: str}}`."
                )

    def times(self, given: Mapping[str, Any], count: int) -> Columns:
        """Convert the `given` columns that hold times."""
        return self.convert(
            [field for field in self.schema if is_time(field.type) and field.name in given], given, count
        )


class _Times(Coerces):
    """A time that is finer than its column is rounded down, as the column would have held it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def from_python(self, values: list[Any], kind: pa.DataType) -> None:
        """Check the values' zones, and convert nothing. Among times with a zone, Arrow takes one without for UTC."""
        zone = getattr(kind, "tz", None)
        for value in values:
            if isinstance(value, datetime) and bool(value.tzinfo) != bool(zone):
                raise self._other_zone(value, zone)

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        zone, unit = getattr(kind, "tz", None), getattr(kind, "unit", "")
        if values.type == pa.string():
            values = read_as(values, pa.timestamp("ns" if unit == "ns" else "us", zone))
        if not is_time(values.type):
            raise pa.ArrowInvalid("a number could count any unit of time")
        if bool(getattr(values.type, "tz", None)) != bool(zone):
            raise self._other_zone(values.drop_null()[0], zone)
        if pa.types.is_timestamp(values.type) and values.type != kind:
            values = pc.floor_temporal(values.cast(pa.timestamp(values.type.unit)), unit=_UNITS.get(unit, "day"))
        return values.cast(kind)

    def _other_zone(self, value: Any, zone: str | None) -> InputError:
        had, has = (f"the zone {zone}", "none") if zone else ("no zone", "one")
        return InputError(
            f"Column `{self._name}` held times with {had}, and `{value}` has {has}, so they cannot be compared. "
            f"Give it {'with' if zone else 'without'} a zone."
        )
