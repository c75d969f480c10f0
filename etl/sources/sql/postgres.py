"""PostgreSQL. The server converts each type that the driver would misread, and hashes the rows."""

from collections.abc import Iterable, Iterator
from copy import copy
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import require
from etl.options import OptionError
from etl.sources.copied.content import WORD
from etl.sources.copied.pieces import BATCH_BYTES
from etl.sources.sql.query import SORTED_COLUMNS, DatabaseError, Fetched, Query, Totals, run
from etl.storage.arrays import to_numpy

# By type, with `[]` for an array: how a column is selected. Any other becomes text, or a list of texts.
_AS_IT_IS = ("bool", "int2", "int4", "int8", "float4", "float8", "text", "varchar", "bytea", "time")
_TIMES = ("date", "timestamp", "timestamptz")
_SELECTED = {
    **{name + array: f"{{}}::{name}{array}" for name in _AS_IT_IS for array in ("", "[]")},
    **{name: f"nullif(nullif({{}}::{name}, 'infinity'), '-infinity')" for name in _TIMES},
    **{
        f"{name}[]": f"array_replace(array_replace({{}}::{name}[], 'infinity', null), '-infinity', null)"
        for name in _TIMES
    },
    "numeric": "nullif({}::numeric, 'NaN')::text",
    "numeric[]": "array_replace({}::numeric[], 'NaN', null)::text[]",
    "money": "{}::numeric::text",
    "interval": "case when isfinite({0}) then (extract(epoch from {0}) * 1000000)::int8 end",
    "oid": "{}::int8",
    "inet": "abbrev({})",
    "vector": "{}::float4[]",
    "halfvec": "{}::float4[]",
}
_DECIMALS = ("numeric", "numeric[]", "money")
_SORTABLE = (*_AS_IT_IS, *_TIMES, "numeric", "money", "interval", "uuid", "pg_lsn")
_HASH = "hashtextextended(t::text, 0)"
# The name of each type, seen through domains and arrays.
_TYPE_NAMES = """
with recursive found(given, id, suffix) as (
    select oid, oid, '' from pg_type where oid in ({})
    union all
    select given, coalesce(nullif(typbasetype, 0), typelem), suffix || case typbasetype when 0 then '[]' else '' end
    from found join pg_type on oid = id where typbasetype <> 0 or (typcategory = 'A' and typelem <> 0)
)
select given::int8, typname::text || suffix from found join pg_type on oid = id
where typbasetype = 0 and not (typcategory = 'A' and typelem <> 0)
"""


def connect(address: str) -> Any:
    driver = require("adbc_driver_postgresql.dbapi", "sql")
    try:
        connection = driver.connect(address, autocommit=True)
    except driver.Error as error:
        raise DatabaseError(str(error).partition("Failed to connect: ")[2].partition("\n")[0] or str(error)) from None
    # Hashes and cursors come from the text of values, so that must be exact. The time zone is the query's own affair.
    settings = ("datestyle = 'ISO'", "extra_float_digits = 3", "client_encoding = 'UTF8'", "jit = off")
    for statement in ("begin isolation level repeatable read read only", *(f"set local {s}" for s in settings)):
        list(run(connection, statement))
    return connection


