"""What `etl inspect --sample` shows: some rows of a split, with token ids decoded and the trained ones marked."""

from itertools import islice, pairwise
from typing import Any

import numpy as np

from etl.dataset import Dataset
from etl.errors import InputError
from etl.reader.tokens import UNTRAINED, derived_keys, helper_columns, items_key
from etl.storage.columns import Column
from etl.storage.pixels import holds_pixels
from etl.storage.records import Record

_SHOWN_VALUES = 12
_SIDES = ("chosen", "rejected")


class TextSpan(Record):
    text: str
    trained: bool
    tag: str | None = None
    """What is predicted at this token, where words have tags."""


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
    columns = tuple(column for column in data.manifest.columns if column.is_in(split))
    batches = data.batches(split, batch_size=1, shuffle=True, rank=0, world_size=1, weights=False)
    return tuple(_row(data, columns, batch) for batch in islice(batches, rows))


def _row(data: Dataset, columns: tuple[Column, ...], batch: dict[str, Any]) -> SampleRow:
    documents, values = dict[str, list[Document]](), {}
    shown = helper_columns(columns) | {tags.name for column in columns if (tags := tags_of(data, column))}
    for column in (column for column in columns if column.name not in shown):
        info, value = data.features.get(column.name), batch[items_key(column)][0]
        if column.layout == "ragged" and info and _decodes(data, column.name):
            documents |= documents_of(data, column, batch)
        elif info and info.kind == "label":
            values[column.name] = f"{value} ({_shortened(data.decode(column.name, [value])[0])})"
        elif holds_pixels(column):
            values[column.name] = f"an image of shape {value.shape}, from {value.min():.3g} to {value.max():.3g}"
        else:
            values[column.name] = _shortened(value)
    return SampleRow(documents=documents, values=values)


def _decodes(data: Dataset, feature: str) -> bool:
    try:
        return isinstance(data.decode(feature, []), str)
    except InputError:
        return False


def tags_of(data: Dataset, column: Column) -> Column | None:
    """The column with a tag for each word of this one."""
    options = {name: info.options for name, info in data.features.items()}
    words = options.get(column.name, {}).get("words")
    tagged = (name for name, own in options.items() if words and own.get("words") == words and own.get("tags"))
    name = next(tagged, None)
    return next((other for other in data.manifest.columns if other.name == name != column.name), None)


def documents_of(data: Dataset, column: Column, batch: dict[str, Any]) -> dict[str, list[Document]]:
    """The documents of a batch of one stored row, under the column's name. A pair gives each of its rows a name."""
    keys, tags, found = derived_keys(column), tags_of(data, column), {}
    for row, name in enumerate([f"{column.name}, {side}" for side in _SIDES] if column.below else [column.name]):
        entries = {kind: batch[key][row] for kind, key in keys.items() if key in batch}
        ids = batch[items_key(column)][row]
        ids = ids[entries["attention_mask"] > 0] if column.below else ids
        # The target at each token: a tag, the token itself, or none.
        if tags:
            targets = batch[tags.name][row]
        elif "completion_mask" in entries:
            targets = np.where(entries["completion_mask"][: len(ids)], ids, UNTRAINED)
        else:
            targets = entries.get("labels", ids if column.pad == UNTRAINED else np.full(len(ids), UNTRAINED))
        starts = np.flatnonzero(entries["position_ids"] == 0).tolist() if "position_ids" in entries else [0]
        parts = pairwise([*starts, len(ids)])
        found[name] = [_document(data, column.name, ids[a:b], targets[a:b], tags) for a, b in parts]
    return found


def _document(data: Dataset, feature: str, ids: np.ndarray, targets: np.ndarray, tags: Column | None) -> Document:
    spans, trained = [], targets != UNTRAINED
    # Each tag has a span of its own.
    breaks = trained[1:] | trained[:-1] if tags else np.diff(trained)
    for start, end in pairwise([0, *(1 + np.flatnonzero(breaks)).tolist(), len(ids)] if len(ids) else []):
        # Decode with the previous token, since a decoder drops the space that starts a text.
        before, text = (data.decode(feature, ids[max(0, start - 1) : stop]) for stop in (start, end))
        text = text[len(before) :] if text.startswith(before) else data.decode(feature, ids[start:end])
        tag = data.decode(tags.name, targets[start:end]) if tags and trained[start] else None
        spans.append(TextSpan(text=text, trained=bool(trained[start]), tag=tag))
    return Document(tokens=len(ids), trained_tokens=int(trained.sum()), pieces=spans)


def _shortened(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        shown = np.array2string(np.asarray(value), max_line_width=1 << 20, threshold=_SHOWN_VALUES, precision=4)
        return " ".join(shown.split()) + (f" (shape {value.shape})" if value.size > _SHOWN_VALUES else "")
    text = repr(value)
    return text if len(text) <= 200 else f"{text[:200]}..."
