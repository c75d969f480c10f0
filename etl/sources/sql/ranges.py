"""Copy a query's result, range by range of its cursor, fetching only the ranges that an earlier copy lacks.

The cursor is never trusted to tell what is new. The database counts and hashes the rows of each earlier range, in the
transaction that fetches, so a row that was committed late, changed or deleted shows as a range that differs.
Without a cursor all rows are in one range, as the rows with a null cursor otherwise are.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from etl.sources.copied.content import WORD, row_sizes
from etl.sources.copied.format import Copied
from etl.sources.copied.pieces import PIECE_BYTES, SAMPLE_BYTES, SAMPLE_ROWS, thinned, write_pieces
from etl.sources.sql.query import Fetched, Query, Totals
from etl.storage.copies import CopiedRows, Copy
from etl.storage.records import schema_to_text
from etl.storage.store import Store, checksum

# The bucket of the rows that have no cursor. Those of earlier ranges count from 0, and new rows come after them.
_NULL = -1
_FIRST_ROWS = 8


@dataclass(frozen=True)
class Ranges:
    query: Query
    cursor: int | None
    known: Sequence[Copy]
    """Earlier copies. The first that has the query's columns is built on."""
    has_pieces: Callable[[CopiedRows], bool]

    @cached_property
    def layout(self) -> str:
        return checksum(repr([self.query.names, self.query.kinds, self.cursor]).encode())

    def copy(self, store: Store, save: Callable[[Copy], None]) -> tuple[Copy, int]:
        """The copy, and how many rows were fetched for it. `save` gets it as it grows, for a rerun to build on."""
        totals = self.query.totals(self._bucket) if any(map(self.has_pieces, self._earlier.values())) else None
        ranges = {n: rows for n, rows in self._earlier.items() if self._is_kept(n, totals or {})}
        due, fetched = sorted((totals or {}).keys() - ranges.keys()), 0
        if due or not ranges:
            batches = self.query.fetch(self._bucket, self._where(due) if ranges else "true", self.cursor)
            for number, members in groupby(self._numbered(batches), lambda pair: pair[0]):
                ranges[number] = self._written(number, (batch for _, batch in members), store)
                fetched += ranges[number].rows
                save(self._ordered(self._earlier | ranges))
        return self._ordered(ranges or {_NULL: self._sampled(_NULL, Totals(0, 0), 0).rows}), fetched

    def sample(self, *, compared: bool) -> list[Copied]:
        """The ranges that `copy` would give, with a few rows of each that it would fetch. New rows are one range.

        They are hashed only if they are to be `compared` with a version.
        """
        if self._earlier or compared:
            totals = self.query.totals(self._bucket) or {_NULL: Totals(0, 0)}
        else:
            totals = {_NULL if self.cursor is None else 0: Totals(self.query.count(), 0)}
        limit = max(1, SAMPLE_ROWS // max(1, sum(not self._is_kept(number, totals) for number in totals)))
        return [
            Copied(self._earlier[n]) if self._is_kept(n, totals) else self._sampled(n, totals[n], limit)
            for n in sorted(totals, key=_place)
        ]

    def head(self) -> Copied:
        """The first rows that the database finds, without counting the rest."""
        return self._sampled(_NULL, Totals(0, 0), SAMPLE_ROWS)

    @cached_property
    def _earlier(self) -> dict[int, CopiedRows]:
        ranges = next((copy.ranges for copy in self.known if copy.layout == self.layout), ())
        return {_NULL if rows.first is None else number: rows for number, rows in enumerate(ranges)}

    @cached_property
    def _bounded(self) -> list[CopiedRows]:
        return [rows for number, rows in self._earlier.items() if number != _NULL]

    @cached_property
    def _bucket(self) -> str:
        """The expression for a row's bucket. A range reaches up to the next one's first value."""
        if self.cursor is None:
            return f"0 + {_NULL}"
        key, count = self.query.key(self.cursor), len(self._bounded)

        def search(low: int, high: int) -> str:
            if low == high:
                return str(low)
            middle = (low + high + 1) // 2
            return f"case when {self._from(middle)} then {search(middle, high)} else {search(low, middle - 1)} end"

        return f"case when {key} is null then {_NULL} else {search(0, count)} end"

    def _from(self, bucket: int) -> str:
        """The condition that a row is in this bucket, which is not the first, or in a later one."""
        assert self.cursor is not None
        key, literal = self.query.key(self.cursor), self.query.literal
        if bucket == len(self._bounded):
            return f"{key} > {literal(str(self._bounded[-1].last))}"
        return f"{key} >= {literal(str(self._bounded[bucket].first))}"

    def _where(self, buckets: list[int]) -> str:
        if self.cursor is None or not self._earlier:
            return "true"
        # The bound adds nothing, but lets the database use an index.
        bound = f"{self._from(buckets[0])} and " if buckets[0] > 0 else ""
        return f"{bound}{self._bucket} in ({', '.join(map(str, buckets))})"

    def _is_kept(self, number: int, totals: dict[int, Totals]) -> bool:
        rows = self._earlier.get(number)
        return rows is not None and totals.get(number) == (rows.rows, rows.digest) and self.has_pieces(rows)

    def _numbered(self, batches: Iterable[Fetched]) -> Iterator[tuple[int, Fetched]]:
        """The rows by range. New rows start another once one is full, where the cursor changes."""
        new = number = len(self._bounded)
        size_bytes, last = 0, None
        for batch in (batch for batch in batches if len(batch.rows)):
            edges = [0, *(np.flatnonzero(np.diff(batch.buckets)) + 1).tolist(), len(batch.rows)]
            for part in (batch.slice(start, stop) for start, stop in pairwise(edges)):
                if part.buckets[0] != new:
                    yield int(part.buckets[0]), part
                    continue
                cursors, sizes = part.cursors.to_numpy(zero_copy_only=False), row_sizes(part.rows)
                changes, last = cursors != np.append(np.array([last], object), cursors[:-1]), cursors[-1]
                while len(cuts := np.flatnonzero(changes & (size_bytes + np.cumsum(sizes) - sizes >= PIECE_BYTES))):
                    if cut := int(cuts[0]):
                        yield number, part.slice(0, cut)
                    part, sizes, changes = part.slice(cut, len(sizes)), sizes[cut:], changes[cut:]
                    number, size_bytes = number + 1, 0
                yield number, part
                size_bytes += int(sizes.sum())

    def _written(self, number: int, batches: Iterable[Fetched], store: Store) -> CopiedRows:
        digest, ends = 0, list[str | None]()

        def rows() -> Iterator[pa.RecordBatch]:
            nonlocal digest
            for batch in batches:
                digest = (digest + int(batch.hashes.sum())) % WORD
                ends[:] = ends[0] if ends else batch.cursors[0].as_py(), batch.cursors[-1].as_py()
                yield batch.rows

        watched, fields = self.query.schema(rows())
        pieces = write_pieces(watched, store)
        count, size_bytes = map(sum, zip(*(group for piece in pieces for group in piece.groups), strict=True))
        return CopiedRows(
            name=self._name(number),
            rows=count,
            digest=digest,
            size_bytes=size_bytes,
            columns=schema_to_text(pa.schema(fields)),
            pieces=pieces,
            first=ends[0],
            last=ends[1],
        )

    def _sampled(self, number: int, totals: Totals, limit: int) -> Copied:
        def first(count: int) -> tuple[list[pa.RecordBatch], list[pa.Field]]:
            batches = self.query.fetch(self._bucket, self._where([number]), self.cursor, count)
            watched, fields = self.query.schema(batch.rows for batch in batches)
            return thinned(watched, max(limit, _FIRST_ROWS) / SAMPLE_ROWS), fields

        # A few rows tell how many fit in the sample.
        sample, fields = first(min(limit, _FIRST_ROWS))
        if limit > _FIRST_ROWS == sum(map(len, sample)):
            row_bytes = sum(rows.nbytes for rows in sample) // _FIRST_ROWS + 1
            sample, fields = first(max(1, min(limit, limit * SAMPLE_BYTES // SAMPLE_ROWS // row_bytes)))
        size_bytes = sum(int(row_sizes(rows).sum()) for rows in sample) * totals.rows // max(1, sum(map(len, sample)))
        if (before := self._earlier.get(number)) and totals == (before.rows, before.digest):
            size_bytes = before.size_bytes
        columns = schema_to_text(pa.schema(fields))
        return Copied(
            CopiedRows(name=self._name(number), size_bytes=size_bytes, columns=columns, **totals._asdict()), sample
        )

    def _name(self, number: int) -> str:
        if number == _NULL:
            return "" if self.cursor is None else "null"
        if number < len(self._bounded):
            return self._bounded[number].name
        return f"{max((int(rows.name) for rows in self._bounded), default=0) + 1 + number - len(self._bounded):06}"

    def _ordered(self, ranges: dict[int, CopiedRows]) -> Copy:
        return Copy(layout=self.layout, ranges=tuple(ranges[number] for number in sorted(ranges, key=_place)))


def _place(bucket: int) -> tuple[bool, int]:
    return bucket == _NULL, bucket
