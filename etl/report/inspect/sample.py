"""What `etl inspect --sample` shows: some rows of a split, with token ids decoded and the trained ones marked."""

from itertools import islice, pairwise
from typing import Any

import numpy as np

from etl.dataset import Dataset
from etl.errors import InputError
from etl.reader.tokens import UNTRAINED, derived_keys, helper_columns
from etl.storage.columns import Column
from etl.storage.records import Record

_SHOWN_VALUES = 12


class TextSpan(Record):
    text: str
    trained: bool


class Document(Record):
    tokens: int
    trained_tokens: int
    pieces: list[TextSpan]


class SampleRow(Record):
    documents: dict[str, list[Document]]
    """By token feature: one document, or those of a pack."""
    values: dict[str, str]
    """The other columns, shortened."""


def sample(data: Dataset, split: str, rows: int) -> tuple[SampleRow, ...]:
    """Return the first rows of a shuffled epoch."""
    if rows < 1:
        raise InputError(f"--sample takes a number of rows from 1, not {rows}.")
    columns = data.manifest.columns
    batches = data.batches(split, batch_size=1, shuffle=True, rank=0, world_size=1)
    return tuple(_row(data, columns, batch) for batch in islice(batches, rows))


def _row(data: Dataset, columns: tuple[Column, ...], batch: dict[str, Any]) -> SampleRow:
    documents, values = {}, {}
    for column in (column for column in columns if column.name not in helper_columns(columns)):
        if column.layout == "ragged" and column.name == column.feature and _decodes(data, column.name):
            documents[column.name] = documents_of(data, column, batch)
        else:
            values[column.name] = _shortened(batch[column.name][0])
    return SampleRow(documents=documents, values=values)


def _decodes(data: Dataset, feature: str) -> bool:
    try:
        return isinstance(data.decode(feature, []), str)
    except InputError:
        return False


def documents_of(data: Dataset, column: Column, batch: dict[str, Any]) -> list[Document]:
    ids, keys = batch[column.name][0], derived_keys(column)
    trained = batch[keys["labels"]][0] != UNTRAINED if "labels" in keys else np.zeros(len(ids), np.bool_)
    starts = np.flatnonzero(batch[keys["position_ids"]][0] == 0).tolist() if "position_ids" in keys else [0]
    return [_document(data, column.name, ids[a:b], trained[a:b]) for a, b in pairwise([*starts, len(ids)])]


def _document(data: Dataset, feature: str, ids: np.ndarray, trained: np.ndarray) -> Document:
    spans = []
    for start, end in pairwise([0, *(1 + np.flatnonzero(np.diff(trained))).tolist(), len(ids)] if len(ids) else []):
        # Decode with the previous token, since a decoder drops the space that starts a text.
        before, text = (data.decode(feature, ids[max(0, start - 1) : stop]) for stop in (start, end))
        text = text[len(before) :] if text.startswith(before) else data.decode(feature, ids[start:end])
        spans.append(TextSpan(text=text, trained=bool(trained[start])))
    return Document(tokens=len(ids), trained_tokens=int(trained.sum()), pieces=spans)


def _shortened(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        shown = np.array2string(np.asarray(value), max_line_width=1 << 20, threshold=_SHOWN_VALUES, precision=4)
        return " ".join(shown.split()) + (f" (shape {value.shape})" if value.size > _SHOWN_VALUES else "")
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
