"""The batch entries that a ragged column gives beside its items: lengths, labels, an attention mask and positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etl.storage.columns import Column

UNTRAINED = -100
CU_SEQ_LENS = "cu_seq_lens"


def derived_keys(column: Column) -> Mapping[str, str]:
    """The batch key of each entry that the column gives."""
    if column.keys is not None:
        return column.keys
    return {"length": f"{column.name}_length"} if column.layout == "ragged" else {}


def helper_columns(columns: Sequence[Column]) -> set[str]:
    """Names of the columns that only describe another (masks, document lengths), and are not batch entries."""
    return {name for column in columns for name in (column.mask, column.documents) if name}


def derive(
    column: Column, batch: Mapping[str, Any], lengths: np.ndarray, *, filler: bool, cu_seq_lens: bool
) -> dict[str, np.ndarray]:
    """The column's derived entries. `batch` holds the column and its helpers."""
    keys = derived_keys(column)
    found, extra = {"length": lengths}, {}
    if keys.keys() - {"length"}:
        items = batch[column.name]
        rows, width = items.shape
        trained = present = np.arange(width) < lengths[:, None]
        if column.mask:
            trained = batch[column.mask]
        labels = np.where(trained & (not filler), items, items.dtype.type(UNTRAINED))
        found["labels"] = labels
        if "attention_mask" in keys:
            found["attention_mask"] = present.astype(np.int64)
        if column.documents:
            # A row's padding counts as one more document.
            sizes = np.column_stack([batch[column.documents], width - lengths]).ravel()
            sizes = sizes[sizes > 0]
            edges = np.append(0, np.cumsum(sizes))
            found["position_ids"] = (np.arange(rows * width) - np.repeat(edges[:-1], sizes)).reshape(rows, width)
            # A model predicts each label from the position before it, which here is in another document.
            labels.reshape(-1)[edges[:-1]] = UNTRAINED
            extra = {CU_SEQ_LENS: edges.astype(np.int32)} if cu_seq_lens else {}
    return {key: found[kind] for kind, key in keys.items() if kind in found} | extra
