"""Find input columns that all but determine a label, as one does that was filled in after the outcome."""

from collections.abc import Mapping
from math import prod, sqrt
from typing import Any

import numpy as np

from etl.report.columns.channels import Channel
from etl.report.columns.readings import DecodedSample
from etl.report.version import Version
from etl.storage.records import Record

# A column leaks if it leaves at most these shares: of the errors of guessing the commonest class, or of the variance of
# a numeric label's ranks.
_ERRORS_LEFT, _VARIANCE_LEFT = 0.05, 0.01
# Rows are thinned to about this many, as long as enough remain that differ from the commonest label.
_ROWS, _UNCOMMON_ROWS = 50_000, 500
_MIN_UNCOMMON_ROWS = 30
# A value's own rows are evidence only if there are this many and, for a number, this share of all.
_COMMON_ROWS, _COMMON_SHARE = 10, 0.02
_FEW_VALUES = 20


class Leak(Record):
    feature: str
    column: str
    label: str
    explained: float
    """The share that the column alone removes: of the errors of guessing the commonest class, or of the variance of
    a numeric label's ranks."""


def leaks(version: Version, groups: Mapping[str, DecodedSample]) -> list[Leak]:
    """`groups` has the rows of each split, with the training rows first."""
    train, *others = groups.values()
    if not train.sample.blocks or version.manifest.packing:
        return []
    kinds = {name: info.kind for name, info in version.data.features.items()}
    channels = [(channel, kinds.get(channel.column.feature)) for channel in version.channels if _is_scalar(channel)]
    read, found = [train, *(group for group in others if group.sample.blocks)], []

    def series(channel: Channel) -> np.ndarray:
        return np.concatenate([group.series(channel)[0] for group in read])

    for label, kind in channels:
        if kind not in ("label", "target") or label.kind == "length" or label.source is None:
            continue
        classes = kind == "label"
        labels, rows, other_rows = _labels(series(label), len(train.sample.weights), classes)
        for channel in (channel for channel, part in channels if part == "input" and len(rows)):
            values, ordered = series(channel), channel.kind != "ids" or channel.in_order
            held_out = (values[other_rows], labels[other_rows]) if len(other_rows) else None
            if explained := _explained(values[rows], labels[rows], held_out, ordered=ordered, classes=classes):
                feature = channel.column.feature
                column = channel.source or (feature if channel.kind == "length" else channel.name)
                found.append(Leak(feature=feature, column=column, label=label.source, explained=explained))
    return sorted(found, key=lambda leak: -leak.explained)


def _is_scalar(channel: Channel) -> bool:
    """Whether the channel has one value a row."""
    if channel.kind not in ("numbers", "ids"):
        return channel.kind == "length"
    return channel.column.layout == "fixed" and (channel.position is not None or prod(channel.column.shape) == 1)


def _labels(values: np.ndarray, training_rows: int, classes: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's class from 0 or its rank, the training rows to judge by, and the other rows that have a label."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    labelled = np.flatnonzero(np.isfinite(values))
    rows, others = labelled[labelled < training_rows], labelled[labelled >= training_rows]
    uncommon = len(rows) - np.bincount(codes[rows]).max(initial=0)
    step = max(1, min(len(rows) // _ROWS, uncommon // _UNCOMMON_ROWS))
    labels = codes if classes else (np.cumsum(counts) - counts / 2)[codes]
    return labels, rows[::step] if uncommon >= _MIN_UNCOMMON_ROWS else rows[:0], others


def _explained(
    values: np.ndarray,
    labels: np.ndarray,
    held_out: tuple[np.ndarray, np.ndarray] | None,
    *,
    ordered: bool,
    classes: bool,
) -> float | None:
    """How well each row's label is guessed from its value alone, if that is all but perfect."""
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    overall = np.bincount(labels).argmax() if classes else labels.mean()
    guesses = _guesses(codes, counts, labels, overall, ordered=ordered, classes=classes)
    errors, baseline = _errors(guesses[codes], labels, classes), _errors(overall, labels, classes)
    # For classes two standard deviations more, so that luck in a small sample raises no alarm.
    if errors + 2 * sqrt(errors) + 1 > _ERRORS_LEFT * baseline if classes else errors > _VARIANCE_LEFT * baseline:
        return None
    if held_out is not None and not ordered and len(distinct) > _FEW_VALUES:
        # An id such as the user's tells nothing of the other splits if the rows were divided by it.
        others, truth = held_out
        places = distinct.searchsorted(others).clip(max=len(distinct) - 1)
        guessed = np.where(distinct[places] == others, guesses[places], overall)
        if 2 * _errors(guessed, truth, classes) > _errors(overall, truth, classes):
            return None
    return 1 - errors / baseline


def _guesses(
    codes: np.ndarray, counts: np.ndarray, labels: np.ndarray, overall: Any, *, ordered: bool, classes: bool
) -> np.ndarray:
    """The label to guess for each value.

    A rare value would only give its own row's label back. So a rare category gets the guess for all rows, and a rare
    number one that the next numbers support.
    """
    own = _commonest(codes, labels) if classes else np.bincount(codes, labels) / counts
    if not ordered:
        return np.where(counts >= _COMMON_ROWS, own, overall)
    padded = np.pad(own, 1, mode="reflect")
    before, after = padded[:-2], padded[2:]
    supported = np.where(own == after, own, before) if classes else np.median([before, own, after], axis=0)
    return np.where(counts >= max(_COMMON_ROWS, _COMMON_SHARE * len(codes)), own, supported)


def _errors(guessed: Any, labels: np.ndarray, classes: bool) -> float:
    return float(np.sum(guessed != labels if classes else (guessed - labels) ** 2))


def _commonest(codes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The commonest label of each code."""
    width = int(labels.max()) + 1
    pairs, counts = np.unique(codes * width + labels, return_counts=True)
    pairs = pairs[np.lexsort((-counts, pairs // width))]
    return pairs[np.diff(pairs // width, prepend=-1) > 0] % width
