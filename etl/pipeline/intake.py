"""From a unit to the records that the features see: read, shaped by the rules, keyed, divided, and thinned out."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from etl.features.base import ColumnsFeature
from etl.features.ledger import Ledger
from etl.pipeline.job import Job
from etl.pipeline.keys import Keyer, draws, salt
from etl.pipeline.splits import Divider
from etl.rows.shaper import Columns
from etl.sources.base import Request
from etl.sources.units import Chunk, Unit, read_unit
from etl.spec.split import TRAIN
from etl.storage.arrays import to_arrow

# Columns beside the records' own: the key, and the place among the job's splits.
KEY, SPLIT = "__key", "__split"


def request_of(job: Job) -> Request:
    shaped = {*job.rule_inputs.names, (job.spec.split and job.spec.split.basis) or ""}
    plain = {name for encoder in job.encoders if not encoder.needs.dictionaries for name in encoder.inputs.names}
    flat = {name for encoder in job.encoders if not encoder.needs.nested for name in encoder.inputs.names}
    return Request(
        job.schema,
        min(encoder.needs.chunk_bytes for encoder in job.encoders),
        frozenset(field.name for field in job.schema if field.type == pa.string()) - plain - shaped,
        job.spec.source.storage_options,
        nested=frozenset(job.schema.names) - flat,
        would_read=partial(_would_read, job),
    )


class Intake:
    def __init__(self, job: Job, unit: Unit) -> None:
        self._job, self._unit = job, unit
        self._keyer = Keyer(job.spec.seed, job.splits, {stretch.number: stretch.file for stretch in unit.stretches})
        self.train = job.splits.index(TRAIN) if TRAIN in job.splits else -1
        split, made = job.spec.split, job.shaper.made
        self.basis = name = split.basis if split else None
        field = None if name is None else pa.field(name, made[name]) if name in made else job.schema.field(name)
        self.divider = Divider(split, field) if split else None

    def shaped(self, request: Request) -> Iterator[tuple[Chunk, Columns, Ledger, np.ndarray, np.ndarray]]:
        """Each chunk with its columns after the rules, and its records' keys and their files' splits."""
        for chunk in read_unit(self._job.format, self._unit, request):
            ledger = Ledger(len(chunk.origins))
            columns = self._job.shaper.apply(dict(zip(request.schema.names, chunk.rows.columns, strict=True)), ledger)
            yield chunk, columns, ledger, *self._keyer.keys_and_splits(chunk.origins)

    def chunks(self) -> Iterator[tuple[Chunk, Ledger, Chunk]]:
        """Each chunk as it was read, what became of its records, and those that go on."""
        job, spec = self._job, self._job.spec
        for chunk, columns, ledger, keys, splits in self.shaped(request_of(job)):
            if self.divider:
                own, values = splits == self.train, None if self.basis is None else columns[self.basis]
                splits = np.where(own, self.divider.divide(values, keys, spec.seed, job.cuts, ledger, own), splits)
            if thinning := spec.downsample:
                thinned = job.shaper.thinned(columns, ledger) & (splits == self.train)
                ledger.filter(thinned & (draws(keys, salt("downsample", spec.seed)) >= thinning.keep), "downsampled")
                columns[thinning.weight] = to_arrow(np.where(thinned, 1 / thinning.keep, 1).astype(np.float32))
            columns |= {KEY: to_arrow(keys), SPLIT: to_arrow(splits)}
            kept = Chunk(pa.RecordBatch.from_arrays(list(columns.values()), list(columns)), chunk.origins, [])
            if not ledger.kept.all():
                kept = replace(kept, rows=kept.rows.filter(to_arrow(ledger.kept)), origins=kept.origins[ledger.kept])
            yield chunk, ledger, kept


def _would_read(job: Job, name: str) -> bool:
    known = [*job.schema.names, *(column for encoder in job.encoders for column in encoder.inputs.names)]
    features = (
        own for own in job.spec.features.values() if not (job.closed_columns and isinstance(own, ColumnsFeature))
    )
    return name not in known and any(name in feature.inputs([*known, name]) for feature in features)
