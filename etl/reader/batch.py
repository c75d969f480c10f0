"""A batch, and the loop that builds one rank's batches from the steps of an epoch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from etl.errors import InputError
from etl.reader.catalog import Catalog
from etl.reader.collate import batch_keys, gather, gather_nulls, reordered
from etl.reader.epoch.ranks import Ranks
from etl.reader.epoch.sizing import Shape
from etl.reader.epoch.state import State
from etl.reader.epoch.steps import Leftovers, Step, Steps
from etl.reader.fetch import Fetcher, FetchState
from etl.reader.mixing.steps import MixedStep, MixedSteps, interleaved
from etl.reader.mixing.weights import measured_column, source_lengths
from etl.reader.mixing.windows import MixedWindows
from etl.reader.rows import Part
from etl.reader.tokens import (
    ATTENTION_ARGUMENTS,
    CU_SEQ_LENS,
    attention_arguments,
    derived_keys,
    document_bounds,
    helper_columns,
    items_key,
)
from etl.reader.windows import Windows
from etl.storage.columns import Column

ROW_MASK = "row_mask"


class Batch(dict[str, Any]):
    """Arrays by name, and where in training they belong."""

    # The rows that count. They come first, and any others are stand-ins, which must have no weight in the loss.
    real_rows = 0
    # True if there is no real row, because the step had fewer rows than ranks.
    filler = False
    seed = 0
    epoch = 0
    step = 0
    rank = 0
    bucket = 0
    # For a transform: what the entries are, the loader's `pad_to_multiple_of`, and whether shapes must be kept.
    columns: Sequence[Column] = ()
    multiple = 1
    fixed_shape = False
    # For each entry of integers or booleans that may hold a null: where it does.
    nulls: Mapping[str, np.ndarray] = {}
    # Whether the loader's `transform` was applied while the batch was built.
    transformed = False

    def is_null(self, key: str) -> np.ndarray:
        """Where an entry of integers or booleans stands for a null, as NumPy booleans of the entry's shape."""
        return self.nulls[key] if key in self.nulls else np.zeros(self[key].shape, np.bool_)

    def holding(self, entries: Mapping[str, Any]) -> "Batch":
        """The same batch with other entries."""
        batch = type(self)(entries)
        vars(batch).update(vars(self))
        return batch


class PixelTransform(ABC):
    """A `transform` that can start from the stored pixels, which are a quarter of the size of a batch's values."""

    @abstractmethod
    def stored_column(self, columns: Sequence[Column]) -> Column | None:
        """The column of images that it changes, or None if it must be called as any other transform."""

    @abstractmethod
    def from_stored(self, batch: Batch, column: Column) -> np.ndarray:
        """What a call would make of the column, given a batch that has a list of its stored images."""


class Hooks(NamedTuple):
    """What is done to each batch: `prepare` runs on the reader's thread, then `deliver` on the caller's."""

    prepare: Callable[[Batch], Any]
    deliver: Callable[[Any], Any] = lambda batch: batch


class SourceCounts(NamedTuple):
    """What each source gives to a batch: its rows, and their length in the unit of the weights."""

    rows: Mapping[str, int]
    lengths: Mapping[str, int]


class ReadyBatch(NamedTuple):
    prepared: Any
    step: Step | Leftovers | MixedStep
    rows: int
    items: int
    padding_items: int
    sources: SourceCounts | None


# A step, with a rank's bucket and rows of it. Under weights the rows come source after source, and are counted.
_Taken = tuple[Any, int, list[Part], SourceCounts | None]


class Extras(NamedTuple):
    """The options that add entries to a batch."""

    mask_key: str | None
    cu_seq_lens: bool
    attention_arguments: bool

    def check(self, columns: Sequence[Column]) -> None:
        keys = batch_keys(columns)
        if self.cu_seq_lens and (CU_SEQ_LENS in keys or not any(column.documents for column in columns)):
            raise InputError("`cu_seq_lens` needs a packed column, and no feature of that name.")
        if self.attention_arguments and any(map(_feeds_a_model, columns)):
            if taken := [key for key in ATTENTION_ARGUMENTS if key in keys]:
                raise InputError(f"A packed batch has an entry `{taken[0]}` of its own. Rename that feature.")
            keys += ATTENTION_ARGUMENTS
        if self.mask_key is not None and (not isinstance(self.mask_key, str) or self.mask_key in keys):
            raise InputError(f"`mask_key` must be a name that the batch does not have yet, not {self.mask_key!r}.")

    def add(self, batch: Batch, packed: Column | None, shape: Shape, real: np.ndarray | None) -> None:
        if packed is not None and (self.cu_seq_lens or self.attention_arguments):
            positions = batch[derived_keys(packed)["position_ids"]]
            most = shape.widths[str(packed.documents)] if shape.widths else None
            bounds = document_bounds(positions, most)
            if self.cu_seq_lens:
                batch[CU_SEQ_LENS] = bounds.copy()
            if self.attention_arguments and _feeds_a_model(packed):
                batch |= attention_arguments(bounds, positions.shape[1] if shape.widths else None)
        if self.mask_key is not None:
            batch[self.mask_key] = np.ones(batch.real_rows, np.bool_) if real is None else real


