"""What a version keeps so that later builds give each row the right split, and know which rows leave."""

from collections.abc import Iterable
from typing import ClassVar, Literal

from etl.storage.records import FileRef, Record

# Keys of a segment's `summaries`: its row lists, and the sketch of its times.
ROWS, TIMES = "rows", "times"

TimeRanges = dict[str, tuple[float, float]]
"""The earliest and the latest time of some rows, in the columns that `retain` and `split` go by."""
RETAIN_TIME, SPLIT_TIME = "retain", "split"
IdentityKind = Literal["position", "id", "content", "numbered", "unused"]


class Identity(Record):
    """What tells rows apart. The first build chooses it, and later ones keep it."""

    # `position`: the file's name and the place in it, as in format 1. `id`: one column. `content`: several columns.
    # `numbered`: those, and the row's number among equal rows. `unused`: nothing depends on a row's identity.
    kind: IdentityKind = "position"
    columns: tuple[str, ...] = ()
    # Those of `columns` that hold times, whether a file has them as times or as text.
    times: tuple[str, ...] = ()
    # Under `sources`: the names that a source's rules give to some of `columns`, and under which those are hashed.
    renamed: dict[str, str] = {}  # noqa: RUF012


class Timeline(Record):
    """Where a version stands in time, in microseconds since 1970 or in the column's numbers."""

    UNSETTLED: ClassVar[str] = "unsettled"

    # With `retain`: the earliest time that is retained, and how long a stretch of time one segment should cover.
    horizon: float | None = None
    period: float | None = None
    # A list of the source files whose rows are all older, so that later builds need not open them.
    expired: FileRef | None = None
    # With cut-offs that move forward: the time before which rows are in the first split, and so stay there.
    settled: float | None = None

    def period_of(self, times: TimeRanges) -> int | str | None:
        """Segments with equal results are rebuilt or dropped at about the same time, and so may be merged."""
        if self.settled is not None and SPLIT_TIME in times and times[SPLIT_TIME][1] >= self.settled:
            return self.UNSETTLED
        return int(times[RETAIN_TIME][1] // self.period) if self.period and RETAIN_TIME in times else None


def united(ranges: Iterable[TimeRanges]) -> TimeRanges:
    total: TimeRanges = {}
    for key, (low, high) in (pair for times in ranges for pair in times.items()):
        before = total.get(key, (low, high))
        total[key] = min(before[0], low), max(before[1], high)
    return total
