"""A batch, and the loop that builds one rank's batches from the steps of an epoch."""

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from etl.reader.catalog import Catalog
from etl.reader.collate import gather
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Step, Steps
from etl.reader.fetch import Fetcher, FetchState
from etl.reader.tokens import helper_columns, items_key
from etl.reader.windows import Windows
from etl.storage.columns import Column


class Batch(dict[str, Any]):
    """Arrays by name, and where in training they belong."""

    # True if the step had fewer rows than ranks, and this batch only fills in. It must not count towards the loss.
    filler = False
    epoch = 0
    step = 0
    bucket = 0

    def holding(self, entries: Mapping[str, Any]) -> "Batch":
        """The same batch with other entries."""
        batch = type(self)(entries)
        vars(batch).update(vars(self))
        return batch


class Hooks(NamedTuple):
    """What is done to each batch: `prepare` runs on the reader's thread, then `deliver` on the caller's."""

    prepare: Callable[[Batch], Any]
    deliver: Callable[[Any], Any] = lambda batch: batch


class ReadyBatch(NamedTuple):
    prepared: Any
    step: Step
    rows: int
    items: int
    padding_items: int


class BatchBuilder(NamedTuple):
    catalog: Catalog
    columns: Sequence[Column]
    fetch_state: FetchState
    ranks: Ranks
    multiple: int
    cu_seq_lens: bool
    mask_key: str | None

    def batches(
        self, start: State, steps: Steps, prepare: Callable[[Batch], Any]
    ) -> Generator[tuple[ReadyBatch, int], None, None]:
        """Yield each batch with its size in bytes. This runs on the reader's thread."""
        catalog, columns = self.catalog, self.columns
        ragged = [
            column for column in columns if column.layout == "ragged" and column.name not in helper_columns(columns)
        ]
        counted = [name for column in ragged for name in (column.name, column.below) if name]
        with closing(Fetcher(catalog, self.fetch_state)) as fetcher:
            windows = Windows(catalog, columns, start, steps, self.ranks, fetcher)
            row_bytes = [
                sum(shard.size_bytes for shard in bucket.shards) // max(1, bucket.rows) for bucket in catalog.buckets
            ]
            for number, step in enumerate(steps, start.step):
                parts = windows.take(step)
                rows = sum(len(picks) for _, picks in parts)
                parts = parts or windows.filler_row(step)
                real = None if rows else np.zeros(1, np.bool_)
                batch = Batch(gather(parts, columns, self.multiple, real=real, cu_seq_lens=self.cu_seq_lens))
                items = sum(int(held.lengths[name][picks].sum()) for held, picks in parts for name in counted)
                del parts
                batch.filler, batch.epoch, batch.step, batch.bucket = not rows, start.epoch, number, step.bucket
                if self.mask_key is not None:
                    batch[self.mask_key] = np.full(rows or 1, not batch.filler)
                cells = sum(math.prod(batch[items_key(column)].shape[:2]) for column in ragged)
                size = max(rows * row_bytes[step.bucket], sum(getattr(entry, "nbytes", 0) for entry in batch.values()))
                yield ReadyBatch(prepare(batch), step, rows, items, cells - items), size
