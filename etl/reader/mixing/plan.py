"""How many rows a weighted epoch takes of each source and bucket, and in how many steps.

A pass over a source gives each of its rows once, and may span epochs. A step holds one bucket, so a source's pass must
end in all of its buckets before the next begins in any. The epoch is therefore cut into stretches at the ends of
passes. At a cut, the other sources run a little ahead to fill the steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

# Rows that are due are counted in this unit, to keep their fractions.
_UNIT = 1 << 20

# By source, and then by bucket.
Table = Sequence[Sequence[int]]


class Portion(NamedTuple):
    """The rows that a stretch takes of one bucket, by source, and the steps that they make."""

    bucket: int
    rows: Sequence[int]
    steps: int


def apportion(total: int, due: Sequence[int], unit: int, most: Sequence[int]) -> list[int]:
    """Whole numbers that add up to `total`, each near `due / unit` and at most `most`: the largest remainder method."""
    counts = [min(limit, max(0, amount // unit)) for amount, limit in zip(due, most, strict=True)]
    while gap := total - sum(counts):
        sign = 1 if gap > 0 else -1
        room = [limit - count for limit, count in zip(most, counts, strict=True)] if gap > 0 else counts.copy()
        ranked = sorted((sign * (counts[at] * unit - due[at]), at) for at in range(len(due)) if room[at])
        for _, at in ranked[: abs(gap)]:
            counts[at] += sign * min(room[at], max(1, abs(gap) // len(ranked)))
    return counts


def divide(total: int, sizes: Sequence[int]) -> list[int]:
    """Take `total` from `sizes`, in proportion."""
    return apportion(total, [total * size for size in sizes], sum(sizes) or 1, sizes)


def source_quotas(rows: int, parts: Sequence[int], owed: Sequence[int]) -> list[int]:
    """Each source's share of `rows`. With what rounding has left it `owed`, a tiny weight gets its turn."""
    due = [debt + rows * part for debt, part in zip(owed, parts, strict=True)]
    return apportion(rows, due, sum(parts) or 1, [rows if part else 0 for part in parts])


def advanced(sizes: Sequence[int], taken: Sequence[int], rows: int) -> list[int]:
    """The rows taken from each bucket of a source, over all passes, after `rows` more."""
    if not rows:
        return list(taken)
    passes, inside = divmod(sum(taken), sum(sizes))
    if inside + rows >= sum(sizes):
        passes, rows = divmod(sum(taken) + rows, sum(sizes))
        taken = [passes * size for size in sizes]
    unread = [(passes + 1) * size - done for size, done in zip(sizes, taken, strict=True)]
    return [done + more for done, more in zip(taken, divide(rows, unread), strict=True)]


def spans_buckets(sizes: Sequence[int]) -> bool:
    return sum(map(bool, sizes)) > 1


def epoch_steps(sizes: Table, parts: Sequence[int], rows: int, step_rows: Sequence[int]) -> int:
    """The steps of every epoch: enough wherever the passes end, since trainers ask for an epoch's length once."""
    sources = [(own, Fraction(rows * part, sum(parts))) for own, part in zip(sizes, parts, strict=True) if part]
    repeats = max((math.ceil((quota + 1) / sum(own)) for own, quota in sources if spans_buckets(own)), default=0)
    used = [bucket for bucket in range(len(step_rows)) if any(own[bucket] for own, _ in sources)]
    largest, steps = max((step_rows[bucket] for bucket in used), default=1), Fraction(0)
    for bucket in used:
        full = step_rows[bucket]
        expected = sum(quota * own[bucket] / sum(own) for own, quota in sources)
        # A bucket has at most one step that is not full for each repeat, and one at the epoch's end.
        steps += (expected + (repeats + 1) * (full - 1)) / Fraction(full)
        # Rounding moves a row or two of each source between buckets.
        steps += 2 * sum(bool(own[bucket]) for own, _ in sources) * (Fraction(1, full) - Fraction(1, largest))
    return min(rows, math.floor(steps))


