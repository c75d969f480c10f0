"""Edges as a source hands them over, and the rules that make a graph of them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

SELF_LOOP, ZERO_WEIGHT, DUPLICATE = "self-loop", "zero weight", "duplicate edge, merged"


class EdgeBatch(NamedTuple):
    sources: pa.Array
    """Node names, as strings without nulls."""
    targets: pa.Array
    weights: np.ndarray | None
    """Finite float64, and not negative."""


@dataclass(frozen=True)
class EdgeRules:
    directed: bool
    keeps_self_loops: bool
    sums_duplicates: bool
    """Otherwise a repeated edge has the largest of its weights."""
    second_order: bool
    """Whether a step will depend on the one before, which takes further arrays."""
