"""Counting a task's records, and writing down the rejected ones."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.features.ledger import Ledger
from etl.pipeline.job import Job
from etl.sources.base import BadRecord
from etl.sources.units import POSITION_BITS, Chunk, split_origins
from etl.storage.arrays import to_arrow
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef, put

_SCHEMA = pa.schema(
    {"file": pa.string(), "row": pa.int64(), "reason": pa.string(), "detail": pa.string(), "unit": pa.string()}
)
_FILE_BYTES = 8 << 20


class Books(NamedTuple):
    accounts: Accounts
    rejected: tuple[FileRef, ...]
    examples: dict[str, str]
    """For each reason of rejection, where it first applied."""


class Bookkeeper:
    def __init__(self, job: Job, file_name: Callable[[int], str]) -> None:
        self._job, self._file_name = job, file_name
        self._read = self._kept = 0
        self._filtered, self._rejected, self._counters = Counter[str](), Counter[str](), Counter[str]()
        self._examples: dict[str, str] = {}
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._files: list[FileRef] = []

    def enter(self, chunk: Chunk, ledger: Ledger, *, final: bool = True) -> None:
        """Unless `final`, the kept records will be entered again."""
        kept = int(np.count_nonzero(ledger.kept))
        self._read += len(chunk.origins) + len(chunk.bad) - (0 if final else kept)
        self._kept += kept if final else 0
        self._filtered.update(ledger.filtered)
        self._counters.update(ledger.counters())
        self.reject_unparsed(chunk.bad)
        for rejection in ledger.rejections:
            self.reject(chunk.origins[rejection.rows], rejection.reason, rejection.details())

    def reject_unparsed(self, records: Sequence[tuple[int, BadRecord]]) -> None:
        """Records that the source could not parse, each with the number of its file."""
        for reason in dict.fromkeys(bad.reason for _, bad in records):
            own = [(number, bad) for number, bad in records if bad.reason == reason]
            origins = np.array([number << POSITION_BITS | bad.position for number, bad in own], np.uint64)
            self.reject(origins, reason, [bad.detail for _, bad in own])

    def reject(self, origins: np.ndarray, reason: str, details: list[str] | str) -> None:
        numbers, positions = split_origins(origins)
        positions, units = self._job.format.places(positions.astype(np.int64))
        distinct, inverse = np.unique(numbers, return_inverse=True)
        names = pa.array([self._file_name(number) for number in distinct.tolist()]).take(to_arrow(inverse))
        texts = pa.repeat(details, len(origins)) if isinstance(details, str) else pa.array(details, pa.string())
        columns = [names, to_arrow(positions), pa.repeat(reason, len(origins)), texts, pa.array(units, pa.string())]
        self._held.append(pa.RecordBatch.from_arrays(columns, schema=_SCHEMA))
        self._held_bytes += self._held[-1].nbytes
        self._rejected[reason] += len(origins)
        place = f"{names[0]}, {units[0]} {positions[0]}"
        self._examples.setdefault(reason, f"{place}: {texts[0]}" if str(texts[0]) else place)
        if self._held_bytes >= _FILE_BYTES:
            self._flush()

    def close(self) -> Books:
        self._flush()
        accounts = Accounts(
            read=self._read, kept=self._kept, filtered=self._filtered, rejected=self._rejected, counters=self._counters
        )
        return Books(accounts, tuple(self._files), self._examples)

    def _flush(self) -> None:
        if self._held:
            sink = pa.BufferOutputStream()
            pq.write_table(pa.Table.from_batches(self._held), sink)
            self._files.append(put(self._job.pending, "rejected/rows", ".parquet", sink.getvalue(), durable=False))
            self._held, self._held_bytes = [], 0


def total_books(parts: list[Books]) -> Books:
    examples = {reason: example for part in reversed(parts) for reason, example in part.examples.items()}
    return Books(
        Accounts.total(part.accounts for part in parts), tuple(ref for part in parts for ref in part.rejected), examples
    )
