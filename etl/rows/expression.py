"""SQL expressions over one row, parsed and computed by Polars. No Python is evaluated, and no file is read."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import suggest
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.sources.schema import plain
from etl.version import REVISION

_TOKEN = re.compile(r"""(?P<quoted>'[^']*'|"[^"]*")|(?P<word>[^\W\d]\w*(?:\.[^\W\d]\w*)*)|\d[\w.]*|--|/\*|\S""")
# Polars opens the files of a subquery while it parses, so one must never reach it. With comments, other ways of
# quoting or an escaped quote, its idea of where a text ends could differ from the one here.
_UNSAFE = re.compile(r"(^| )(select|\( (with|values|table|from)|--|/\*|[`$;'\"\\#])( |$)")
_UNSTEADY = re.compile(r"(^| )((now|today|random|rand|unnest|columns) \(|current_(date|time|timestamp)( |$)|localtime)")
_LONGEST = 10_000


class ExpressionError(ValueError):
    """Whoever holds the spec adds the place."""


class Expression:
    def __init__(self, text: str, available: Sequence[str], revision: int = REVISION) -> None:
        import polars as pl

        self.text, self._revision = text, revision
        try:
            self._parsed = pl.sql_expr(_checked(text, set(available)))
            self.columns = list(dict.fromkeys(self._parsed.meta.root_names()))
        except pl.exceptions.PolarsError as error:
            raise ExpressionError(f"`{text}` is not an SQL expression: {_first_line(error)}.") from None
        for name in self.columns:
            if name not in available:
                hint = suggest(name, available)
                raise ExpressionError(f"there is no column `{name}`. {hint} Text goes in single quotes.")

    def bind(self, types: Mapping[str, pa.DataType]) -> pa.DataType:
        """Fix the types of its columns, and give that of its values."""
        import polars as pl

        from etl.rows.operations import Steps

        self._schema = pa.schema((name, _widened(types[name])) for name in self.columns)
        try:
            frame = _frame(no_rows(self._schema))
            # Polars also says no where a literal, such as the date 9999-12-31, is beyond the reach of nanoseconds.
            in_micros = frame.with_columns(pl.selectors.datetime("ns").dt.cast_time_unit("us"))
            if not self._parsed.meta.is_row_separable(schema=in_micros.schema):
                raise ExpressionError(f"`{self.text}` looks at other rows, and an expression sees one at a time.")
            # Datasets of revision 1 hold the results of Polars' own arithmetic.
            self._steps = Steps(self._parsed, frame.schema) if self._revision > 1 else None
            self.type = plain(self._computed(no_rows(self._schema)).type)
        except RecursionError:
            raise ExpressionError("the expression is nested too deeply. Compute its parts with `derive`.") from None
        except (pl.exceptions.PolarsError, pa.ArrowException) as error:
            raise ExpressionError(f"`{self.text}` cannot be computed: {_first_line(error)}.") from None
        return self.type

    def __call__(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> pa.Array:
        """A row for which it fails, as in a cast, is rejected."""
        arrays = [columns[field.name].cast(field.type) for field in self._schema]
        rows = pa.RecordBatch.from_arrays([*arrays, pa.nulls(len(ledger.kept))], [*self.columns, "__row"])
        failures: dict[int, str] = {}
        values = self._or_halves(rows, 0, failures)
        ledger.reject(np.array(list(failures), np.int64), "expression failed", failures.__getitem__)
        return values

    def holds(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> np.ndarray:
        """As in SQL's `where`, null is not true."""
        return self(columns, ledger).fill_null(False).to_numpy(zero_copy_only=False)

    def _or_halves(self, rows: pa.RecordBatch, first: int, failures: dict[int, str]) -> pa.Array:
        import polars as pl

        try:
            return self._computed(rows).cast(self.type)
        except pl.exceptions.PolarsError as error:
            if len(rows) <= 1:
                failures[first] = f"{self.text}: {_first_line(error)}"
                return pa.nulls(len(rows), self.type)
        half = len(rows) // 2
        return pa.concat_arrays(
            [self._or_halves(rows[:half], first, failures), self._or_halves(rows[half:], first + half, failures)]
        )

    def _computed(self, rows: pa.RecordBatch) -> pa.Array:
        import polars as pl

        frame = _frame(rows)
        values = self._steps(frame) if self._steps else frame.with_columns(self._parsed.alias("__value"))["__value"]
        return values.rechunk().to_arrow(compat_level=pl.CompatLevel.oldest())


def words_of(text: str) -> list[str]:
    """Whatever in an expression may be a column's name."""
    return [match[0].strip('"') for match in _TOKEN.finditer(text) if match.lastgroup]


def _checked(text: str, available: Collection[str]) -> str:
    """The text with its dotted column names quoted, which SQL would take for a table and its column."""
    if len(text) > _LONGEST:
        raise ExpressionError(f"an expression may have {_LONGEST:,} characters.")
    tokens = list(_TOKEN.finditer(text))
    outline = " ".join("?" if token.lastgroup == "quoted" else token[0].lower() for token in tokens)
    escaped = any(token.lastgroup == "quoted" and re.search(r"\\.$", token[0], re.S) for token in tokens)
    prefixed = any(
        t.lastgroup == "quoted" and re.search(r"(?i)(^|\W)([benqrx]|nq|br|rb)$|&$", text[: t.start()]) for t in tokens
    )
    if _UNSAFE.search(outline) or escaped or prefixed:
        raise ExpressionError(f"`{text}` must be one plain expression, with closed quotes and no subquery or comment.")
    if _UNSTEADY.search(outline):
        raise ExpressionError(f"`{text}` would not give one value for a row, the same in every build.")
    return _TOKEN.sub(
        lambda t: f'"{t[0]}"' if t.lastgroup == "word" and "." in t[0] and t[0] in available else t[0], text
    )


def _widened(kind: pa.DataType) -> pa.DataType:
    """Arithmetic on narrow integers would wrap around."""
    return pa.int64() if pa.types.is_integer(kind) and kind != pa.uint64() else kind


def _frame(rows: pa.RecordBatch) -> Any:
    import polars as pl

    return pl.DataFrame(rows) if rows.num_columns else pl.DataFrame(schema={"__row": pl.Null})


def _first_line(error: Exception) -> str:
    return re.sub(r" in column '(__step\d+|literal)'", "", str(error).partition("\n")[0]).rstrip(".")[:200]
