"""Progress reports from inside a task, on any executor."""

from collections.abc import Callable
from contextvars import ContextVar

reporter: ContextVar[Callable[[int], None] | None] = ContextVar("reporter", default=None)


def report(amount: int) -> None:
    """Report that `amount` more of the running task's weight is done. Raises if the task has been cancelled."""
    if send := reporter.get():
        send(amount)
