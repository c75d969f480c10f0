"""A batch, and how one rank's are made from the steps of a pass."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from etl.reader.catalog import Catalog
from etl.reader.collate import gather
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Step, Steps
from etl.reader.fetch import Fetcher, Source
from etl.reader.tokens import helpers_of
from etl.reader.windows import Windows
from etl.storage.columns import Column


class Batch(dict[str, Any]):
    """Arrays by name, and where in training they belong."""

    # True if the step had fewer rows than ranks, and this is a stand-in that must not count.
    filler = False
    epoch = 0
    step = 0
    bucket = 0

    def holding(self, entries: Mapping[str, Any]) -> "Batch":
        """The same batch with other entries."""
        batch = type(self)(entries)
        vars(batch).update(vars(self))
        return batch


class Finish(NamedTuple):
    """What is done to each batch of one pass: first on the reader's thread, then on the caller's."""

    prepare: Callable[[Batch], Any]
    deliver: Callable[[Any], Any]


class Made(NamedTuple):
    prepared: Any
    step: Step
    rows: int
    items: int
    padding_items: int


class Maker(NamedTuple):
    catalog: Catalog
    columns: Sequence[Column]
    source: Source
    ranks: Ranks
    multiple: int
    boundaries: bool
    mask_key: str | None

    def batches(
        self, start: State, steps: Steps, prepare: Callable[[Batch], Any]
    ) -> Generator[tuple[Made, int], None, None]:
        """Each batch, with its size in bytes. This runs on the reader's thread."""
        catalog, columns, source = self.catalog, self.columns, self.source
        ragged = [column for column in columns if column.layout == "ragged" and column.name not in helpers_of(columns)]
        with closing(Fetcher(catalog, source)) as fetcher:
            windows = Windows(catalog, columns, start, steps, self.ranks, fetcher)
            row_bytes = [
                sum(shard.size_bytes for shard in bucket.shards) // max(1, bucket.rows) for bucket in catalog.buckets
            ]
            for number, step in enumerate(steps, start.step):
                parts = windows.take(step)
                rows = sum(len(picks) for _, picks in parts)
                parts, multiple = parts or windows.stand_in(step), self.multiple
                batch = Batch(gather(parts, columns, multiple, filler=not rows, boundaries=self.boundaries))
                items = sum(int(own.lengths[column.name][picks].sum()) for own, picks in parts for column in ragged)
                del parts
                batch.filler, batch.epoch, batch.step, batch.bucket = not rows, start.epoch, number, step.bucket
                if self.mask_key is not None:
                    batch[self.mask_key] = np.full(rows or 1, not batch.filler)
                cells = sum(len(batch[column.name]) * batch[column.name].shape[1] for column in ragged)
                size = max(rows * row_bytes[step.bucket], sum(getattr(entry, "nbytes", 0) for entry in batch.values()))
                yield Made(prepare(batch), step, rows, items, cells - items), size