class BatchBuilder(NamedTuple):
    catalog: Catalog
    columns: Sequence[Column]
    fetch_state: FetchState
    ranks: Ranks
    # One for each bucket.
    shapes: Sequence[Shape]
    extras: Extras
    pixels: PixelTransform | None = None

    def batches(
        self, start: State, steps: Steps | MixedSteps, prepare: Callable[[Batch], Any]
    ) -> Generator[tuple[ReadyBatch, int], None, None]:
        """Yield each batch with its size in bytes. This runs on the reader's thread."""
        catalog, columns = self.catalog, self.columns
        ragged = [
            column for column in columns if column.layout == "ragged" and column.name not in helper_columns(columns)
        ]
        counted = [name for column in ragged for name in (column.name, column.below) if name]
        packed = next((column for column in columns if "position_ids" in derived_keys(column)), None)
        stored = self.pixels.stored_column(columns) if self.pixels else None
        gathered = [column.model_copy(update={"dtype": "uint8"}) if column is stored else column for column in columns]
        with closing(Fetcher(catalog, self.fetch_state)) as fetcher:
            windows: Any
            taken: Iterator[_Taken]
            if isinstance(steps, Steps):
                windows = plain = Windows(catalog, columns, start, steps, self.ranks, fetcher)
                taken = ((step, *plain.take(step), None) for step in steps)
            else:
                windows = MixedWindows(catalog, columns, start, steps.mix, fetcher)
                taken = self._counted(windows.read(steps))
            row_bytes = [bucket.size_bytes // max(1, bucket.rows) for bucket in catalog.buckets]
            for number in range(start.step, start.step + len(steps)):
                step, bucket, parts, sources = next(taken)
                shape, rows = self.shapes[bucket], sum(len(picks) for _, picks in parts)
                items = sum(int(held.lengths[name][picks].sum()) for held, picks in parts for name in counted)
                real = None
                if rows < (total := shape.rows if shape.fixed and shape.filled else 1):
                    real = np.arange(total) < rows
                    parts = [*parts, _repeated((parts or windows.filler_row(step))[0], total - rows)]
                batch = Batch(gather(parts, gathered, shape.multiple, real=real, widths=shape.widths))
                if any(held.nulls for held, _ in parts):
                    batch.nulls = gather_nulls(parts, batch, columns)
                del parts
                if sources and sum(map(bool, sources.rows.values())) > 1:
                    order = partial(reordered, order=interleaved(tuple(sources.rows.values())), rows=max(rows, total))
                    batch, nulls = Batch(order(batch)), batch.nulls
                    batch.nulls = order(nulls) if nulls else nulls
                batch.real_rows, batch.filler, batch.bucket, batch.rank = rows, not rows, bucket, self.ranks.rank
                batch.seed, batch.epoch, batch.step = start.seed, start.epoch, number
                batch.columns, batch.multiple, batch.fixed_shape = columns, shape.multiple, shape.fixed
                if self.pixels and stored:
                    batch[stored.name], batch.transformed = self.pixels.from_stored(batch, stored), True
                self.extras.add(batch, packed, shape, real)
                cells = sum(math.prod(batch[items_key(column)].shape[:2]) for column in ragged)
                size = max(rows * row_bytes[bucket], sum(getattr(entry, "nbytes", 0) for entry in batch.values()))
                yield ReadyBatch(prepare(batch), step, rows, items, cells - items, sources), size

    def _counted(self, steps: Iterator[tuple[MixedStep, list[list[Part]]]]) -> Iterator[_Taken]:
        catalog, column = self.catalog, measured_column(self.catalog.manifest)
        is_read = column is not None and any(own.name == column.name for own in self.columns)
        sides = [name for name in (column.name, column.below) if name] if column and is_read else []
        # Where the measured column is not read, a row counts as its source's average.
        means = {name: length / (catalog.sources[name].rows or 1) for name, length in source_lengths(catalog).items()}
        for step, by_source in steps:
            rows, lengths = {}, {}
            for name, parts in zip(catalog.sources, by_source, strict=True):
                rows[name] = sum(len(picks) for _, picks in parts)
                items = sum(int(held.lengths[side][picks].sum()) for held, picks in parts for side in sides)
                lengths[name] = items if sides else round(rows[name] * means[name])
            flat = [part for parts in by_source for part in parts]
            yield step, step.bucket, flat, SourceCounts(rows, lengths)


def _feeds_a_model(column: Column) -> bool:
    """Whether a column is packed, and its entries have the names that Hugging Face models take."""
    return derived_keys(column).get("position_ids") == "position_ids"


def _repeated(part: Part, count: int) -> Part:
    """Stand-ins are copies of a stored row, since a row of zeros can give NaN, which no weight cancels."""
    rows, picks = part
    return rows, np.full(count, picks[0])
