"""List a span's duplicates for the user, each with its survivor."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.pipeline.context import BuildContext
from etl.pipeline.dedup.blocks import BlockFile
from etl.pipeline.dedup.verdicts import Verdicts, load_record
from etl.shuffle.keys import derived_keys, mix
from etl.sources.units import split_origins
from etl.storage.arrays import from_values, to_arrow
from etl.storage.records import FileRef, put

_BATCH_ROWS = 1 << 15


def list_duplicates(
    context: BuildContext, files: FileRef, reasons: Sequence[str], file: BlockFile
) -> tuple[FileRef, dict[int, int]]:
    """Write the list of a span's duplicates. Returns it, and a digest of the verdicts by file number.

    `files` is a staged `DedupRecord`, which names the source's files.
    """
    verdicts, record = Verdicts.load(context.dataset_store, file), load_record(context.staging, files)

    def columns(prefix: str, places: np.ndarray) -> dict[str, pa.Array]:
        rows, units = record.places(context.format, places)
        distinct, inverse = np.unique(split_origins(places)[0], return_inverse=True)
        names = from_values([record.uris[number] for number in distinct.tolist()], pa.string()).take(to_arrow(inverse))
        return {
            f"{prefix}file": names,
            f"{prefix}row": to_arrow(rows),
            f"{prefix}unit": from_values(units, pa.string()),
        }

    def batch(first: int) -> pa.RecordBatch:
        places, rules, survivors = (values[first : first + _BATCH_ROWS] for values in verdicts)
        reason = {"reason": from_values(reasons, pa.string()).take(to_arrow(rules))}
        listed = columns("", places) | reason | columns("survivor_", survivors)
        return pa.RecordBatch.from_arrays(list(listed.values()), list(listed))

    sink, batches = pa.BufferOutputStream(), map(batch, range(0, len(verdicts.place), _BATCH_ROWS))
    with pq.ParquetWriter(sink, (head := next(batches)).schema) as writer:
        writer.write_batch(head)
        for rest in batches:
            writer.write_batch(rest)
    numbers, positions = split_origins(verdicts.place)
    distinct, starts = np.unique(numbers, return_index=True)
    digests = np.bitwise_xor.reduceat(derived_keys(mix(positions), verdicts.rule), starts)
    listed = put(context.pending, "filtered/duplicates", ".parquet", sink.getvalue(), durable=False)
    return listed, dict(zip(distinct.tolist(), digests.tolist(), strict=True))
