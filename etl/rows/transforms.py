"""Apply a spec's rules to rows. The build and `transform` share this code, so they cannot differ."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.base import existing_column, matching
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.implicit import names_of
from etl.options import OptionError
from etl.parsing.amounts import NumberFormat
from etl.rows.expression import Expression
from etl.rows.function import RowFunction, call_function, name_of
from etl.rows.mapping import ValueMap
from etl.rows.rules import Rules
from etl.version import REVISION

# A batch of rows, by column name.
Columns = dict[str, pa.Array]
_JOINED = {b"joined": b"yes"}


class Curate(Protocol):
    """Work that runs after `map`, `function` and the last `derive` that makes one of its `columns`."""

    @property
    def columns(self) -> Collection[str]: ...

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns: ...


class RuleError(InputError):
    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(path, message)
        self.path, self.message = path, message

    def __str__(self) -> str:
        return f"`{self.path[0]}`: {self.message}"


def recorded_format(field: pa.Field, only_amounts: bool) -> NumberFormat | None:
    found = NumberFormat.of(field)
    return found if found and (found.amounts or not only_amounts) else None


def filter_reason(condition: Expression) -> str:
    return f"not ({condition.text})" if re.search(r"(?i)\b(and|or)\b", condition.text) else f"not {condition.text}"


class RowTransforms:
    """The rules, bound to the `available` source columns. Raises RuleError if they do not suit those columns.

    `select` gives the fields of source columns, and `format_of` the number format of one that holds text.
    `joined` are those of the columns that joins add, which `map` and `function` come too early to see.
    """

    def __init__(
        self,
        rules: Rules,
        available: Sequence[str],
        select: Callable[[list[str]], pa.Schema],
        call: RowFunction | None,
        revision: int = REVISION,
        format_of: Callable[[pa.Field, bool], NumberFormat | None] = recorded_format,
        joined: Collection[str] = (),
    ) -> None:
        self.made: dict[str, pa.DataType] = {}
        """The columns that the rules add or change."""
        self.origins: dict[str, set[str]] = {}
        """The source columns behind each column of `made`, as far as can be told without the function's code."""
        self._read: dict[str, pa.Field] = {}
        self._source, self._select, self._call = list(available), select, call if rules.function else None
        self._revision, self._format_of = revision, format_of
        self._derived: dict[str, Expression] = {}
        self._maps, self.filters = {}, list[Expression]()
        self._returned = pa.schema([])
        available = [name for name in available if name not in joined]
        for name, mapping in rules.map.items():
            with rule_errors("map", name):
                if name in joined:
                    raise ValueError(f"`{name}` is added by a join, which comes later. Give its table a `map`")
                column = self._fields([existing_column("map", name, available)]).field(0)
                self._maps[name] = ValueMap(column, mapping, revision)
            self._make(name, self._maps[name].type, [name])
        if rules.function and call:
            self._name = name_of(rules.function.call)
            with rule_errors("function"):
                names = rules.function.columns or matching("*", available)
                self._given = self._fields([existing_column("columns", name, available) for name in names])
                made = call_function(call, self._name, no_rows(self._given), None)
            self._returned = pa.schema((name, values.type) for name, values in made.items())
            for field in self._returned:
                self._make(field.name, field.type, [field.name] if field.name in names else [])
        for name, text in rules.derive.items():
            with rule_errors("derive", name):
                self._derived[name] = expression = self._expression(text)
            self._make(name, expression.type, expression.columns)
        for number, text in enumerate(rules.filter):
            with rule_errors("filter", number):
                self.filters.append(self._condition(text))
        with rule_errors("downsample", "where"):
            self._thinned = self._condition(where) if rules.downsample and (where := rules.downsample.where) else None
        self.inputs = pa.schema(
            field.with_metadata((field.metadata or {}) | _JOINED) if name in joined else field
            for name, field in self._read.items()
        )
        """The columns that the rules read, of the source or of joins."""
        self.returned = self._returned.names
        """The columns that the function makes."""
        del self._select

    @classmethod
    def for_inputs(
        cls, rules: Rules, inputs: pa.Schema, call: RowFunction | None, revision: int = REVISION
    ) -> "RowTransforms":
        """Bind the rules again, to the `inputs` of an earlier instance."""
        joined = [field.name for field in inputs if _JOINED.items() <= (field.metadata or {}).items()]
        return cls(
            rules, names_of(inputs), lambda names: pa.schema(map(inputs.field, names)), call, revision, joined=joined
        )

    def curated(self, columns: Mapping[str, pa.Array], ledger: Ledger, curate: Curate | None) -> Columns:
        """Return `columns` with the results of `curate`, and of the rules that come before it."""
        results = dict(columns)
        for name, mapping in self._maps.items():
            results[name] = mapping(results[name], ledger)
        if self._call:
            given = pa.RecordBatch.from_arrays([results[name] for name in self._given.names], schema=self._given)
            results |= call_function(self._call, self._name, given, self._returned)
        for name in self._derived_before(curate):
            results[name] = self._derived[name](results, ledger)
        return curate(results, ledger) if curate else results

    def apply(self, columns: Mapping[str, pa.Array], ledger: Ledger, curate: Curate | None = None) -> Columns:
        """Return `columns` with the rules' results added. Filtered rows are recorded in the ledger."""
        results = self.curated(columns, ledger, curate)
        for name in list(self._derived)[len(self._derived_before(curate)) :]:
            results[name] = self._derived[name](results, ledger)
        for condition in self.filters if ledger.filters else ():
            ledger.filter(~(holds := condition.holds(results, ledger)), filter_reason(condition))
            # A filter may be there to keep private rows out of the dataset, whatever else would drop them too.
            ledger.text_of = partial(_only_where, holds, ledger.text_of)
        return results

    def thinned(self, results: Columns, ledger: Ledger) -> np.ndarray:
        """The rows that meet the `where` of `downsample`."""
        return self._thinned.holds(results, ledger) if self._thinned else np.ones(len(ledger.kept), np.bool_)

    def _derived_before(self, curate: Curate | None) -> list[str]:
        names = list(self._derived)
        return names[: max((n for n, name in enumerate(names, 1) if curate and name in curate.columns), default=0)]

    def _fields(self, names: Sequence[str]) -> pa.Schema:
        """The named columns, with their types after the rules that are bound so far."""
        self._read |= {field.name: field for field in self._select([n for n in names if n not in self.made])}
        return pa.schema((name, self.made[name] if name in self.made else self._read[name].type) for name in names)

    def _make(self, name: str, kind: pa.DataType, origins: Sequence[str]) -> None:
        self.origins[name] = {source for column in origins for source in self.origins.get(column, {column})}
        self.made[name] = kind

    def _expression(self, text: str) -> Expression:
        expression = Expression(text, list(dict.fromkeys([*self._source, *self.made])), self._revision)
        expression.bind({field.name: field.type for field in self._fields(expression.columns)}, self._number_format)
        return expression

    def _number_format(self, name: str, only_amounts: bool) -> NumberFormat | None:
        """Only the source's text has a format, since planning cannot scan what `derive` makes."""
        if name in self._derived or name not in self._read or self._read[name].type != pa.string():
            return None
        return self._format_of(self._read[name], only_amounts)

    def _condition(self, text: str) -> Expression:
        if (expression := self._expression(text)).type != pa.bool_():
            raise ValueError(f"`{text}` gives {expression.type}, not true or false.")
        return expression


def _only_where(holds: np.ndarray, text_of: Callable[[int], str], row: int) -> str:
    return text_of(row) if holds[row] else ""


@contextmanager
def rule_errors(*path: str | int) -> Iterator[None]:
    """Turn a ValueError into a RuleError at this place of the spec."""
    try:
        yield
    except ValueError as error:
        message = error.message if isinstance(error, OptionError) else str(error)
        raise RuleError(path, message if message[-1] in ".?" else f"{message}.") from None
