"""One side of the joins, bound to its columns: its rules, and how its rows are prepared for matching."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import suggest
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.implicit import names_of, with_added
from etl.joins.aggregates import take
from etl.joins.index import shown_column
from etl.joins.keys import canonical_keys
from etl.joins.links import KEY, PLACE, TIME, Key
from etl.joins.options import SOURCE
from etl.joins.times import TimeScale
from etl.parsing.amounts import AS_TEXT, NumberFormat
from etl.parsing.typed import is_number
from etl.rows.expression import Expression
from etl.rows.function import RowFunction
from etl.rows.rules import Rules
from etl.rows.transforms import Columns, RowTransforms, RuleError, recorded_format
from etl.storage.arrays import safe_to_take, to_arrow, validity


class RawColumns(NamedTuple):
    """The columns of a table's files, or of the source's."""

    names: Sequence[str]
    select: Callable[[Sequence[str]], pa.Schema]
    bind: Callable[[Rules], RowTransforms]

    @classmethod
    def of(cls, schema: pa.Schema, function: RowFunction | None) -> "RawColumns":
        """The columns that an earlier binding read, given its `inputs`."""

        def bind(rules: Rules) -> RowTransforms:
            return RowTransforms.for_inputs(rules, schema, function)

        return cls(names_of(schema), lambda names: pa.schema(map(schema.field, names)), bind)


@dataclass
class _Layout:
    """The columns of the prepared rows for one key."""

    values: set[str] = field(default_factory=set)
    conditions: set[str | None] = field(default_factory=set)
    is_unique: bool = False


class BoundTable:
    """A table's rules and the expressions that its links compute. It notes each column that is asked for.

    `joined` gives the field of a column that a join adds, which only the source has, or else None.
    """

    def __init__(
        self, name: str, rules: Rules, raw: RawColumns, joined: Mapping[str, Callable[[], pa.Field]] | None = None
    ) -> None:
        self.name, self._raw, self._joined = name, raw, joined or {}
        self.rules, self.transforms = rules, raw.bind(rules)
        self._read = {field.name: field for field in self.transforms.inputs}
        self.joined_inputs: set[str] = set()
        """The joined columns that are asked for."""
        self._time: tuple[str, TimeScale, int | float] | None = None
        self._expressions: dict[str, tuple[Expression | str, str | None]] = {}
        self._conditions: dict[str, Expression] = {}
        self._layouts: dict[Key, _Layout] = {}

    @property
    def names(self) -> list[str]:
        return with_added(self._raw.names, [*self.transforms.made, *self._joined])

    @property
    def inputs(self) -> pa.Schema:
        """The columns to read from the files."""
        return pa.schema(self._read.values())

    @property
    def keys(self) -> list[Key]:
        return list(self._layouts)

    def field(self, name: str) -> pa.Field:
        """A column as the links see it. Raises ValueError."""
        if name in self._joined:
            self.joined_inputs.add(name)
            return self._joined[name]()
        if name in self.transforms.made:
            return pa.field(name, self.transforms.made[name])
        if name not in self._raw.names:
            owner = "the source" if self.name == SOURCE else f"the table `{self.name}`"
            raise ValueError(f"{owner} has no column `{name}`. {suggest(name, self.names)}")
        return self._read.setdefault(name, self._raw.select([name]).field(0)).remove_metadata()

    def set_time(self, name: str, scale: TimeScale, delay: int | float) -> None:
        self._time = name, scale, delay

    def add_condition(self, text: str) -> str:
        """Bind a `where`, and return the name of its prepared column. Raises ValueError."""
        if (expression := self._expression(text)).type != pa.bool_():
            raise ValueError(f"`{text}` gives {expression.type}, not true or false")
        self._conditions[f"where {text}"] = expression
        return f"where {text}"

    def add_value(self, text: str, condition: str | None) -> pa.Field:
        """Bind a column or an expression, and return its prepared column. Raises ValueError."""
        if (name := text if text in self.names else text.strip('"')) in self.names:
            self._expressions[f"={name}"] = name, None
            return self.field(name).with_name(f"={name}")
        expression, name = self._expression(text), f"({text}) {condition or ''}"
        self._expressions[name] = expression, condition
        return pa.field(name, expression.type)

    def as_number(self, text: str, *, only_amounts: bool) -> str:
        """For a column of text such as `$3.17`, an expression that gives its numbers. Otherwise `text` itself."""
        if (name := text.strip('"')) in self.names and self.field(name).type == pa.string():
            number = f'greatest("{name}", "{name}")' if only_amounts else f'"{name}" * 1'
            with suppress(ValueError):
                return number if is_number(self._expression(number).type) else text
        return text

    def add_link(self, key: Key, values: Collection[str], condition: str | None, *, is_unique: bool) -> None:
        layout = self._layouts.setdefault(key, _Layout())
        layout.values |= set(values)
        layout.conditions.add(condition)
        layout.is_unique |= is_unique

    def times(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> np.ndarray | None:
        """When each row becomes known, if the table has a time. A row without one is rejected."""
        if self._time is None:
            return None
        name, scale, delay = self._time
        times, present = scale.read(columns[name], f"`{name}` of `{self.name}`")
        ledger.reject(~present, "missing time", f"`{name}` has no value, or none that is plainly a time")
        return scale.shifted(times, delay) if delay else times

    def prepare(
        self, columns: Columns, times: np.ndarray | None, places: np.ndarray, ledger: Ledger
    ) -> dict[Key, pa.RecordBatch]:
        """For each key, the rows that a link could see. `columns` are the rows after the rules."""
        meets = {name: expression.holds(columns, ledger) for name, expression in self._conditions.items()}
        made = {name: to_arrow(holds) for name, holds in meets.items()}
        for name, (expression, condition) in self._expressions.items():
            made[name] = _computed(expression, columns, meets.get(condition or ""), ledger)
        prepared = {}
        for key, layout in self._layouts.items():
            rows = {KEY: canonical_keys([columns[name] for name in key.columns], key.forms)}
            rows |= {} if times is None else {TIME: to_arrow(times)}
            rows |= {name: made[name] for name in sorted({*layout.values, *filter(None, layout.conditions)})}
            if layout.is_unique:
                # One integer is its own canonical key.
                is_plain = len(key.columns) == 1 and pa.types.is_signed_integer(columns[key.columns[0]].type)
                shown = () if is_plain and key.forms == ("integer",) else key.columns
                rows |= {PLACE: to_arrow(places)} | {shown_column(name): columns[name] for name in shown}
            seen = ledger.kept & validity(rows[KEY])
            if None not in layout.conditions:
                seen &= np.logical_or.reduce([meets[name] for name in layout.conditions if name])
            prepared[key] = kept_rows(rows, seen)
        return prepared

    def no_rows(self, key: Key) -> pa.RecordBatch:
        """Prepared rows of an empty table."""
        schema = pa.schema([*self.inputs, *map(self.field, sorted(self.joined_inputs))])
        ledger = Ledger(0)
        columns = self.transforms.apply(dict(zip(schema.names, no_rows(schema).columns, strict=True)), ledger)
        return self.prepare(columns, self.times(columns, ledger), np.zeros(0, np.uint64), ledger)[key]

    def _expression(self, text: str) -> Expression:
        expression = Expression(text, self.names)
        types = {name: self.field(name).type for name in expression.columns}
        if any(map(self._is_read_as_text, types)):
            self._note_formats(text)
        expression.bind(types, self._number_format)
        return expression

    def _is_read_as_text(self, name: str) -> bool:
        return name in self._read and name not in self.rules.derive and self._read[name].type == pa.string()

    def _note_formats(self, text: str) -> None:
        """Find the number formats that the expression needs, as a `derive` would, and keep them with the inputs."""
        with suppress(RuleError):  # binding the expression reports it
            trial = self._raw.bind(self.rules.model_copy(update={"derive": {**self.rules.derive, "__trial": text}}))
            self._read |= {field.name: field for field in trial.inputs if holds_numbers(field)}

    def _number_format(self, name: str, only_amounts: bool) -> NumberFormat | None:
        is_known = self._is_read_as_text(name) and holds_numbers(self._read[name])
        return recorded_format(self._read[name], only_amounts) if is_known else None


def holds_numbers(field: pa.Field) -> bool:
    """Whether a column of text has a number format."""
    return NumberFormat.of(field) not in (None, AS_TEXT)


def kept_rows(columns: Mapping[str, pa.Array], kept: np.ndarray) -> pa.RecordBatch:
    if kept.all():
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))
    return pa.RecordBatch.from_arrays(list(map(safe_to_take, columns.values())), list(columns)).filter(to_arrow(kept))


def _computed(expression: Expression | str, columns: Columns, meets: np.ndarray | None, ledger: Ledger) -> pa.Array:
    """An expression is computed only for the rows that meet its `where`, since it may fail for the others."""
    if isinstance(expression, str):
        return columns[expression]
    if meets is None or meets.all():
        return expression(columns, ledger)
    rows = np.flatnonzero(meets)
    among = Ledger(len(rows))
    values = expression({name: take(columns[name], rows) for name in expression.columns}, among)
    for rejection in among.rejections:
        details = dict(zip(rows[rejection.rows].tolist(), rejection.details(), strict=True))
        ledger.reject(rows[rejection.rows], rejection.reason, details.__getitem__)
    return take(values, np.cumsum(meets) - 1, meets)
