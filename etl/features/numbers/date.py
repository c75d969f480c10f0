"""Dates and times as their parts: on a circle, as ids, or as scaled numbers."""

import calendar
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import AfterValidator, Field, model_validator

from etl.errors import InputError
from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted, Needs, Summary, Traits
from etl.features.ids import FIRST_ID, id_columns
from etl.features.ledger import Ledger
from etl.features.numbers.number import Number
from etl.features.protocols import Coerces
from etl.options import OptionError, Whole
from etl.parsing import words
from etl.parsing.times import (
    EARLIEST,
    LATEST,
    NO_TIME,
    POSIX_EARLIEST_YEAR,
    as_array,
    century_question,
    full_years,
    read_times,
)
from etl.parsing.typed import is_number, is_time, only_reading
from etl.storage.arrays import to_arrow, to_numpy, validity

_MICROS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_NAIVE = pa.timestamp("us")


class _Part(NamedTuple):
    extract: Callable[[pa.Array], pa.Array]
    first: int = 0
    cycle: int = 0
    """The number of values in the part's cycle, or 0 if the part is not cyclic."""


_PARTS = {
    "year": _Part(pc.year),
    "quarter": _Part(pc.quarter, 1, 4),
    "month": _Part(pc.month, 1, 12),
    "week": _Part(pc.iso_week, 1, 53),
    "day": _Part(pc.day, 1, 31),
    "day_of_year": _Part(pc.day_of_year, 1, 366),
    "weekday": _Part(pc.day_of_week, 0, 7),
    "hour": _Part(pc.hour, 0, 24),
    "minute": _Part(pc.minute, 0, 60),
    "second": _Part(pc.second, 0, 60),
}
PartName = Literal[
    "year", "quarter", "month", "week", "day", "day_of_year", "weekday", "hour", "minute", "second", "timestamp"
]


def _known_zone(name: str) -> str:
    try:
        pc.hour(pa.array([0], pa.timestamp("s", name)))
    except pa.ArrowInvalid:
        raise ValueError(f"`{name}` is not a time zone, such as `Europe/Paris`, `UTC` or `+05:30`") from None
    return name


Zone = Annotated[str, Field(min_length=1), AfterValidator(_known_zone)]


