"""From a unit to the records that the features see: read, shaped by the rules, keyed, divided, and thinned out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from etl.features.base import ColumnsFeature
from etl.features.ledger import Ledger
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare.splits import SplitAssigner
from etl.rows.transforms import Columns
from etl.shuffle.keys import derived_keys, draws, salt
from etl.sources.base import Request
from etl.sources.listing import SourceFile
from etl.sources.units import Chunk, Unit, read_unit, split_origins
from etl.spec.split import TRAIN
from etl.storage.arrays import to_arrow

# Columns beside the records' own: the key, and the place among the job's splits.
KEY, SPLIT = "__key", "__split"


def request_of(context: BuildContext) -> Request:
    shaped = {*context.rule_inputs.names, (context.spec.split and context.spec.split.basis) or ""}
    plain = {name for encoder in context.encoders if not encoder.needs.dictionaries for name in encoder.inputs.names}
    flat = {name for encoder in context.encoders if not encoder.needs.nested for name in encoder.inputs.names}
    return Request(
        context.schema,
        min(encoder.needs.chunk_bytes for encoder in context.encoders),
        frozenset(field.name for field in context.schema if field.type == pa.string()) - plain - shaped,
        context.spec.source.storage_options,
        nested=frozenset(context.schema.names) - flat,
        would_read=partial(_would_read, context),
    )


class RowKeys:
    """Keys for the records of some files, given by their numbers."""

    def __init__(self, seed: int, splits: Sequence[str], files: Mapping[int, SourceFile]) -> None:
        self._first = min(files)
        self._salts = np.zeros(max(files) - self._first + 1, np.uint64)
        self._splits = np.zeros(len(self._salts), np.int64)
        for number, file in files.items():
            self._salts[number - self._first] = salt(file.name, seed)
            self._splits[number - self._first] = splits.index(file.split)

    def keys_and_splits(self, origins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """With the split of each record's file."""
        numbers, positions = split_origins(origins)
        return derived_keys(self._salts[numbers - self._first], positions), self._splits[numbers - self._first]


class RecordReader:
    def __init__(self, context: BuildContext, unit: Unit) -> None:
        self._context, self._unit = context, unit
        self._keyer = RowKeys(
            context.spec.seed, context.splits, {file_range.number: file_range.file for file_range in unit.ranges}
        )
        self.train = context.splits.index(TRAIN) if TRAIN in context.splits else -1
        split, made = context.spec.split, context.transforms.made
        self.basis = name = split.basis if split else None
        field = None if name is None else pa.field(name, made[name]) if name in made else context.schema.field(name)
        self.assigner = SplitAssigner(split, field) if split else None

    def shaped(self, request: Request) -> Iterator[tuple[Chunk, Columns, Ledger, np.ndarray, np.ndarray]]:
        """Each chunk with its columns after the rules, and its records' keys and their files' splits."""
        for chunk in read_unit(self._context.format, self._unit, request):
            ledger = Ledger(len(chunk.origins))
            columns = self._context.transforms.apply(
                dict(zip(request.schema.names, chunk.rows.columns, strict=True)), ledger
            )
            yield chunk, columns, ledger, *self._keyer.keys_and_splits(chunk.origins)

    def chunks(self) -> Iterator[tuple[Chunk, Ledger, Chunk]]:
        """Each chunk as it was read, what became of its records, and those that go on."""
        context, spec = self._context, self._context.spec
        for chunk, columns, ledger, keys, splits in self.shaped(request_of(context)):
            if self.assigner:
                own, values = splits == self.train, None if self.basis is None else columns[self.basis]
                splits = np.where(
                    own, self.assigner.divide(values, keys, spec.seed, context.boundaries, ledger, own), splits
                )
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
    features = (
        own
        for own in context.spec.features.values()
        if not (context.closed_columns and isinstance(own, ColumnsFeature))
    )
    return name not in known and any(name in feature.inputs([*known, name]) for feature in features)
