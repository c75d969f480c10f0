"""Where features note what became of each record of a chunk."""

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


class Ledger:
    """A record leaves at most once, for the first reason given.

    `rows` is a mask over the chunk, or indices into it. A reason is a short fixed phrase, since it is counted;
    what is particular to a row goes in the detail.
    """

    def __init__(self, size: int, *, filters: bool = True) -> None:
        self.kept = np.ones(size, np.bool_)
        self.filters = filters
        # By feature, what a `LoadingEncoder` has loaded for these records already.
        self.loaded: Mapping[str, Sequence[Any]] = {}
        self.rejections: list[Rejection] = []
        self.filtered: dict[str, int] = {}
        self._amounts: list[tuple[str, np.ndarray]] = []

    def reject(self, rows: np.ndarray, reason: str, detail: Detail = "") -> None:
        """Set bad records aside. `detail` is a text, or a function from a row's index to one."""
        if len(taken := self._take(rows)):
            self.rejections.append(Rejection(taken, reason, detail))

    def filter(self, rows: np.ndarray, reason: str) -> None:
        """Leave out sound records that the spec does not want. `transform` keeps them, so encode them all the same."""
        if self.filters and len(taken := self._take(rows)):
            self.filtered[reason] = self.filtered.get(reason, 0) + len(taken)

    def count(self, name: str, amounts: np.ndarray) -> None:
        """Count something a record, such as truncated tokens. Only kept records add to the total."""
        self._amounts.append((name, amounts))

    def counters(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for name, amounts in self._amounts:
            totals[name] = totals.get(name, 0) + int(amounts[self.kept].sum())
        return totals

    def _take(self, rows: np.ndarray) -> np.ndarray:
        rows = np.asarray(rows)
        indices = np.flatnonzero(rows) if rows.dtype == np.bool_ else np.unique(rows.astype(np.int64))
        indices = indices[self.kept[indices]]
        self.kept[indices] = False
        return indices
