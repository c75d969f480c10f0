"""The edges of a dataset's length buckets, and the bucket that a row belongs to."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from pydantic import model_validator

from etl.storage.records import Record


class Buckets(Record):
    """Range i holds the rows with `edges[i - 1] < length <= edges[i]`. The last, `len(edges)`, is open-ended.

    Each range is a bucket, unless `second_edges[i]` divides it in the same way by the length of `second_column`.
    Buckets are numbered range by range.
    """

    column: str
    edges: tuple[int, ...]
    second_column: str | None = None
    second_edges: tuple[tuple[int, ...], ...] = ()

    @model_validator(mode="after")
    def _divides_each_range(self) -> Self:
        if len(self.second_edges) != (len(self.edges) + 1 if self.second_column else 0):
            raise ValueError("`second_edges` needs `second_column`, and one list for each range of `edges`")
        return self

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column, self.second_column) if self.second_column else (self.column,)

    @property
    def count(self) -> int:
        return len(self.edges) + 1 + sum(map(len, self.second_edges))

    def assign(self, lengths: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's bucket, from the rows' lengths in each of `columns`."""
        ranges = np.searchsorted(np.array(self.edges, np.int64), lengths[0])
        if self.second_column is None:
            return ranges
        # With its range in the high bits, one search counts the second edges of earlier ranges too.
        edges = [number << 32 | edge for number, within in enumerate(self.second_edges) for edge in within]
        return ranges + np.searchsorted(np.array(edges, np.int64), ranges << 32 | lengths[1])
