"""What a set of rules finds of some documents."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pyarrow as pa


class Verdict(NamedTuple):
    failed: Mapping[str, np.ndarray]
    """By rule, in the order in which they apply: a mask of the documents that break it."""
    edited: pa.Array | None = None
    removed_lines: Mapping[str, np.ndarray] = MappingProxyType({})
    """By rule: how many lines each document has lost to it."""


def above(part: np.ndarray, whole: np.ndarray | int, limit: float | None) -> np.ndarray:
    return part / np.maximum(whole, 1) > (np.inf if limit is None else limit)


def below(part: np.ndarray, whole: np.ndarray | int, limit: float | None) -> np.ndarray:
    return part / np.maximum(whole, 1) < (limit or 0)