class PostgresQuery(Query):
    def __init__(self, connection: Any, sql: str) -> None:
        super().__init__(connection, sql)
        listed = ", ".join(f"pg_typeof(c{number})::oid::int8" for number in range(len(self.names)))
        empty = f"(select * from {self.sql} as t limit 0) as t({self.aliases})"
        [ids] = self.values(f"select {listed} from (select) as one left join {empty} on true")
        names = dict(self.values(_TYPE_NAMES.format(", ".join(map(str, ids)))))
        self.kinds = [names[number] for number in ids]
        self._from = f"from {self.sql} as t({self.aliases})"

    def key(self, column: int) -> str:
        return f"t.c{column}" if self.kinds[column] in _SORTABLE else f"t.c{column}::text"

    def literal(self, cursor: str) -> str:
        return "E'" + cursor.replace("\\", "\\\\").replace("'", "''") + "'"

    def count(self) -> int:
        return self.values(f"select count(*) {self._from}")[0][0]

    def totals(self, bucket: str) -> dict[int, Totals]:
        found = self.values(f"select ({bucket})::int8, count(*), sum({_HASH})::text {self._from} group by 1")
        return {number: Totals(rows, int(total) % WORD) for number, rows, total in found}

    def sampled(self, rows: int) -> Query:
        sample = copy(self)
        sample._from = f"from (select * {self._from} order by {_HASH} limit {rows}) as t"
        return sample

    def fetch(self, bucket: str, where: str, cursor: int | None, limit: int | None = None) -> Iterator[Fetched]:
        count, arrays = len(self.names), [n for n, kind in enumerate(self.kinds) if kind.endswith("[]")]
        # The driver would flatten an array of several dimensions.
        nested = "".join(f"case when array_ndims(t.c{n}) > 1 then {n} end, " for n in arrays)
        extras = [_HASH, f"({bucket})::int8", "null::text" if cursor is None else f"t.c{cursor}::text"]
        keys = [self.key(n) for n in (cursor, *range(min(count, SORTED_COLUMNS))) if n is not None]
        end = f"order by {', '.join(keys)}, {count + 1}" if limit is None else f"limit {limit}"
        selected = ", ".join([*map(self._selected, range(count)), *extras, f"coalesce({nested}-1)"])
        options = {"adbc.postgresql.batch_size_hint_bytes": str(BATCH_BYTES)}
        for rows in self.run(f"select {selected} {self._from} where {where} {end}", options):
            *columns, hashes, buckets, cursors, matrices = rows.columns
            if (number := to_numpy(matrices).max(initial=-1)) >= 0:
                raise OptionError(
                    "sql",
                    f"`{self.names[number]}` holds an array of several dimensions. Select it as one list, with "
                    "`array(select unnest(x))`, or as `to_json(x)`.",
                )
            columns = [
                values.cast(pa.duration("us")) if kind == "interval" else values
                for values, kind in zip(columns, self.kinds, strict=True)
            ]
            batch = pa.RecordBatch.from_arrays(columns, self.names)
            yield Fetched(batch, to_numpy(hashes, np.uint64), to_numpy(buckets), cursors)

    def schema(self, batches: Iterable[pa.RecordBatch]) -> tuple[Iterator[pa.RecordBatch], list[pa.Field]]:
        """A decimal comes as text, and only the values tell how many digits it needs."""
        fields: list[pa.Field] = []

        def watched() -> Iterator[pa.RecordBatch]:
            digits = {n: np.zeros(2) for n, kind in enumerate(self.kinds) if kind in _DECIMALS}
            for rows in batches:
                fields[:] = rows.schema
                for number, most in digits.items():
                    values = rows.column(number)
                    np.maximum(most, _digits(values.flatten() if values.type.num_fields else values), out=most)
                    kind = _decimal_type(*most)
                    fields[number] = fields[number].with_type(pa.list_(kind) if values.type.num_fields else kind)
                yield rows

        return watched(), fields

    def _selected(self, column: int) -> str:
        kind = self.kinds[column]
        return _SELECTED.get(kind, "{}::text[]" if kind.endswith("[]") else "{}::text").format(f"t.c{column}")


def _digits(texts: pa.Array) -> tuple[float, float]:
    """The most digits before and after the point."""
    texts = pc.ascii_ltrim(texts.drop_null(), "-")
    if pc.any(pc.equal(texts, "Infinity")).as_py():
        return np.inf, 0
    lengths, points = to_numpy(pc.binary_length(texts)), to_numpy(pc.find_substring(texts, "."))
    whole = np.where(points < 0, lengths, points)
    return whole.max(initial=0), (lengths - whole - 1).max(initial=0)


def _decimal_type(whole: float, scale: float) -> pa.DataType:
    # There is room to grow, so that larger values do not change a column's type in a later build.
    precision = max(whole, 18) + scale
    if precision > 76:
        return pa.float64()
    return (pa.decimal128 if precision <= 38 else pa.decimal256)(int(precision), int(scale))
