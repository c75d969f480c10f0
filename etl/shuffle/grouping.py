"""Group small items of work into tasks. No stored byte may depend on these groups."""

import math
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def group_by_size(
    items: Sequence[T], sizes: Sequence[int], *, count: int = 1, max_size: float = math.inf, max_items: float = math.inf
) -> list[list[T]]:
    """Cut `items` into `count` consecutive groups of about equal size, and further wherever a group would pass a limit.

    No group is empty, so there may be fewer than `count`. An item above `max_size` gets a group to itself.
    """
    groups: list[list[T]] = []
    total_size, before, group_start, last_part = max(1, sum(sizes)), 0, 0, -1
    for item, size in zip(items, sizes, strict=True):
        part = min(count - 1, (before + size // 2) * count // total_size)
        if part != last_part or before + size - group_start > max_size or len(groups[-1]) >= max_items:
            groups.append([])
            group_start = before
        groups[-1].append(item)
        before, last_part = before + size, part
    return groups
