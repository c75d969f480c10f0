"""The rows of a vocabulary's file, one for each id, and how a later version changes them.

Beside `value` and `count`, a file has these columns once it needs them:

- `unused_since`: the version in which the value left the data, or 0.
- `since`: the version in which the id was taken from another value, or 0.
- `retired` and `retired_since`: that other value, and its own `since`.
"""

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_arrow, to_numpy
from etl.vocabulary.ids import fallback_ids, widened
from etl.vocabulary.ranking import rank_order
from etl.vocabulary.rule import VocabularyRule


def ranked(counted: pa.RecordBatch, rule: VocabularyRule) -> pa.RecordBatch:
    """Values with their counts, in the order in which they get ids."""
    return counted.take(
        to_arrow(rank_order(counted.column("value"), to_numpy(counted.column("count")) * (rule.order == "count")))
    )


def with_fallbacks(entries: pa.RecordBatch, rule: VocabularyRule) -> pa.RecordBatch:
    if rule.unknown_ids == 1:
        return entries
    return entries.append_column("fallback", to_arrow(fallback_ids(rule, entries.column("value"))))


def versions_in(entries: pa.Table, column: str) -> np.ndarray:
    if column not in entries.column_names:
        return np.zeros(len(entries), np.int32)
    return to_numpy(entries.column(column).combine_chunks())


def updated(
    entries: pa.Table, counts: np.ndarray, in_use: np.ndarray, new: pa.RecordBatch, rule: VocabularyRule, version: int
) -> pa.RecordBatch:
    """The entries of `version`, in which the earlier values have `counts` and the ranked values `new` get ids.

    New ids are appended while `max_size` has room. After that, values take the ids that have been unused the longest.
    """
    size = len(entries)
    appended = len(new) if rule.max_size is None else min(len(new), rule.max_size - size)

    def grown(versions: np.ndarray) -> np.ndarray:
        return np.concatenate([versions, np.zeros(appended, np.int32)]).astype(np.int32)

    unused_since, since, retired_since = (
        grown(versions_in(entries, name)) for name in ("unused_since", "since", "retired_since")
    )
    unused_since[:size] = np.where(in_use, 0, np.where(unused_since[:size], unused_since[:size], version))
    unused = np.flatnonzero(unused_since)
    taken = unused[np.argsort(unused_since[unused], kind="stable")][: len(new) - appended]
    retired_since[taken] = since[taken]
    since[taken], unused_since[taken] = version, 0

    values = widened(entries.column("value").combine_chunks(), rule)
    picks = np.arange(size + appended)
    picks[taken] = size + appended + np.arange(len(taken))
    columns = {
        "value": pa.concat_arrays([values, new.column("value")]).take(to_arrow(picks)),
        "count": to_arrow(np.concatenate([counts, to_numpy(new.column("count"))])[picks]),
    }
    if unused_since.any():
        columns["unused_since"] = to_arrow(unused_since)
    if since.any():
        # An id is only taken from a full vocabulary, so none is appended once the column exists.
        retired = pa.nulls(size + appended, rule.value_type)
        if "retired" in entries.column_names:
            retired = widened(entries.column("retired").combine_chunks(), rule)
        picks = np.arange(size + appended)
        picks[taken] = len(retired) + taken
        columns["since"], columns["retired_since"] = to_arrow(since), to_arrow(retired_since)
        columns["retired"] = pa.concat_arrays([retired, values]).take(to_arrow(picks))
    return with_fallbacks(pa.RecordBatch.from_pydict(columns), rule)
