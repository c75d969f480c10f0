"""What each kind of database implements: a connection in one read-only transaction, and a query on it.

The user's query is wrapped in ours, in which its columns are `t.c0`, `t.c1` and so on, whatever their names.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from etl.errors import listed
from etl.options import OptionError

# Rows are sorted by the cursor, by so many of their first columns, and then by all that they hold.
SORTED_COLUMNS = 4

_END = re.compile(r";(?:[\s;]|--[^\n']*(?:\n|$)|/\*[^']*?\*/)*$")


class DatabaseError(Exception):
    """The database could not be reached, or gave up. The message is the driver's, and may quote a secret."""


class Totals(NamedTuple):
    rows: int
    digest: int
    """The sum of the rows' hashes, modulo 2**64."""


class Fetched(NamedTuple):
    rows: pa.RecordBatch
    hashes: np.ndarray
    buckets: np.ndarray
    cursors: pa.Array
    """As text that `Query.literal` takes."""

    def slice(self, start: int, stop: int) -> "Fetched":
        return Fetched(*(values[start:stop] for values in self))


class Query(ABC):
    def __init__(self, connection: Any, sql: str) -> None:
        self.connection = connection
        # The line break ends a comment.
        self.sql = f"({_END.sub('', sql)}\n)"
        self.names: list[str] = next(self.run(f"select * from {self.sql} as t limit 0")).schema.names
        if twice := sorted({name for name in self.names if self.names.count(name) > 1}):
            raise OptionError("sql", f"the result has two columns named {listed(twice)}. Rename one with `as`.")
        self.aliases = ", ".join(f"c{number}" for number in range(len(self.names)))
        self.kinds: list[str] = []
        """Each column's type, in the database's words."""

    @abstractmethod
    def key(self, column: int) -> str:
        """The expression by which a column is sorted and compared."""

    @abstractmethod
    def literal(self, cursor: str) -> str:
        """A value of the cursor, for a condition."""

    @abstractmethod
    def count(self) -> int:
        """How many rows the result has."""

    @abstractmethod
    def totals(self, bucket: str) -> dict[int, Totals]:
        """Count and hash the rows for each value of the expression `bucket`. No row leaves the database."""

    @abstractmethod
    def fetch(self, bucket: str, where: str, cursor: int | None, limit: int | None = None) -> Iterator[Fetched]:
        """Stream the rows in an order that only their values decide, or with a `limit`, whichever come first."""

    @abstractmethod
    def schema(self, batches: Iterable[pa.RecordBatch]) -> tuple[Iterator[pa.RecordBatch], "list[pa.Field]"]:
        """The same batches, and the fields that their columns are to be cast to, once all have been taken."""

    def sampled(self, rows: int) -> "Query":
        """The query for a sample of at least so many rows, which their values choose."""
        return self

    def run(self, sql: str, options: Mapping[str, str] | None = None) -> Iterator[pa.RecordBatch]:
        """Stream a statement's rows, after an empty batch that has their schema."""
        return run(self.connection, sql, options)

    def values(self, sql: str) -> list[tuple[Any, ...]]:
        return [row for rows in self.run(sql) for row in zip(*(c.to_pylist() for c in rows.columns), strict=True)]


def run(connection: Any, sql: str, options: Mapping[str, str] | None = None) -> Iterator[pa.RecordBatch]:
    from adbc_driver_manager import Error

    try:
        with connection.cursor(adbc_stmt_kwargs=dict(options or {})) as cursor:
            cursor.execute(sql)
            reader = cursor.fetch_record_batch()
            yield pa.RecordBatch.from_arrays([pa.nulls(0, kind) for kind in reader.schema.types], reader.schema.names)
            yield from reader
    except (Error, OSError, pa.ArrowException) as error:
        # The further lines quote our statement.
        text = re.sub(r"(?s)^.*?(ERROR: +|Failed to (prepare|step) query: )|\n.*", "", str(error)).rstrip(".")
        # Not every error has an SQLSTATE. A lost connection or a cancelled statement may pass, so a flow retries it.
        if re.search(r"\bERROR: +(?!cancel)|\[SQLite] Failed to prepare query: (?!database is locked)", str(error)):
            raise OptionError("sql", f"the database says: {text}.") from None
        raise DatabaseError(text) from None
