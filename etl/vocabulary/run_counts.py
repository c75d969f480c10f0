"""Serialise the values and counts that are staged with a run. Most values are short and rare, and take two bytes more.

The parts are the values' bytes, padded to eight; a record of three int32 for each value that is long or common; and two
bytes for every value. Those are its length, and its counts in the training and the held-out rows, or else a mark.
"""

import numpy as np
import pyarrow as pa

from etl.compiled import kernel
from etl.storage.arrays import to_arrow
from etl.vocabulary.ids import HELD_OUT_BIT
from etl.vocabulary.table import ValueTable
from etl.vocabulary.values import as_bytes, from_bytes

ENTRY_BYTES = 2
_IN_RECORD, _COUNT_BITS = 255, 4


def counts_to_bytes(table: ValueTable) -> list[np.ndarray]:
    """For a table that `local_ids` filled. Returns parts to write one after another."""
    data, offsets = as_bytes(table.values())
    pairs, records = np.empty((table.size, 2), np.uint8), np.empty((table.size, 3), np.int32)
    records = records[: _shorten(offsets, table.counts(), pairs, records)]
    size_bytes = int(offsets[-1])
    head = np.array([size_bytes, len(records)], np.int64)
    return [head, data[:size_bytes], np.zeros(-size_bytes % 8, np.uint8), records.reshape(-1), pairs.reshape(-1)]


def counts_from_bytes(data: pa.Buffer, kind: pa.DataType, *, held_out: bool) -> pa.RecordBatch:
    """The values, with their counts in the training rows or in all others."""
    whole = np.frombuffer(data, np.uint8)
    size_bytes, count = whole[:16].view(np.int64).tolist()
    values, records, pairs = np.split(whole[16:], np.cumsum([size_bytes + -size_bytes % 8, 12 * count]))
    offsets, counts = np.zeros(len(pairs) // 2 + 1, np.int32), np.empty(len(pairs) // 2, np.int64)
    found = _lengthen(pairs.reshape(-1, 2), records.view(np.int32).reshape(-1, 3), held_out, offsets, counts)
    if found != count or offsets[-1] != size_bytes:
        raise pa.ArrowInvalid("a staged run does not hold the values that it lists")
    return pa.RecordBatch.from_arrays([from_bytes(values, offsets, kind), to_arrow(counts)], ["value", "count"])


@kernel
def _shorten(offsets: np.ndarray, counts: np.ndarray, pairs: np.ndarray, records: np.ndarray) -> int:
    count = 0
    for i in range(len(counts)):
        length, held_out = offsets[i + 1] - offsets[i], counts[i] >> HELD_OUT_BIT
        training = counts[i] - (held_out << HELD_OUT_BIT)
        is_large = (length >= _IN_RECORD) | ((training | held_out) >> _COUNT_BITS != 0)
        pairs[i, 0], pairs[i, 1] = _IN_RECORD if is_large else length, training | held_out << _COUNT_BITS
        records[count, 0], records[count, 1], records[count, 2] = length, training, held_out
        count += is_large
    return count


@kernel
def _lengthen(pairs: np.ndarray, records: np.ndarray, held_out: bool, offsets: np.ndarray, counts: np.ndarray) -> int:
    count = end = 0
    for i in range(len(counts)):
        length, counts[i] = pairs[i, 0], pairs[i, 1] >> _COUNT_BITS * held_out & (1 << _COUNT_BITS) - 1
        if length == _IN_RECORD:
            if count == len(records):
                return -1
            length, counts[i], count = records[count, 0], records[count, 1 + held_out], count + 1
        offsets[i + 1] = end = end + length
    return count
