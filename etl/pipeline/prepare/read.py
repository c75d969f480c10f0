"""Read a unit's records for the features: apply the row rules, assign keys and splits, and downsample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from etl.features.base import ColumnsFeature
from etl.features.ledger import Ledger
from etl.pipeline.context import BuildContext
from etl.pipeline.joins.attach import joined_chunks
from etl.pipeline.prepare.splits import SplitAssigner
from etl.rows.transforms import Columns
from etl.shuffle.keys import derived_keys, draws, salt
from etl.sources.base import Request
from etl.sources.units import Chunk, Unit, split_origins
from etl.spec.split import TRAIN
from etl.storage.arrays import to_arrow

# Columns added to the records: the row key, and the index of the split in `context.splits`.
KEY, SPLIT = "__key", "__split"


def request_of(context: BuildContext) -> Request:
    in_rules = {*context.rule_inputs.names, (context.spec.split and context.spec.split.source_column) or ""}
    plain = {name for encoder in context.encoders if not encoder.needs.dictionaries for name in encoder.inputs.names}
    flat = {name for encoder in context.encoders if not encoder.needs.nested for name in encoder.inputs.names}
    return Request(
        context.schema,
        min(encoder.needs.chunk_bytes for encoder in context.encoders),
        frozenset(field.name for field in context.schema if field.type == pa.string()) - plain - in_rules,
        context.spec.source.storage_options,
        nested=frozenset(context.schema.names) - flat,
        would_read=partial(_would_read, context),
    )


class RecordReader:
    """Reads a unit in chunks, applies the rules, and gives each row its split and its shuffle key."""

    def __init__(self, context: BuildContext, unit: Unit) -> None:
        self._context, self._unit = context, unit
        files = {file_range.number: file_range.file for file_range in unit.ranges}
        # Each file's salt and split, indexed by its number less that of the first.
        self._first = min(files)
        self._salts = np.zeros(max(files) - self._first + 1, np.uint64)
        self._splits = np.zeros(len(self._salts), np.int64)
        for number, file in files.items():
            self._salts[number - self._first] = salt(file.name, context.spec.seed)
            self._splits[number - self._first] = context.splits.index(file.split)
        self.train = context.splits.index(TRAIN) if TRAIN in context.splits else -1
        split = context.spec.split
        self.source_column = name = split.source_column if split else None
        field = None if name is None else context.column(name)
        self.assigner = SplitAssigner(split, field) if split else None

    def transformed(self, request: Request) -> Iterator[tuple[Chunk, Columns, Ledger, np.ndarray, np.ndarray]]:
        """Yield each chunk, its columns after the row rules, its ledger, its row keys, and its files' splits."""
        for chunk, columns, ledger in joined_chunks(self._context, self._unit, request):
            columns = self._context.transforms.apply(columns, ledger)
            numbers, positions = split_origins(chunk.origins)
            files = numbers - self._first
            yield chunk, columns, ledger, derived_keys(self._salts[files], positions), self._splits[files]

    def chunks(self) -> Iterator[tuple[Chunk, Ledger, Chunk]]:
        """Yield each chunk as it was read, the ledger of its dropped records, and a chunk of the records kept."""
        context, spec = self._context, self._context.spec
        for chunk, columns, ledger, keys, splits in self.transformed(request_of(context)):
            if self.assigner:
                training, values = (
                    splits == self.train,
                    None if self.source_column is None else columns[self.source_column],
                )
                assigned = self.assigner.assign(values, keys, spec.seed, context.boundaries, ledger, training)
                splits = np.where(training, assigned, splits)
            if thinning := spec.downsample:
                thinned = context.transforms.thinned(columns, ledger) & (splits == self.train)
                ledger.filter(thinned & (draws(keys, salt("downsample", spec.seed)) >= thinning.keep), "downsampled")
                columns[thinning.weight] = to_arrow(np.where(thinned, 1 / thinning.keep, 1).astype(np.float32))
            columns |= {KEY: to_arrow(keys), SPLIT: to_arrow(splits)}
            kept = Chunk(pa.RecordBatch.from_arrays(list(columns.values()), list(columns)), chunk.origins, [])
            if not ledger.kept.all():
                kept = replace(kept, rows=kept.rows.filter(to_arrow(ledger.kept)), origins=kept.origins[ledger.kept])
            yield chunk, ledger, kept


def _would_read(context: BuildContext, name: str) -> bool:
    known = [*context.schema.names, *(column for encoder in context.encoders for column in encoder.inputs.names)]
    features = list(context.spec.features.values())
    if context.closed_columns:
        features = [feature for feature in features if not isinstance(feature, ColumnsFeature)]
    return name not in known and any(name in feature.inputs([*known, name]) for feature in features)
