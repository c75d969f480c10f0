"""Progress on standard error: bars on a terminal, plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from etl.progress import LineProgress, Progress
from etl.report.terminal.text import printable

if TYPE_CHECKING:
    from rich import progress as rich


class _Bars(Progress):
    """One bar for each stage, which the stage's steps share."""

    def __init__(self, bars: "rich.Progress") -> None:
        self._bars = bars
        self._tasks: dict[str, rich.TaskID] = {}

    def begin(self, step: str, total: int, unit: str) -> None:
        self._stage = step.partition(":")[0]
        if self._stage not in self._tasks:
            self._tasks[self._stage] = self._bars.add_task(step, unit=unit)
        self._bars.reset(self._tasks[self._stage], total=total, description=step, unit=unit)

    def advance(self, done: int) -> None:
        self._bars.update(self._tasks[self._stage], completed=done)

    def end(self) -> None:
        self._bars.update(self._tasks[self._stage], description=self._stage)

    def note(self, text: str) -> None:
        self._bars.console.print(printable(text), markup=False, highlight=False, emoji=False)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield LineProgress(lambda text: print(printable(text), file=sys.stderr, flush=True))
        return
    from rich import progress as rich
    from rich.console import Console

    columns = (
        rich.TextColumn("{task.description:<22}", markup=False),
        rich.BarColumn(),
        rich.TaskProgressColumn(),
        rich.TextColumn("{task.completed:,.0f} of {task.total:,.0f} {task.fields[unit]}", markup=False),
        rich.TimeRemainingColumn(elapsed_when_finished=True),
    )
    with rich.Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bars:
        yield _Bars(bars)