@dataclass
class _Pass:
    """The part of a source's pass that lies in the epoch, between two fractions of it."""

    start: float
    end: float
    rows: list[int]
    left: list[int]

    def due(self, bucket: int, time: float) -> int:
        """The rows that are due by then and not yet planned, in `_UNIT`. Negative if the source is ahead."""
        later = self.rows[bucket] * (self.end - time) / (self.end - self.start)
        return self.left[bucket] * _UNIT - round(later * _UNIT)

    def rate(self, bucket: int) -> int:
        return round(_UNIT * self.rows[bucket] / (self.end - self.start)) if self.left[bucket] else 0


def stretches(sizes: Table, taken: Table, quotas: Sequence[int], step_rows: Sequence[int]) -> list[list[Portion]]:
    """The stretches in which the sources give their quotas, in few steps."""
    sources = [_passes(*source) for source in zip(sizes, taken, quotas, strict=True)]
    passes = [next(source) for source in sources]
    # No source runs ahead by more than the shortest pass, or one of many passes would use the others up early.
    pairs = zip(sizes, quotas, strict=True)
    reach = min((sum(own) / quota for own, quota in pairs if quota and spans_buckets(own)), default=1.0)
    found = []
    while True:
        time = min(own.end for own in passes)
        portions = [_portion(passes, bucket, full, time, reach) for bucket, full in enumerate(step_rows)]
        found.append([portion for portion in portions if portion.steps])
        if time == 1:
            return found
        passes = [next(source) if own.end == time else own for source, own in zip(sources, passes, strict=True)]


def lengthened(plan: Sequence[Sequence[Portion]], steps: int, lanes: int) -> list[list[Portion]]:
    """Spread the rows over at least so many steps. Where they suffice, every lane keeps a row in each."""
    portions = [portion for stretch in plan for portion in stretch]
    counts = [portion.steps for portion in portions]
    for fewest in (lanes, 1):
        room = [max(0, sum(portion.rows) // fewest - count) for portion, count in zip(portions, counts, strict=True)]
        added = divide(max(0, min(steps - sum(counts), sum(room))), room)
        counts = [count + more for count, more in zip(counts, added, strict=True)]
    final = iter(counts)
    return [[portion._replace(steps=next(final)) for portion in stretch] for stretch in plan]


def _passes(sizes: Sequence[int], taken: Sequence[int], quota: int) -> Iterator[_Pass]:
    if not quota:
        yield _Pass(0, 1, [0] * len(sizes), [0] * len(sizes))
    done = 0
    while done < quota:
        # Within one bucket, passes follow each other without a cut.
        count = min(quota - done, sum(sizes) - sum(taken) % sum(sizes) if spans_buckets(sizes) else quota)
        after = advanced(sizes, taken, count)
        rows = [stop - start for start, stop in zip(taken, after, strict=True)]
        yield _Pass(done / quota, (done + count) / quota, rows, rows.copy())
        done, taken = done + count, after


def _portion(passes: Sequence[_Pass], bucket: int, full: int, time: float, reach: float) -> Portion:
    """Take a bucket's rows of the passes that end at `time`, and as many of the others' as make full steps."""
    ending = [own.left[bucket] if own.end == time else 0 for own in passes]
    due = [0 if own.end == time else own.due(bucket, time) for own in passes]
    spare = [
        0 if own.end == time else max(0, min(own.left[bucket], -(-own.due(bucket, time + reach) // _UNIT)))
        for own in passes
    ]
    needed, available = sum(ending), sum(ending) + sum(spare)
    nearest = (needed + sum(due) // _UNIT + full // 2) // full
    steps = max(-(-needed // full), min(nearest, available // full))
    filling = min(steps * full, available) - needed
    # All move ahead, or fall behind, by the same time.
    rates = [own.rate(bucket) if most else 0 for own, most in zip(passes, spare, strict=True)]
    due = [amount if most else 0 for amount, most in zip(due, spare, strict=True)]
    gap, speed = filling * _UNIT - sum(due), sum(rates) or 1
    due = [amount + gap * rate // speed for amount, rate in zip(due, rates, strict=True)]
    rows = [last + more for last, more in zip(ending, apportion(filling, due, _UNIT, spare), strict=True)]
    for own, count in zip(passes, rows, strict=True):
        own.left[bucket] -= count
    return Portion(bucket, rows, steps)
