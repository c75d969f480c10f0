"""A spec's rules at work on rows. The build and `transform` share this, so they cannot differ."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.base import existing_column, matching
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.options import OptionError
from etl.rows.expression import Expression
from etl.rows.function import RowFunction, applied, name_of
from etl.rows.mapping import ValueMap
from etl.rows.numeric_text import NumericTextExpression, formats_of, used_as_numbers
from etl.rows.rules import Rules
from etl.version import REVISION

# A row's values by column.
Columns = dict[str, pa.Array]


class RuleError(InputError):
    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(path, message)
        self.path, self.message = path, message

    def __str__(self) -> str:
        return f"`{self.path[0]}`: {self.message}"


class RowTransforms:
    """`select` gives the types of the `available` source columns. Raises RuleError if the rules do not suit them."""

    def __init__(
        self,
        rules: Rules,
        available: Sequence[str],
        select: Callable[[list[str]], pa.Schema],
        call: RowFunction | None,
        revision: int = REVISION,
    ) -> None:
        self.made: dict[str, pa.DataType] = {}
        """The columns that it adds or changes."""
        self.origins: dict[str, set[str]] = {}
        """The source columns that each of those comes from, as far as can be told without knowing the function."""
        self._read: dict[str, pa.Field] = {}
        self._source, self._select, self._call = list(available), select, call
        self._revision = revision
        self._maps, self._derived, self._filters = {}, {}, []
        for name, mapping in rules.map.items():
            with _at("map", name):
                column = self._fields([existing_column("map", name, available)]).field(0)
                self._maps[name] = ValueMap(column, mapping, revision)
            self._make(name, self._maps[name].type, [name])
        if rules.function and call:
            self._name = name_of(rules.function.call)
            with _at("function"):
                names = rules.function.columns or matching("*", available)
                self._given = self._fields([existing_column("columns", name, available) for name in names])
                made = applied(call, self._name, no_rows(self._given), None)
            self._taken = pa.schema((name, values.type) for name, values in made.items())
            for field in self._taken:
                self._make(field.name, field.type, [field.name] * (field.name in names))
        for name, text in rules.derive.items():
            with _at("derive", name):
                self._derived[name] = own = self._reading_numbers(text)
            self._make(name, own.type, own.columns)
        for number, text in enumerate(rules.filter):
            with _at("filter", number):
                self._filters.append(self._condition(text))
        with _at("downsample", "where"):
            self._thinned = self._condition(where) if rules.downsample and (where := rules.downsample.where) else None
        self.inputs = pa.schema(self._read.values())
        """The source columns that it reads."""
        del self._select

    @classmethod
    def for_inputs(
        cls, rules: Rules, inputs: pa.Schema, call: RowFunction | None, revision: int = REVISION
    ) -> "RowTransforms":
        """The same again, from the `inputs` of the first."""
        return cls(rules, inputs.names, lambda names: pa.schema(map(inputs.field, names)), call, revision)

    def apply(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> Columns:
        """The columns with those that it makes. Filtered rows are noted in the ledger."""
        shaped = dict(columns)
        for name, mapping in self._maps.items():
            shaped[name] = mapping(shaped[name], ledger)
        if self._call:
            given = pa.RecordBatch.from_arrays([shaped[name] for name in self._given.names], schema=self._given)
            shaped |= applied(self._call, self._name, given, self._taken)
        for name, expression in self._derived.items():
            shaped[name] = expression(shaped, ledger)
        for condition in self._filters if ledger.filters else ():
            ledger.filter(~condition.holds(shaped, ledger), f"not {condition.text}")
        return shaped

    def thinned(self, shaped: Columns, ledger: Ledger) -> np.ndarray:
        """The rows that `downsample` is about."""
        return self._thinned.holds(shaped, ledger) if self._thinned else np.ones(len(ledger.kept), np.bool_)

    def _fields(self, names: Sequence[str]) -> pa.Schema:
        """These columns as they are by now."""
        self._read |= {field.name: field for field in self._select([n for n in names if n not in self.made])}
        return pa.schema((name, self.made[name] if name in self.made else self._read[name].type) for name in names)

    def _make(self, name: str, kind: pa.DataType, origins: Sequence[str]) -> None:
        self.origins[name] = {source for own in origins for source in self.origins.get(own, {own})}
        self.made[name] = kind

    def _expression(self, text: str) -> Expression:
        expression = Expression(text, [*self._source, *self.made], self._revision)
        expression.bind({field.name: field.type for field in self._fields(expression.columns)})
        return expression

    def _reading_numbers(self, text: str) -> Expression | NumericTextExpression:
        """The expression, with numbers in place of the source's text such as `$3.17` where it computes with that."""
        used = self._fields(used_as_numbers(text, set(self._source) - self._derived.keys()))
        texts = [field.name for field in used if field.type == pa.string() and field.name in self._read]
        if not (formats := formats_of(self._read[name] for name in texts)):
            return self._expression(text)
        expression = NumericTextExpression(text, [*self._source, *self.made], formats)
        expression.bind({field.name: field.type for field in self._fields(expression.columns)})
        return expression

    def _condition(self, text: str) -> Expression | NumericTextExpression:
        if (expression := self._reading_numbers(text)).type != pa.bool_():
            raise ValueError(f"`{text}` gives {expression.type}, not true or false.")
        return expression


@contextmanager
def _at(*path: str | int) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        message = error.message if isinstance(error, OptionError) else str(error)
        raise RuleError(path, message if message[-1] in ".?" else f"{message}.") from None
