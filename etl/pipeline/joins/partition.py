"""Join one partition of the exchange: a few megabytes of the tables at a time, and the source's rows of those keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa

from etl.errors import BudgetError
from etl.joins.index import Ranges, TableIndex
from etl.joins.links import KEY, PLACE, TIME, Link, TableKey
from etl.options import format_size
from etl.pipeline.cluster.reporting import report
from etl.pipeline.joins.attach import index_of
from etl.pipeline.joins.busy import BusyKey, busy_keys
from etl.pipeline.joins.plan import link_groups
from etl.pipeline.joins.work import JoinWork
from etl.shuffle.merge import WordRange
from etl.shuffle.ranges import RangeReader
from etl.shuffle.runs import Run, staged_rows
from etl.storage.arrays import to_numpy

# Shares of a task's memory: for the table rows that are joined at a time, for those of one key beyond which it is cut
# by time, and for the results that wait to be sorted. Rows are copied about three times on their way.
_BATCH_SHARE, _KEY_SHARE, _RESULT_SHARE = 1 / 16, 1 / 8, 0.45
# More rows at a time would no longer fit the processor's cache.
_BATCH_BYTES = 16 << 20
# Larger pages of results would save no more time.
_LARGEST_PAGE_BYTES = 1 << 20

Tables = Mapping[TableKey, TableIndex | BusyKey]


def join_partition(
    work: JoinWork, names: Sequence[str], source: list[Run], tables: Mapping[TableKey, list[Run]], words: WordRange
) -> list[Run]:
    """The results of the links `names` for the source's rows in this range of hashes, sorted by the rows' places."""
    context, links = work.context, [link for link in work.joins.links if link.name in names]
    batch_bytes = min(_BATCH_BYTES, int(_BATCH_SHARE * context.task_bytes))
    by_table = {key: [link for link in links if link.theirs == key] for key in tables}
    ours, theirs = (
        RangeReader(context, source, words),
        {key: RangeReader(context, tables[key], words) for key in tables},
    )
    results = _Results(work, links, batch_bytes, sum(run.total_rows for run in source))

    def join(held: Mapping[TableKey, list[pa.RecordBatch]], word: int) -> None:
        indexes = {key: index_of(work, key, by_table[key], batches) for key, batches in held.items()}
        results.add(ours.through(word), indexes)

    for word in _cuts(theirs.values(), words, batch_bytes):
        held = {key: list(reader.through(word - 1)) for key, reader in theirs.items()}
        # Only the last word can have more rows than the pages that end before it allow.
        streams = {key: reader.through(word) for key, reader in theirs.items()}
        last, fits = _first_batches(streams, int(_KEY_SHARE * context.task_bytes))
        if fits:
            for key, batches in held.items():
                batches += last.pop(key)
            join(held, word)
        else:
            join(held, word - 1)
            rest = {key: chain(_emptied(last[key]), streams[key]) for key in streams}
            for rows, blocks in busy_keys(work, by_table, ours.through(word), rest):
                results.add(rows, blocks)
    return results.close()


def results_share(work: JoinWork) -> float:
    """For `premerge` of one exchange's results. A merge needs about three pages for each that a reader holds."""
    return 1.2 / max(2, len(link_groups(work.joins)))


def _cuts(readers: Iterable[RangeReader], words: WordRange, batch_bytes: int) -> list[int]:
    """Words that divide the tables' pages into batches."""
    pages = np.concatenate([reader.pages for reader in readers])
    pages = pages[np.argsort(pages["last"])]
    batches = np.cumsum(pages["loaded_bytes"]) // max(1, batch_bytes)
    ends = pages["last"][np.flatnonzero(np.diff(batches, prepend=0))].tolist()
    return sorted({*(word for word in ends if word < words.last), words.last})


