"""How a task tells of its progress, wherever it runs."""

from collections.abc import Callable
from contextvars import ContextVar

reporter: ContextVar[Callable[[int], None] | None] = ContextVar("reporter", default=None)


def report(amount: int) -> None:
    """Called in a task: this much more of its weight is done. A task that nobody waits for any longer ends here."""
    if send := reporter.get():
        send(amount)
