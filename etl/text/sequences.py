"""Many token sequences as flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Sequences:
    ids: np.ndarray
    lengths: np.ndarray
    trained: np.ndarray | None = None
    """For each token, whether the loss covers it. None where it covers all."""

    @classmethod
    def of(cls, arrays: Sequence[np.ndarray]) -> Self:
        lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
        return cls(np.concatenate(arrays) if arrays else np.zeros(0, np.int64), lengths)

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def positions(self) -> np.ndarray:
        """Each token's place in its sequence."""
        return ranges(np.zeros_like(self.lengths), self.lengths)

    def counts(self, flags: np.ndarray) -> np.ndarray:
        """How many tokens of each sequence are flagged."""
        return np.diff(np.flatnonzero(flags).searchsorted(np.cumsum(self.lengths)), prepend=0)

    def cut(self, starts: np.ndarray, lengths: np.ndarray) -> "Sequences":
        """Slice ranges of the flat arrays into new sequences."""
        picks = ranges(starts, lengths)
        return Sequences(self.ids[picks], lengths, None if self.trained is None else self.trained[picks])

    def replaced(self, rows: np.ndarray, others: "Sequences") -> "Sequences":
        """Put the ids of `others` in the place of these rows."""
        starts, lengths = self.starts, self.lengths.copy()
        starts[rows], lengths[rows] = len(self.ids) + others.starts, others.lengths
        return Sequences(np.concatenate([self.ids, others.ids])[ranges(starts, lengths)], lengths)

    def has(self, token: int, *, front: bool) -> np.ndarray:
        """Which sequences start, or end, with the token."""
        found = self.lengths > 0
        found[found] = self.ids[(self.starts if front else np.cumsum(self.lengths) - 1)[found]] == token
        return found

    def without(self, token: int, *, front: bool) -> "Sequences":
        """Take the token off the sequences that start, or end, with it."""
        found = self.has(token, front=front)
        return self.cut(self.starts + found * front, self.lengths - found) if found.any() else self

    def followed_by(self, others: "Sequences") -> "Sequences":
        """Join each sequence to the one in the same place of `others`."""
        starts = np.column_stack([self.starts, len(self.ids) + others.starts]).ravel()
        picks = ranges(starts, np.column_stack([self.lengths, others.lengths]).ravel())
        return Sequences(np.concatenate([self.ids, others.ids])[picks], self.lengths + others.lengths)

    def framed(self, token: int, chosen: np.ndarray, *, front: bool) -> "Sequences":
        """Add a token before or after the chosen sequences. A final token is trained if its neighbour is."""
        places = (self.starts if front else np.cumsum(self.lengths))[chosen]
        trained = self.trained
        if trained is not None:
            trained = np.insert(trained, places, False if front else np.append(trained, False)[places - 1])
        return Sequences(np.insert(self.ids, places, token), self.lengths + chosen, trained)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`arange(start, start + length)` for each pair, joined."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def id_dtype(size: int) -> np.dtype:
    """The narrowest type for ids below `size`."""
    return np.dtype(np.uint8 if size <= 1 << 8 else np.uint16 if size <= 1 << 16 else np.uint32)
