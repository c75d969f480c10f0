"""The ledger, in which encoders record which records of a chunk are rejected or filtered out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Detail = str | Callable[[int], str]


@dataclass(frozen=True)
class Rejection:
    rows: np.ndarray
    reason: str
    detail: Detail

    def details(self) -> list[str] | str:
        return [self.detail(int(row)) for row in self.rows] if callable(self.detail) else self.detail


def _nothing(row: int) -> str:
    return ""


class Ledger:
    """Tracks the records of a chunk. A record is dropped at most once, for the first reason given.

    `rows` is a mask over the chunk, or indices into it. A reason is a short fixed phrase, since it is counted;
    what is particular to a row goes in the detail.
    """

    def __init__(self, size: int, *, filters: bool = True) -> None:
        self.kept = np.ones(size, np.bool_)
        self.filters = filters
        # By feature, the items that a `LoadingEncoder` has already loaded for these records.
        self.loaded: Mapping[str, Sequence[Any]] = {}
        self.rejections: list[Rejection] = []
        self.filtered: dict[str, int] = {}
        self.filtered_rows: list[tuple[str, np.ndarray]] = []
        # For examples of filtered records: a record's text, and the place of the record that it duplicates.
        self.text_of: Callable[[int], str] = _nothing
        self.survivor_of: Callable[[int], str] = _nothing
        self.cluster_rows: Sequence[int] = ()
        """A record of each of the largest clusters of duplicates."""
        self.matches: dict[str, tuple[int, int]] = {}
        """By join: how many records had a match, and how many had none."""
        self._amounts: list[tuple[str, np.ndarray]] = []

    def reject(self, rows: np.ndarray, reason: str, detail: Detail = "") -> None:
        """Reject bad records. `detail` is a text, or a function from a row's index to a text."""
        if len(dropped := self._drop(rows)):
            self.rejections.append(Rejection(dropped, reason, detail))

    def filter(self, rows: np.ndarray, reason: str) -> None:
        """Filter out valid records that the spec does not want. Encode them anyway, since `transform` keeps them."""
        if self.filters and len(dropped := self._drop(rows)):
            self.filtered[reason] = self.filtered.get(reason, 0) + len(dropped)
            self.filtered_rows.append((reason, dropped))

    def count(self, name: str, amounts: np.ndarray) -> None:
        """Add an amount for each record, such as its truncated tokens, to a counter. Only kept records count."""
        self._amounts.append((name, amounts))

    def count_matches(self, join: str, matched: np.ndarray) -> None:
        """Count which of the records that are still kept have a match in a join."""
        self.matches[join] = int(np.count_nonzero(matched & self.kept)), int(np.count_nonzero(~matched & self.kept))

    def counters(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for name, amounts in self._amounts:
            totals[name] = totals.get(name, 0) + int(amounts[self.kept].sum())
        return totals

    def _drop(self, rows: np.ndarray) -> np.ndarray:
        rows = np.asarray(rows)
        indices = np.flatnonzero(rows) if rows.dtype == np.bool_ else np.unique(rows.astype(np.int64))
        indices = indices[self.kept[indices]]
        self.kept[indices] = False
        return indices
