"""Counting a task's records, and writing down the rejected ones."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.features.ledger import Ledger
from etl.sources.base import BadRecord, Format
from etl.sources.units import POSITION_BITS, Chunk, Unit, split_origins
from etl.storage.arrays import to_arrow
from etl.storage.dropped import EXAMPLES_PER_REASON, Example, first_examples
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef, put
from etl.storage.store import Store

_SCHEMA = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "reason": pa.string(), "detail": pa.string(), "unit": pa.string()}
)
_FILE_BYTES = 8 << 20


class FileCounts(NamedTuple):
    read: int = 0
    rejected: int = 0
    first_rejection: str = ""

    def plus(self, later: "FileCounts") -> "FileCounts":
        first = self.first_rejection or later.first_rejection
        return FileCounts(self.read + later.read, self.rejected + later.rejected, first)


class RowAudit(NamedTuple):
    """What became of some records: their counts, the lists of the rejected ones, and both by file."""

    accounts: Accounts
    rejected: tuple[FileRef, ...]
    examples: dict[str, str]
    """For each reason of rejection, where it first applied."""
    files: dict[str, FileCounts]
    dropped: tuple[Example, ...] = ()
    """Some of the filtered records."""

    def followed_by(self, later: "RowAudit") -> "RowAudit":
        """A step's audit, with that of its rows. The records stay the source's, and lost rows become counters."""
        lost = later.accounts.filtered | later.accounts.rejected
        counters = later.accounts.counters | {f"derived rows left out: {why}": count for why, count in lost.items()}
        return total_audit([self, RowAudit(Accounts(stored=later.accounts.stored, counters=counters), (), {}, {})])


class RowAuditor:
    """Counts one task's records, and lists the rejected ones in the `pending` store."""

    def __init__(self, pending: Store, source: Format, file_name: Callable[[int], str]) -> None:
        self._pending, self._source, self._file_name = pending, source, file_name
        self._read = self._kept = 0
        self._filtered, self._rejected, self._counters = Counter[str](), Counter[str](), Counter[str]()
        self._matched, self._unmatched = Counter[str](), Counter[str]()
        self._examples: dict[str, str] = {}
        self._dropped: tuple[Example, ...] = ()
        self._by_file: dict[int, FileCounts] = {}
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._files: list[FileRef] = []

    def enter(self, chunk: Chunk, ledger: Ledger, *, final: bool = True) -> None:
        """Count a chunk's records. Unless `final`, the kept ones are entered again once the features have seen them."""
        kept = int(np.count_nonzero(ledger.kept))
        self._read += chunk.records - (0 if final else kept)
        self._kept += kept if final else 0
        if not final:
            self._count_read(chunk)
        for reason, origins in chunk.filtered:
            wanted = origins[: max(0, EXAMPLES_PER_REASON - self._filtered[reason])]
            examples = (Example(reason=reason, place=self._place(origin)) for origin in wanted)
            self._dropped = first_examples([*self._dropped, *examples])
            self._filtered[reason] += len(origins)
        self._note_examples(chunk, ledger)
        self._filtered.update(ledger.filtered)
        self._counters.update(ledger.counters())
        for join, (matched, unmatched) in ledger.matches.items():
            self._matched[join] += matched
            self._unmatched[join] += unmatched
        self.reject_unparsed(chunk.bad)
        for rejection in ledger.rejections:
            self.reject(chunk.origins[rejection.rows], rejection.reason, rejection.details())

    def enter_whole(self, chunk: Chunk, ledger: Ledger) -> None:
        """Count the records of a chunk that no feature will see, such as one of a joined table."""
        self._count_read(chunk)
        self.enter(chunk, ledger)

    def enter_skipped(self, unit: Unit) -> None:
        """Count the records of the unit's files that a filter rules out. Of units that share files, the first does."""
        for span in unit.ranges if not unit.share else ():
            if span.skipped and span.skipped.rows is None:
                self._counters["skipped files whose records are not counted"] += 1
            elif span.skipped and span.skipped.rows:
                self._read += span.skipped.rows
                self._filtered[span.skipped.reason] += span.skipped.rows

    def count_in_file(self, number: int, counts: FileCounts) -> None:
        self._by_file[number] = self._by_file.get(number, FileCounts()).plus(counts)

    def _note_examples(self, chunk: Chunk, ledger: Ledger) -> None:
        for reason, rows in ledger.filtered_rows:
            wanted = rows[: max(0, EXAMPLES_PER_REASON - self._filtered[reason])].tolist()
            for row in sorted({*wanted, *(row for row in ledger.cluster_rows if row in rows)}):
                example = Example(
                    reason=reason,
                    place=self._place(chunk.origins[row]),
                    text=ledger.text_of(row),
                    survivor=ledger.survivor_of(row),
                    of_cluster=row in ledger.cluster_rows,
                )
                self._dropped = first_examples([*self._dropped, example])

    def _place(self, origin: np.uint64) -> str:
        [number], positions = split_origins(np.array([origin]))
        [position], [unit] = self._source.places(positions.astype(np.int64))
        return f"{self._file_name(number)}, {unit} {position}"

    def _count_read(self, chunk: Chunk) -> None:
        read, origins, start = Counter(number for number, _ in chunk.bad), chunk.origins, 0
        for _, filtered in chunk.filtered:
            numbers, counts = np.unique(split_origins(filtered)[0], return_counts=True)
            read.update(dict(zip(numbers.tolist(), counts.tolist(), strict=True)))
        # File numbers rise, so each file's records are found by one search.
        while start < len(origins):
            number = int(origins[start]) >> POSITION_BITS
            stop = int(origins.searchsorted(np.uint64((number + 1) << POSITION_BITS)))
            read[number], start = read[number] + stop - start, stop
        for number, count in read.items():
            self.count_in_file(number, FileCounts(count))

    def reject_unparsed(self, records: Sequence[tuple[int, BadRecord]]) -> None:
        """Reject records that the source could not parse, each with the number of its file."""
        for reason in dict.fromkeys(bad.reason for _, bad in records):
            alike = [(number, bad) for number, bad in records if bad.reason == reason]
            origins = np.array([number << POSITION_BITS | bad.position for number, bad in alike], np.uint64)
            self.reject(origins, reason, [bad.detail for _, bad in alike])

    def reject(self, origins: np.ndarray, reason: str, details: list[str] | str) -> None:
        numbers, positions = split_origins(origins)
        positions, units = self._source.places(positions.astype(np.int64))
        distinct, firsts, inverse, counts = np.unique(
            numbers, return_index=True, return_inverse=True, return_counts=True
        )
        names = pa.array([self._file_name(number) for number in distinct.tolist()]).take(to_arrow(inverse))
        texts = pa.repeat(details, len(origins)) if isinstance(details, str) else pa.array(details, pa.string())
        columns = [names, to_arrow(positions), pa.repeat(reason, len(origins)), texts, pa.array(units, pa.string())]
        self._held.append(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA))
        self._held_bytes += self._held[-1].nbytes
        self._rejected[reason] += len(origins)
        place = f"{names[0]}, {units[0]} {positions[0]}"
        self._examples.setdefault(reason, f"{place}: {texts[0]}" if str(texts[0]) else place)
        for number, row, count in zip(distinct.tolist(), firsts.tolist(), counts.tolist(), strict=True):
            first = f"{units[row]} {positions[row]}, {reason}" + (f": {texts[row]}" if str(texts[row]) else "")
            self.count_in_file(number, FileCounts(0, count, first))
        if self._held_bytes >= _FILE_BYTES:
            self._flush()

    def close(self) -> RowAudit:
        self._flush()
        accounts = Accounts(
            read=self._read,
            kept=self._kept,
            filtered=self._filtered,
            rejected=self._rejected,
            counters=self._counters,
            matched=self._matched,
            unmatched=self._unmatched,
        )
        # A clip is a file of one record, and there may be millions.
        files = {self._file_name(number): counts for number, counts in self._by_file.items() if counts.read != 1}
        return RowAudit(accounts, tuple(self._files), self._examples, files, self._dropped)

    def _flush(self) -> None:
        if self._held:
            sink = pa.BufferOutputStream()
            pq.write_table(pa.Table.from_batches(self._held), sink)
            self._files.append(put(self._pending, "rejected/rows", ".parquet", sink.getvalue(), durable=False))
            self._held, self._held_bytes = [], 0


def total_audit(parts: list[RowAudit]) -> RowAudit:
    examples = {reason: example for part in reversed(parts) for reason, example in part.examples.items()}
    files: dict[str, FileCounts] = {}
    for name, counts in (pair for part in parts for pair in part.files.items()):
        files[name] = files[name].plus(counts) if name in files else counts
    rejected = tuple(ref for part in parts for ref in part.rejected)
    dropped = first_examples(example for part in parts for example in part.dropped)
    return RowAudit(Accounts.total(part.accounts for part in parts), rejected, examples, files, dropped)


def by_source(parts: Iterable[tuple[str, RowAudit]]) -> dict[str, RowAudit]:
    """The total of each of a spec's `sources`, from audits with their names. Those without a name are left out."""
    audits: dict[str, list[RowAudit]] = {}
    for name, audit in parts:
        audits.setdefault(name, []).append(audit)
    return {name: total_audit(own) for name, own in audits.items() if name}
