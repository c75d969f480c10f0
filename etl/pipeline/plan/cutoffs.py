"""Where the cut-offs of a split by time lie, given the rows and the previous version."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np

from etl.features.numbers.quantiles import Sketch
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.time_scan import merged, stored_sketch
from etl.pipeline.prepare.splits import SplitAssigner
from etl.storage.splits import SPLIT_TIME, TimeRanges

Cutoffs = tuple[float, ...]

# Cut-offs stay where they would go back only so little: by this share of all rows, and of the smallest split.
_STAY_OF_ALL, _STAY_OF_SPLIT = 0.01, 0.1


def by_last(found: Comparison, moves: SplitAssigner, newest: float) -> Cutoffs:
    lengths = moves.last_lengths
    cutoffs = np.array([moves.axis.after(newest - sum(lengths[first:])) for first in range(len(lengths))])
    return _steadied(found, cutoffs, np.asarray, _STAY_OF_SPLIT * min(lengths))


def by_sketches(found: Comparison, moves: SplitAssigner, new: Iterable[Sketch | None]) -> Cutoffs:
    """The cut-offs, from the sketches of the kept segments' times and those of the `new` ones."""
    kept = (segment for group in found.groups if not group.reason for segment in group.stored)
    total = merged([sketch for sketch in (stored_sketch(found.store, kept), *new) if sketch])
    if moves.last_lengths:
        return by_last(found, moves, total.high[-1] if len(total.high) else 0)
    slack = min(_STAY_OF_ALL, _STAY_OF_SPLIT * min(moves.split.shares))
    return _steadied(found, total.quantiles(moves.bounds)[0], partial(_share_before, total), slack)


def earlier_cutoffs(found: Comparison) -> Cutoffs | None:
    return found.previous.manifest.cutoffs if found.previous and found.is_unchanged(SPLIT) else None


def crossing(found: Comparison, moves: SplitAssigner, times: TimeRanges, cutoffs: Cutoffs) -> str | None:
    """Why a stored segment with these times must be built again, if a cut-off has moved across its rows."""
    if found.previous is None or SPLIT_TIME not in times:
        return None
    for name, before, now in zip(moves.split.names[1:], found.previous.manifest.cutoffs or (), cutoffs, strict=True):
        if any(crosses(before - gap, now - gap, *times[SPLIT_TIME]) for gap in (0, moves.gap)):
            return f"`{name}` now begins {moves.axis.shown_start(now)}"
    return None


def cutoff_notes(moves: SplitAssigner, cutoffs: Cutoffs) -> list[str]:
    places = zip(moves.split.names[1:], cutoffs, strict=True)
    starts = [f"`{name}` {moves.axis.shown_start(cutoff)}" for name, cutoff in places]
    return [f"The splits begin: {', '.join(starts)}."] if starts else []


def _steadied(
    found: Comparison, cutoffs: np.ndarray, position: Callable[[np.ndarray], np.ndarray], slack: float
) -> Cutoffs:
    """Keep the earlier cut-offs if the new ones lie only slightly before them.

    Moving back would hold out rows that were trained on, and all ids would have to be fitted afresh.
    """
    if (earlier := earlier_cutoffs(found)) and (position(np.array(earlier)) - position(cutoffs) <= slack).all():
        cutoffs = np.maximum(cutoffs, earlier)
    return tuple(cutoffs.tolist())


def crosses(before: float, now: float, low: float, high: float) -> bool:
    """Whether a boundary that has moved may have a time from `low` to `high` on its other side."""
    return before != now and low < max(before, now) and high >= min(before, now)


def _share_before(sketch: Sketch, times: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(sketch.count))[sketch.low.searchsorted(times)] / max(1, sketch.count.sum())