class Date(ColumnsFeature):
    """Parts of dates and times, column by column and in the order of `parts`."""

    traits = Traits(reserved_ids=FIRST_ID, ordered_ids=True)
    type: Literal["date"]
    parts: tuple[PartName, ...] = Field(("month", "weekday", "hour"), min_length=1)
    """Monday is weekday 0, `week` is ISO's, and `timestamp` is seconds since 1970."""
    encoding: Literal["cycle", "id", "number"] = "cycle"
    """A sine and a cosine for each part; an id, with 1 for missing and values from 2; or the part as a number."""
    scale: Literal["standard", "minmax", "none"] | None = None
    """How `encoding: number` is scaled, by default `standard`."""
    timezone: Zone | None = None
    """The time zone in which the parts are taken. By default the column's zone."""
    source_timezone: Zone | None = None
    """The zone of times that have none. By default they are not converted."""
    unit: Literal["s", "ms", "us", "ns"] | None = None
    """For a column of numbers: what they count since 1970 in UTC."""
    format: str | None = None
    """For text in an unusual format: a `strptime` pattern, such as `%Y%m%d`."""
    day_first: bool | None = None
    """For text: whether 01/02/2024 is the first of February."""
    earliest_year: Annotated[Whole, Field(ge=1000, le=9900)] | None = None
    """For text: the first year that two digits stand for. Without it, 35 to 68 stop the build."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoding != "number":
            if not_cyclic := next((part for part in self.parts if part in ("year", "timestamp")), None):
                raise OptionError("parts", f"`{not_cyclic}` is not cyclic, so it needs `encoding: number`.")
            if self.scale:
                raise OptionError("scale", "only `encoding: number` is scaled.")
        return self

    def outputs(self, columns: Sequence[str]) -> list[tuple[str, ...]]:
        sides = [("sin",), ("cos",)] if self.encoding == "cycle" else [()]
        return [(column, part, *side) for column in columns for part in self.parts for side in sides]

    def id_names(self, position: int) -> Sequence[str]:
        part = _PARTS[name := self.parts[position % len(self.parts)]]
        return list(calendar.day_name) if name == "weekday" else [str(part.first + n) for n in range(part.cycle)]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        for field in inputs:
            if is_number(field.type) and not (self.unit or self.format):
                remedy = "Say what they count since 1970 with `unit`, or how they write a date with `format`."
                raise OptionError(self.input_key, f"column `{field.name}` holds numbers. {remedy}")
            if not (is_number(field.type) or is_time(field.type) or field.type in (pa.string(), pa.null())):
                raise OptionError(self.input_key, f"column `{field.name}` holds {field.type}, not dates or times.")
        return (DateNumbers if self.encoding == "number" else DateEncoder)(name, inputs, self)


class DateEncoder(Encoder, Coerces):
    needs = Needs(statistics=False, stores_input_types=False)

    def __init__(self, name: str, inputs: pa.Schema, options: Date) -> None:
        super().__init__(name, inputs)
        self.options = options
        self._earliest_year = POSIX_EARLIEST_YEAR if options.state_revision == 1 else options.earliest_year
        self._parts = [_PARTS[part] for part in options.parts if part in _PARTS] * len(inputs)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        parts = self.parts_of(rows, ledger)
        present = np.stack([validity(part) for part in parts], axis=1)
        steps = np.stack([to_numpy(part) for part in parts], axis=1) - [part.first for part in self._parts]
        if self.options.encoding == "id":
            return id_columns(steps, present, flat=False)
        angles = 2 * np.pi * np.where(present, steps, 0) / [part.cycle for part in self._parts]
        circle = np.where(present[..., None], np.stack([np.sin(angles), np.cos(angles)], axis=2), 0)
        return to_arrow(circle.reshape(len(rows), 2 * len(parts)).astype(np.float32))

    def fit(self, summary: Summary) -> dict[str, Any]:
        cardinalities = [FIRST_ID + part.cycle for part in self._parts]
        return {"cardinalities": cardinalities} if self.options.encoding == "id" else {}

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        counts = is_number(values.type) and (self.options.unit or self.options.format)
        if not (counts or is_time(values.type) or values.type in (pa.string(), pa.null())):
            raise pa.ArrowInvalid("not a time")
        return values

    def parts_of(self, rows: pa.RecordBatch, ledger: Ledger) -> list[pa.Array]:
        parts = []
        for field, values in zip(self.inputs, rows.columns, strict=True):
            instants, local = self._times(field, values, ledger)
            for part in self.options.parts:
                if part == "timestamp":
                    parts.append(pc.divide(instants.view(pa.int64()).cast(pa.float64(), safe=False), 1e6))
                else:
                    parts.append(_PARTS[part].extract(local))
        return parts

    def _times(self, field: pa.Field, values: pa.Array, ledger: Ledger) -> tuple[pa.Array, pa.Array]:
        """Return the times in UTC, and as local times in the chosen zone."""
        if values.type == pa.string():
            values = words.without(pc.utf8_trim_whitespace(values), words.MISSING_TEXT)
        micros, zoned = self._micros(field.name, values)
        given = ~to_numpy(pc.is_null(values, nan_is_null=True))
        micros = np.where(given & (micros >= EARLIEST) & (micros < LATEST), micros, NO_TIME)
        invalid = given & (micros == NO_TIME)
        ledger.reject(invalid, "invalid date", lambda row: f"`{field.name}` holds `{_shown(values, row)}`")
        column_zone = getattr(field.type, "tz", None)
        source = self.options.source_timezone or column_zone
        zone = self.options.timezone or column_zone or self.options.source_timezone
        times = as_array(micros, _NAIVE)
        if source:
            # A local time that occurs twice is taken as the first, and a skipped one as the time after the gap.
            placed = pc.assume_timezone(times, source, ambiguous="earliest", nonexistent="latest").view(_NAIVE)
            times, zoned = pc.if_else(to_arrow(zoned), times, placed), np.ones(len(times), np.bool_)
        if not zone:
            return times, times
        return times, pc.if_else(to_arrow(zoned), pc.local_timestamp(times.view(pa.timestamp("us", zone))), times)

    def _micros(self, name: str, values: pa.Array) -> tuple[np.ndarray, np.ndarray]:
        """Return the times in microseconds, and whether each is in UTC rather than a local time."""
        options, kind = self.options, values.type
        if options.format and not is_time(kind):
            texts = values.cast(pa.string())
            values = pc.strptime(texts, options.format, "us", error_is_null=True)
            values, kind = _without_overflow(values, texts, options.format), values.type
            if "%y" in options.format or "%D" in options.format:
                values, ambiguous = _in_century(values, self._earliest_year)
                self._refuse_ambiguous_century(name, texts, ambiguous)
        elif kind == pa.string():
            times = read_times(values, self._earliest_year)
            self._refuse_ambiguous_century(name, values, times.doubtful_century)
            if options.day_first is None and (ambiguous := np.flatnonzero(times.day_first != times.month_first)).size:
                raise InputError(
                    f"Feature `{self.name}`: `{name}` holds dates such as `{values[ambiguous[0]]}`, which some write "
                    "day first and some month first. Set the feature's `day_first` to true or false."
                )
            chosen = only_reading(*times[:2]) if options.day_first is None else times.reading(options.day_first)
            return chosen, times.zoned
        if pa.types.is_integer(kind) and options.unit == "ns":
            values, kind = values.cast(pa.int64()).view(pa.timestamp("ns", "UTC")), pa.timestamp("ns", "UTC")
        if is_number(kind):
            counted = to_numpy(values.cast(pa.float64(), safe=False).fill_null(0)) * _MICROS[options.unit or "s"]
            micros = np.where(np.abs(counted) < 2.0**62, counted, NO_TIME).astype(np.int64)
            return micros, np.ones(len(values), np.bool_)
        if pa.types.is_timestamp(kind) and kind.unit == "ns":
            micros = to_numpy(values) // 1000
        else:
            micros = to_numpy(values.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False))
        return np.where(validity(values), micros, NO_TIME), np.full(len(values), bool(getattr(kind, "tz", None)))

    def _refuse_ambiguous_century(self, name: str, texts: pa.Array, ambiguous: np.ndarray) -> None:
        if ambiguous.any():
            question = century_question(texts[ambiguous.argmax()].as_py())
            raise InputError(f"Feature `{self.name}`: in `{name}`, {question} among the feature's options.")


class DateNumbers(DateEncoder):
    needs = replace(DateEncoder.needs, statistics=True)

    def __init__(self, name: str, inputs: pa.Schema, options: Date) -> None:
        super().__init__(name, inputs, options)
        self._names = [f"{column}: {part}" for column in inputs.names for part in options.parts]
        numbers = Number(type="number", columns=tuple(self._names), separator=None, scale=options.scale or "standard")
        self._numbers = numbers.encoder(name, pa.schema((part, pa.float64()) for part in self._names), {})

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return self._numbers.prepare(pa.RecordBatch.from_arrays(self.parts_of(rows, ledger), self._names), ledger)

    def summarize(self, prepared: pa.Array) -> Summary:
        return self._numbers.summarize(prepared)

    def merge(self, first: Summary, second: Summary) -> Summary:
        return self._numbers.merge(first, second)

    def fit(self, summary: Summary) -> dict[str, Any]:
        return self._numbers.fit(summary)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return self._numbers.finish(prepared, fitted)


def _in_century(times: pa.Array, earliest_year: int | None) -> tuple[pa.Array, np.ndarray]:
    """Move times whose year `strptime` read from two digits to their century, and mark the ambiguous ones."""
    present, instants = validity(times), to_numpy(times.view(pa.int64()).fill_null(0)).astype("datetime64[us]")
    months, years = instants.astype("datetime64[M]"), instants.astype("datetime64[Y]").astype(np.int64) + 1970
    full, ambiguous = full_years(years, earliest_year)
    moved = (months + 12 * (full - years)) + (instants - months)
    return as_array(np.where(present, moved.astype(np.int64), NO_TIME), times.type), ambiguous & present


def _without_overflow(times: pa.Array, texts: pa.Array, pattern: str) -> pa.Array:
    """Null the dates that do not exist. `strptime` reads February 30th as a day in March, which the text lacks."""
    if "%d" not in pattern or "%z" in pattern:
        return times
    suspects = np.flatnonzero(to_numpy(pc.less_equal(pc.day(times), 3).fill_null(False)))
    picked = times.take(to_arrow(suspects))
    again, given = (
        pc.replace_substring_regex(pc.utf8_lower(text), r"[0\s]", "")
        for text in (pc.strftime(picked.cast(pa.timestamp("s")), pattern), texts.take(to_arrow(suspects)))
    )
    wrong = np.zeros(len(times), np.bool_)
    wrong[suspects] = to_numpy(pc.not_equal(again, given))
    return words.with_nulls(times, to_arrow(wrong))


def _shown(values: pa.Array, row: int) -> str:
    value = values.slice(row, 1)
    return str((value.view(f"int{value.type.bit_width}") if is_time(value.type) else value)[0])[:80]