def _first_batches(
    streams: Mapping[TableKey, Iterator[pa.RecordBatch]], room_bytes: int
) -> tuple[dict[TableKey, list[pa.RecordBatch]], bool]:
    """Read the streams until the room is full, and tell whether that was all."""
    taken: dict[TableKey, list[pa.RecordBatch]] = {key: [] for key in streams}
    for key, stream in streams.items():
        for rows in stream:
            taken[key].append(rows)
            if (room_bytes := room_bytes - rows.nbytes) < 0:
                return taken, False
    return taken, True


def _emptied(batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    while batches:
        yield batches.pop(0)


class _Results:
    """Computes the links' columns for rows of the source, and stages them."""

    def __init__(self, work: JoinWork, links: Sequence[Link], batch_bytes: int, all_rows: int) -> None:
        self._links, self._batch_bytes = links, batch_bytes
        # A run's pages grow with its share of the rows, for as long as no runs would have to be merged.
        self._page_bytes, self._held_rows = work.page_bytes, 0
        self._page_bytes_per_row = results_share(work) * work.context.task_bytes / 4 / max(1, all_rows)
        self._row_limit = max(batch_bytes, int(_KEY_SHARE * work.context.task_bytes))
        # Finding a row's ranges takes some ten words a link.
        self._batch_rows = max(1, batch_bytes // (32 + 16 * len(links)))
        self._writer, self._runs = work.writer(_RESULT_SHARE), list[Run]()

    def add(self, batches: Iterable[pa.RecordBatch], tables: Tables) -> None:
        held, count = [], 0
        for rows in batches:
            held.append(rows)
            if (count := count + rows.num_rows) >= self._batch_rows:
                self._join(pa.concat_batches(held), tables)
                held, count = [], 0
        if count:
            self._join(pa.concat_batches(held), tables)

    def close(self) -> list[Run]:
        if self._writer:
            self._flush()
        return self._runs

    def _flush(self) -> None:
        grown = min(_LARGEST_PAGE_BYTES, int(self._held_rows * self._page_bytes_per_row))
        self._runs.append(self._writer.flush(page_size=self._page_bytes and max(self._page_bytes, grown)))
        self._held_rows = 0

    def _join(self, rows: pa.RecordBatch, tables: Tables) -> None:
        times = to_numpy(rows.column(TIME)) if TIME in rows.schema.names else None
        found: dict[str, Ranges] = {}
        for table in tables.values():
            found |= table.find(rows.column(KEY), times, self._links[0].ours)
        places = to_numpy(rows.column(PLACE))
        for part in self._parts(found, tables, len(places)):
            ranges, columns = (
                {name: Ranges(lo[part], hi[part]) for name, (lo, hi) in found.items()},
                dict[str, pa.Array](),
            )
            for table in tables.values():
                columns |= table.results(ranges)
            self._writer.add(staged_rows(columns, places[part]))
            self._held_rows += part.stop - part.start
            if self._writer.is_full():
                self._flush()
        report(0)

    def _parts(self, found: Mapping[str, Ranges], tables: Tables, count: int) -> Iterator[slice]:
        """Cut the rows so that the results of each part are about as large as a batch."""
        sizes = np.zeros(count, np.int64)
        for link in self._links:
            for field, function, value in link.outputs:
                item_bytes = tables[link.theirs].value_bytes(link, value) if value else 8
                if function != "list":
                    sizes += item_bytes if function in ("first", "last", "min", "max") else 8
                    continue
                # Gathering a list takes an index for each item.
                lengths = found[link.name].hi - found[link.name].lo
                if (longest := int(lengths.max())) * item_bytes > self._row_limit:
                    raise BudgetError(
                        f"The list `{field.name}` has {longest:,} items in one row, about "
                        f"{format_size(longest * item_bytes)}. Set `last` in its `aggregate`, or raise --memory."
                    )
                sizes += lengths * (item_bytes + 8)
        ends = [0, *(1 + np.flatnonzero(np.diff(np.cumsum(sizes) // max(1, 2 * self._batch_bytes)))).tolist(), count]
        return map(slice, ends[:-1], ends[1:])
