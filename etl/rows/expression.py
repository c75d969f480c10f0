"""SQL expressions over one row, parsed and computed by Polars. No Python is evaluated, and no file is read."""

import copy
import pickle
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import suggest
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.forks import in_helper, polars_hangs
from etl.parsing.amounts import NumberFormat
from etl.sources.schema import plain_type
from etl.storage.arrays import to_numpy, validity
from etl.version import REVISION

_TOKEN = re.compile(r"""(?P<quoted>'[^']*'|"[^"]*")|(?P<word>[^\W\d]\w*(?:\.[^\W\d]\w*)*)|\d[\w.]*|--|/\*|\S""")
# Polars opens the files of a subquery while it parses, so one must never reach it. With comments, other ways of
# quoting or an escaped quote, its idea of where a text ends could differ from the one here.
_UNSAFE = re.compile(r"(^| )(select|\( (with|values|table|from)|--|/\*|[`$;'\"\\#])( |$)")
_VOLATILE = re.compile(r"(^| )((now|today|random|rand|unnest|columns) \(|current_(date|time|timestamp)( |$)|localtime)")
_SQL_VARIABLES = ("user", "current_user", "session_user")
_MAX_CHARACTERS = 10_000

# Gives the number format of a text column, or None. If the flag is set, only a column of amounts has one.
FormatLookup = Callable[[str, bool], NumberFormat | None]


class ExpressionError(ValueError):
    """An invalid expression. The caller adds its place in the spec."""


