"""Stop a cancelled task at its next request to a store, so that it writes nothing after its build has ended."""

from collections.abc import Callable
from contextvars import ContextVar

is_cancelled: ContextVar[Callable[[], bool]] = ContextVar("is_cancelled", default=bool)


class Cancelled(BaseException):
    """The build has failed, or has the task's result already. No handler of errors is to catch this."""


def stop_if_cancelled() -> None:
    if is_cancelled.get()():
        raise Cancelled
