"""SQLite. Any cell may have any type there, so a first scan finds the one that holds all of a column's values."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from etl.errors import DatasetError, require
from etl.options import OptionError
from etl.sources.copied.content import WORD
from etl.sources.copied.pieces import BATCH_BYTES
from etl.sources.sql.query import SORTED_COLUMNS, DatabaseError, Fetched, Query, Totals, run
from etl.storage.arrays import to_numpy
from etl.vocabulary.table import hashes_of

# By kind of column: how it is selected, and a value of that kind.
_KINDS = {
    "null": ("null", "0"),
    "integer": ("{}", "0"),
    "real": ("cast({} as real)", "0.5"),
    "text": ("cast({} as text)", "'a'"),
    "blob": ("cast({} as blob)", "x'00'"),
}
_LITERAL = re.compile(r"-?[\d.]+(e[+-]?\d+)?|'([^']|'')*'|X'[\dA-F]*'")
# As many rows as the widest would fill a batch with, within these bounds.
_FEWEST_ROWS, _MOST_ROWS = 16, 1 << 14
_COLUMNS_PER_SCAN = 500


def connect(path: str) -> Any:
    driver = require("adbc_driver_sqlite.dbapi", "sql")
    try:
        connection = driver.connect(f"{Path(path).as_uri()}?mode=ro", autocommit=True)
    except driver.Error as error:
        raise DatabaseError(str(error)) from None
    for statement in ("pragma busy_timeout = 60000", "begin"):
        list(run(connection, statement))
    return connection


class SqliteQuery(Query):
    def __init__(self, connection: Any, sql: str) -> None:
        super().__init__(connection, sql)
        # A table of this name would be hidden from the user's query.
        self._from = f"from (with etl_result_({self.aliases}) as {self.sql} select * from etl_result_) as t"
        columns, found = [f"t.c{number}" for number in range(len(self.names))], list[Any]()
        for start in range(0, len(columns), _COLUMNS_PER_SCAN):
            scans = ", ".join(map(_scan, columns[start : start + _COLUMNS_PER_SCAN]))
            [(self._count, *row)] = self.values(f"select count(*), {scans} {self._from}")
            found += row
        self.kinds = [_kind(*pair) for pair in zip(found[::3], found[1::3], strict=True)]
        widest = sum(16 + (length or 0) for length in found[2::3])
        self._options = {"adbc.sqlite.query.batch_rows": str(min(max(BATCH_BYTES // widest, _FEWEST_ROWS), _MOST_ROWS))}
        # Unlike `quote`, this goes on after a NUL.
        cells = [f"typeof({c}) || ifnull(length(cast({c} as blob)) || ':' || {c}, '')" for c in columns]
        self._row = f"cast({_joined(cells)} as blob)"

    def key(self, column: int) -> str:
        # The plus keeps a comparison from converting a value, which sorting would not.
        return f"+t.c{column} collate binary"

    def literal(self, cursor: str) -> str:
        if not _LITERAL.fullmatch(cursor):
            raise DatasetError("The dataset's list of the query's rows is damaged.")
        return cursor

    def count(self) -> int:
        return self._count

    def totals(self, bucket: str) -> dict[int, Totals]:
        """Hash the rows here, since SQLite has no hash function and runs in this process anyway."""
        totals: dict[int, Totals] = {}
        for rows in self._typed([bucket, self._row], ["0", "x'00'"], "limit -1"):
            buckets, hashes = to_numpy(rows.column(0)), hashes_of(rows.column(1))
            for number in np.unique(buckets).tolist():
                before, own = totals.get(number, Totals(0, 0)), hashes[buckets == number]
                totals[number] = Totals(before.rows + len(own), (before.digest + int(own.sum())) % WORD)
        return totals

    def fetch(self, bucket: str, where: str, cursor: int | None, limit: int | None = None) -> Iterator[Fetched]:
        count = len(self.names)
        selected = [_KINDS[kind][0].format(f"t.c{number}") for number, kind in enumerate(self.kinds)]
        selected += [self._row, bucket, "null" if cursor is None else f"nullif(quote(t.c{cursor}), 'NULL')"]
        examples = [*(_KINDS[kind][1] for kind in self.kinds), "x'00'", "0", "'a'"]
        numbers = [n for n in (cursor, *range(min(count, SORTED_COLUMNS))) if n is not None]
        keys = "".join(f"{self.key(number)} nulls last, " for number in numbers)
        # A subquery without a limit may lose its order.
        end = f"order by {keys}{count + 1} limit -1" if limit is None else f"limit {limit}"
        for rows in self._typed(selected, examples, f"where {where} {end}"):
            *columns, whole, buckets, cursors = rows.columns
            columns = [self._checked(values, number) for number, values in enumerate(columns)]
            yield Fetched(pa.RecordBatch.from_arrays(columns, self.names), hashes_of(whole), to_numpy(buckets), cursors)

    def schema(self, batches: Iterable[pa.RecordBatch]) -> tuple[Iterator[pa.RecordBatch], list[pa.Field]]:
        types = dict(zip(_KINDS, (pa.null(), pa.int64(), pa.float64(), pa.string(), pa.binary()), strict=True))
        return iter(batches), [pa.field(name, types[kind]) for name, kind in zip(self.names, self.kinds, strict=True)]

    def _typed(self, selected: list[str], examples: list[str], end: str) -> Iterator[pa.RecordBatch]:
        """The driver takes the types from its first batch, so a row of examples goes first."""
        sql = f"select {', '.join(examples)} union all select * from (select {', '.join(selected)} {self._from} {end})"
        for number, rows in enumerate(self.run(sql, self._options)):
            yield rows.slice(1) if number == 1 else rows

    def _checked(self, values: pa.Array, column: int) -> pa.Array:
        try:
            values.validate(full=True)
        except pa.ArrowInvalid:
            name = self.names[column]
            raise OptionError("sql", f"`{name}` holds text that is not UTF-8. Select `cast(x as blob)`.") from None
        return pa.nulls(len(values)) if self.kinds[column] == "null" else values


def _scan(column: str) -> str:
    """The rank of a column's widest type, whether it has an integer that no float holds, and its longest value."""
    ranks = " ".join(f"when '{kind}' then {rank}" for rank, kind in enumerate(_KINDS))
    is_large = f"typeof({column}) = 'integer' and {column} not between {-(2**53)} and {2**53}"
    return f"max(case typeof({column}) {ranks} end), max({is_large}), max(length(cast({column} as blob)))"


def _kind(rank: int | None, has_large_integers: int | None) -> str:
    kind = list(_KINDS)[rank or 0]
    return "text" if kind == "real" and has_large_integers else kind


def _joined(texts: Sequence[str]) -> str:
    """Joined in halves, since SQLite limits the depth of an expression."""
    half = len(texts) // 2
    return f"({_joined(texts[:half])} || {_joined(texts[half:])})" if half else texts[0]
