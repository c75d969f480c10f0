"""Write a stream of rows as Parquet files, or keep a sample of it, in bounded memory."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.sources.copied.content import row_sizes
from etl.storage.arrays import to_arrow
from etl.storage.copies import Piece
from etl.storage.draft import Draft
from etl.storage.store import Store

FOLDER = "inputs"
BATCH_BYTES, GROUP_BYTES, PIECE_BYTES = 2 << 20, 8 << 20, 64 << 20
SAMPLE_ROWS, SAMPLE_BYTES = 32_000, 16 << 20


def write_pieces(batches: Iterable[pa.RecordBatch], store: Store) -> tuple[Piece, ...]:
    """Equal rows give equal files, however they are cut into batches. Each file is named by its checksum."""
    waiting, further = _groups(batches), PIECE_BYTES // GROUP_BYTES - 1
    return tuple(write_groups(chain([first], islice(waiting, further)), store) for first in waiting)


def write_groups(groups: Iterator[tuple[pa.RecordBatch | pa.Table, int]], store: Store) -> Piece:
    """One file of these row groups, each of which comes with its size."""
    first = next(groups)
    with store.draft(FOLDER) as draft:
        with pq.ParquetWriter(_Sink(draft), first[0].schema, write_page_checksum=True) as writer:
            written = [_write(writer, *first), *(_write(writer, *group) for group in groups)]
        draft.publish(path := f"{FOLDER}/rows-{draft.checksum}.parquet")
    return Piece(path=path, size_bytes=draft.size_bytes, checksum=draft.checksum, groups=tuple(written))


def thinned(batches: Iterable[pa.RecordBatch], share: float = 1) -> list[pa.RecordBatch]:
    """Rows from all over the stream, in their order. `share` is how much of a whole sample they may be."""
    kept: list[tuple[pa.RecordBatch, np.ndarray]] = []
    random, chance, rows_kept, size_bytes = np.random.default_rng(0), 1.0, 0, 0

    def picked(rows: pa.RecordBatch, draws: np.ndarray) -> tuple[pa.RecordBatch, np.ndarray]:
        return rows.take(to_arrow(chosen := np.flatnonzero(draws < chance))), draws[chosen]

    for rows in batches:
        kept.append(picked(rows, random.random(len(rows))))
        rows_kept, size_bytes = rows_kept + len(kept[-1][0]), size_bytes + kept[-1][0].nbytes
        while rows_kept > 4 and (rows_kept > share * SAMPLE_ROWS or size_bytes > share * SAMPLE_BYTES):
            chance *= 0.8
            kept = [picked(*pair) for pair in kept if len(pair[0])]
            rows_kept, size_bytes = sum(len(rows) for rows, _ in kept), sum(rows.nbytes for rows, _ in kept)
    return [rows for rows, _ in kept if len(rows)]


def _groups(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[pa.RecordBatch, int]]:
    """Row groups, each with its size."""
    held: list[pa.RecordBatch] = []
    size_bytes = 0
    for rows in batches:
        sizes = row_sizes(rows)
        while len(sizes):
            count = min(int(np.cumsum(sizes).searchsorted(GROUP_BYTES - size_bytes)) + 1, len(sizes))
            held.append(rows.slice(0, count))
            size_bytes += int(sizes[:count].sum())
            rows, sizes = rows.slice(count), sizes[count:]
            if size_bytes >= GROUP_BYTES:
                yield pa.concat_batches(held), size_bytes
                held, size_bytes = [], 0
    if held:
        yield pa.concat_batches(held), size_bytes


def _write(writer: pq.ParquetWriter, rows: pa.RecordBatch | pa.Table, size_bytes: int) -> tuple[int, int]:
    writer.write(rows, len(rows))
    return len(rows), size_bytes


class _Sink(io.RawIOBase):
    def __init__(self, draft: Draft) -> None:
        self._draft = draft

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._draft.write(data)
        return len(data)
