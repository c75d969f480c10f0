"""The batch entries that a ragged column gives beside its items: lengths, labels, masks and positions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from etl.storage.columns import UNTRAINED as UNTRAINED
from etl.storage.columns import Column

CU_SEQ_LENS = "cu_seq_lens"
# What a transformers model needs beside `position_ids`, to keep the documents of a packed batch apart.
ATTENTION_ARGUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "use_cache")


def items_key(column: Column) -> str:
    """The batch key of the column's own values."""
    return column.keys.get("items", column.name) if column.keys else column.name


def derived_keys(column: Column) -> Mapping[str, str]:
    """The batch key of each other entry that the column gives."""
    if column.keys is not None:
        return {kind: key for kind, key in column.keys.items() if kind != "items"}
    return {"length": f"{column.name}_length"} if column.layout == "ragged" else {}


def helper_columns(columns: Sequence[Column]) -> set[str]:
    """Names of the columns that are part of another's entries (masks, document lengths, rows stacked below)."""
    return {name for column in columns for name in (column.mask, column.documents, column.below) if name}


def derive(
    column: Column, batch: Mapping[str, Any], lengths: np.ndarray, real: np.ndarray | None
) -> dict[str, np.ndarray]:
    """The column's derived entries. `batch` holds the column and its helpers, and `real` marks the rows that count."""
    keys = derived_keys(column)
    found = {"length": lengths}
    if keys.keys() - {"length"}:
        items, kinds = batch[column.name], keys.keys()
        rows, width = items.shape[:2]
        present = np.arange(width) < lengths[:, None]
        trained = batch[column.mask] if column.mask else present
        if real is not None:
            trained = trained & real[:, None]
        if "attention_mask" in kinds:
            found["attention_mask"] = present.astype(np.int64)
        if "completion_mask" in kinds:
            found["completion_mask"] = trained.astype(np.int64)
        if "labels" in kinds:
            found["labels"] = np.where(trained, items, items.dtype.type(UNTRAINED))
        if column.documents:
            # A row's padding counts as one more document.
            sizes = np.column_stack([batch[column.documents], width - lengths]).ravel()
            sizes = sizes[sizes > 0]
            edges = np.append(0, np.cumsum(sizes))
            found["position_ids"] = (np.arange(rows * width) - np.repeat(edges[:-1], sizes)).reshape(rows, width)
            if "labels" in kinds:
                # A model predicts each label from the position before it, which here is in another document.
                found["labels"].reshape(-1)[edges[:-1]] = UNTRAINED
    return {key: found[kind] for kind, key in keys.items() if kind in found}


def is_target(column: Column) -> bool:
    """Whether a loss reads the column, and leaves out its `UNTRAINED` values."""
    return column.pad == UNTRAINED or (
        items_key(column) == "labels" and not column.one_hot and str(column.dtype).startswith("int")
    )


def loss_counts_stand_ins(columns: Sequence[Column]) -> bool:
    """Whether a model's own loss on `labels` may be unable to leave a row out, as a regression's and CTC are."""
    by_key = {items_key(column): column for column in columns}
    if (labels := by_key.get("labels")) is None:
        return False
    speech = any(key in by_key and by_key[key].layout == "ragged" for key in ("input_values", "input_features"))
    return not is_target(labels) or (speech and labels.layout == "ragged")


def document_bounds(positions: np.ndarray, most_documents: int | None = None) -> np.ndarray:
    """The int32 bounds of the documents in a flattened batch. A row's padding counts as one more document.

    With `most_documents`, the most in any row, empty documents at the end give the bounds a fixed length.
    """
    starts = np.flatnonzero(positions == 0)
    count = len(starts) if most_documents is None else len(positions) * (most_documents + 1)
    bounds = np.full(count + 1, positions.size, np.int32)
    bounds[: len(starts)] = starts
    return bounds


def attention_arguments(bounds: np.ndarray, longest: int | None = None) -> dict[str, Any]:
    """FlashAttention reads the bounds. Eager attention and sdpa go by `position_ids`, but only without a cache."""
    longest = longest or int(np.diff(bounds).max())
    return dict(zip(ATTENTION_ARGUMENTS, (bounds, bounds.copy(), longest, longest, False), strict=True))