class Expression:
    """A parsed expression over the `available` columns, or over any if that is None. Call `bind` before use."""

    def __init__(self, text: str, available: Sequence[str] | None, revision: int = REVISION) -> None:
        import polars as pl

        self.text, self._revision = text, revision
        if polars_hangs():
            self.columns: list[str] = in_helper(_columns, text, available and list(available), revision)
            return
        try:
            checked = _checked(text, set(column_tokens(text) if available is None else available))
            self._parsed = pl.sql_expr(checked)
            self.columns = list(dict.fromkeys(self._parsed.meta.root_names()))
        except pl.exceptions.PolarsError as error:
            raise ExpressionError(f"`{text}` is not an SQL expression: {_first_line(error)}.") from None
        if revision > 1 and available is not None and _ends_in_alias(checked):
            raise ExpressionError(
                f"`{text}` ends in a word that is no part of the expression. Write numbers in full, put double quotes "
                "around a column name that has a space, and convert with `cast(x as integer)`."
            )
        for name in self.columns:
            if available is not None and name not in available:
                hint = suggest(name, available)
                raise ExpressionError(f"there is no column `{name}`. {hint} Text goes in single quotes.")

    def read_numbers(self, types: Mapping[str, pa.DataType], format_of: FormatLookup) -> dict[str, NumberFormat]:
        """Read text such as `$3.17` as numbers where the expression needs numbers. Returns those columns' formats."""
        from etl.rows.operations import NUMBER_SUFFIX, read_text_as_numbers

        schema = _frame(no_rows(pa.schema((name, types[name]) for name in self.columns))).schema
        self._parsed = read_text_as_numbers(self._parsed, schema, lambda *asked: format_of(*asked) is not None)
        read = [name for name in self.columns if name + NUMBER_SUFFIX in self._parsed.meta.root_names()]
        return {name: found for name in read if (found := format_of(name, False))}

    def bind(self, types: Mapping[str, pa.DataType], format_of: FormatLookup | None = None) -> pa.DataType:
        """Fix the types of the columns, and return the type of the result."""
        import polars as pl

        from etl.rows.operations import NUMBER_SUFFIX, Steps

        if polars_hangs():
            texts = [name for name in self.columns if format_of and types[name] == pa.string()]
            formats = {(name, flag): format_of(name, flag) for name in texts for flag in (False, True) if format_of}
            self._pickle_binding(types, formats)
            self._formats, self._schema, self.type = in_helper(_binding, self._pickled)
            return self.type
        formats = {}
        lookup = format_of and (lambda *asked: formats.setdefault(asked, format_of(*asked)))
        try:
            self._formats = self.read_numbers(types, lookup) if lookup and self._revision > 1 else {}
            fields = [(name, _widened(types[name])) for name in self.columns]
            self._schema = pa.schema(fields + [(name + NUMBER_SUFFIX, pa.float64()) for name in self._formats])
            schema = _frame(no_rows(self._schema)).schema
            # Datasets of revision 1 hold the results of Polars' own arithmetic.
            self._steps = Steps(self._parsed, schema) if self._revision > 1 else None
            if self._steps and not self._steps.sees_one_row():
                raise ExpressionError(f"`{self.text}` looks at other rows, and an expression sees one at a time.")
            self.type = plain_type(self._compute(no_rows(self._schema)).type)
        except RecursionError:
            raise ExpressionError("the expression is nested too deeply. Compute its parts with `derive`.") from None
        except (pl.exceptions.PolarsError, pa.ArrowException) as error:
            raise ExpressionError(f"`{self.text}` cannot be computed: {_first_line(error)}.") from None
        self._pickle_binding(types, formats)
        return self.type

    def __call__(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> pa.Array:
        """Compute the expression. A row for which it fails, as in a cast, is rejected."""
        arrays = [columns[name].cast(self._schema.field(name).type) for name in self.columns]
        arrays += [self._numbers(name, columns[name], ledger) for name in self._formats]
        rows = pa.RecordBatch.from_arrays([*arrays, pa.nulls(len(ledger.kept))], [*self._schema.names, "__row"])
        values, failures = in_helper(_results, self._pickled, rows) if polars_hangs() else self._results(rows)
        ledger.reject(np.array(list(failures), np.int64), "expression failed", failures.__getitem__)
        return values

    def holds(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> np.ndarray:
        """Which rows meet the condition. As in SQL's `where`, null is not true."""
        values = self(columns, ledger)
        return to_numpy(values) & validity(values)

    def terms(self) -> list["Expression"]:
        """The parts of a bound condition that `and` joins, each bound. A row must meet them all."""
        from etl.rows.operations import NUMBER_SUFFIX, Steps, terms_of

        if polars_hangs():
            return [self]
        terms = []
        for parsed in terms_of(self._parsed):
            term, read = copy.copy(self), parsed.meta.root_names()
            term._formats = {name: found for name, found in self._formats.items() if name + NUMBER_SUFFIX in read}
            term._parsed, term.columns = parsed, [name for name in self.columns if name in (*read, *term._formats)]
            names = [*term.columns, *(name + NUMBER_SUFFIX for name in term._formats)]
            term._schema = pa.schema(map(self._schema.field, names))
            term._steps = Steps(parsed, _frame(no_rows(term._schema)).schema) if self._steps else None
            terms.append(term)
        return terms

    def is_monotonic(self) -> bool:
        from etl.rows.operations import is_monotonic

        return not polars_hangs() and is_monotonic(self._parsed)

    def _numbers(self, name: str, texts: pa.Array, ledger: Ledger) -> pa.Array:
        numbers, invalid = self._formats[name].read(texts)
        detail = f"`{name}` holds {self._formats[name]}"
        ledger.reject(invalid, "expression failed", lambda row: f"{detail}, not `{texts[row].as_py()[:80]}`")
        return numbers

    def _pickle_binding(self, types: Mapping[str, pa.DataType], formats: Mapping[Any, NumberFormat | None]) -> None:
        """What makes this expression again in another process. Polars' own objects cannot be used after a fork."""
        arguments = self.text, self.columns, self._revision
        self._pickled = pickle.dumps((arguments, {name: types[name] for name in self.columns}, formats))

    def _results(self, rows: pa.RecordBatch) -> tuple[pa.Array, dict[int, str]]:
        failures: dict[int, str] = {}
        return self._bisect(rows, 0, failures), failures

    def _bisect(self, rows: pa.RecordBatch, first: int, failures: dict[int, str]) -> pa.Array:
        """Compute the rows, halving them on an error until the failing ones are found."""
        import polars as pl

        try:
            return self._compute(rows).cast(self.type)
        except pl.exceptions.PolarsError as error:
            if len(rows) <= 1:
                failures[first] = f"{self.text}: {_first_line(error)}"
                return pa.nulls(len(rows), self.type)
        half = len(rows) // 2
        return pa.concat_arrays(
            [self._bisect(rows[:half], first, failures), self._bisect(rows[half:], first + half, failures)]
        )

    def _compute(self, rows: pa.RecordBatch) -> pa.Array:
        import polars as pl

        frame = _frame(rows)
        values = self._steps(frame) if self._steps else frame.with_columns(self._parsed.alias("__value"))["__value"]
        return values.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def column_tokens(text: str) -> list[str]:
    """The tokens of an expression that may name a column."""
    return [match[0].strip('"') for match in _TOKEN.finditer(text) if match.lastgroup]


# The next four run in the helper of a forked process.
def _columns(text: str, available: Sequence[str] | None, revision: int) -> list[str]:
    return Expression(text, available, revision).columns


@lru_cache(maxsize=1024)
def _bound(pickled: bytes) -> Expression:
    arguments, types, formats = pickle.loads(pickled)
    expression = Expression(*arguments)
    expression.bind(types, (lambda *asked: formats.get(asked)) if formats else None)
    return expression


def _binding(pickled: bytes) -> tuple[dict[str, NumberFormat], pa.Schema, pa.DataType]:
    expression = _bound(pickled)
    return expression._formats, expression._schema, expression.type


def _results(pickled: bytes, rows: pa.RecordBatch) -> tuple[pa.Array, dict[int, str]]:
    return _bound(pickled)._results(rows)


def _checked(text: str, available: Collection[str]) -> str:
    """Refuse unsafe or volatile SQL, and quote the column names that SQL would take for `table.column` or its own."""
    if len(text) > _MAX_CHARACTERS:
        raise ExpressionError(f"an expression may have {_MAX_CHARACTERS:,} characters.")
    tokens = list(_TOKEN.finditer(text))
    outline = " ".join("?" if token.lastgroup == "quoted" else token[0].lower() for token in tokens)
    escaped = any(token.lastgroup == "quoted" and re.search(r"\\.$", token[0], re.S) for token in tokens)
    prefixed = any(
        t.lastgroup == "quoted" and re.search(r"(?i)(^|\W)([benqrx]|nq|br|rb)$|&$", text[: t.start()]) for t in tokens
    )
    if _UNSAFE.search(outline) or escaped or prefixed:
        raise ExpressionError(f"`{text}` must be one plain expression, with closed quotes and no subquery or comment.")
    if _VOLATILE.search(outline):
        raise ExpressionError(f"`{text}` would not give one value for a row, the same in every build.")
    misread = {name for name in available if "." in name or name.lower() in _SQL_VARIABLES}
    return _TOKEN.sub(lambda t: f'"{t[0]}"' if t.lastgroup == "word" and t[0] in misread else t[0], text)


def _ends_in_alias(text: str) -> bool:
    """SQL takes the `k` of `price > 10k` for a name of the result. In parentheses it allows no such name."""
    import polars as pl

    try:
        pl.sql_expr(f"({text})")
    except pl.exceptions.PolarsError:
        return True
    return False


def _widened(kind: pa.DataType) -> pa.DataType:
    """Narrow integers become int64, since arithmetic on them would wrap around."""
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind


def _frame(rows: pa.RecordBatch) -> Any:
    import polars as pl

    return pl.DataFrame(rows) if rows.num_columns else pl.DataFrame(schema={"__row": pl.Null})


def _first_line(error: Exception) -> str:
    return re.sub(r" in column '(__step\d+|literal)'", "", str(error).partition("\n")[0]).rstrip(".")[:200]
