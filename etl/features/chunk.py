"""Run every encoder over a chunk of rows. The build and `Dataset.transform` share this, so they cannot differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from etl.features.base import Encoder, Fitted
from etl.features.ledger import Ledger
from etl.storage.arrays import offsets_of, safe_to_take, to_arrow


@dataclass(frozen=True)
class PreparedRows:
    arrays: dict[str, pa.Array]
    records: np.ndarray
    """The record in the chunk that each row came from."""
    part_numbers: np.ndarray | None = None
    """Where records were split, each row's number within its record."""


def prepare_rows(encoders: Sequence[Encoder], inputs: Mapping[str, pa.RecordBatch], ledger: Ledger) -> PreparedRows:
    """Prepare every feature, and keep the records that no encoder dropped. `inputs` is keyed by feature."""
    arrays = {encoder.name: encoder.prepare(inputs[encoder.name], ledger) for encoder in encoders}
    splitter = next((encoder.name for encoder in encoders if encoder.needs.splits_records), None)
    if splitter is not None:
        sizes = np.diff(offsets_of(arrays[splitter]))
        ledger.reject(sizes == 0, "empty record", f"feature `{splitter}` found nothing in it")
    records = np.flatnonzero(ledger.kept)
    if len(records) < len(ledger.kept):
        arrays = {name: safe_to_take(array).take(to_arrow(records)) for name, array in arrays.items()}
    if splitter is None:
        return PreparedRows(arrays, records)
    sizes = sizes[records]
    parents = np.repeat(np.arange(len(records)), sizes)
    arrays = {
        name: array.flatten() if name == splitter else safe_to_take(array).take(to_arrow(parents))
        for name, array in arrays.items()
    }
    return PreparedRows(arrays, records[parents], np.arange(len(parents)) - (np.cumsum(sizes) - sizes)[parents])


def finish_rows(
    encoders: Sequence[Encoder], prepared: Mapping[str, pa.Array], fitted: Mapping[str, Fitted]
) -> dict[str, pa.Array]:
    """Return the columns to store. Features with vocabularies must hold their final ids by now."""
    columns: dict[str, pa.Array] = {}
    for encoder in encoders:
        columns |= encoder.finish(prepared[encoder.name], fitted[encoder.name])
    return columns


def prepared_type(encoder: Encoder) -> pa.DataType:
    return encoder.prepare(no_rows(encoder.inputs), Ledger(0)).type


def no_rows(schema: pa.Schema) -> pa.RecordBatch:
    """Return an empty chunk, on which an encoder can be run to learn its output types."""
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)
