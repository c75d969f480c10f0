"""Where a set-up job works: tasks on the build's cluster, which share nothing but staged files."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from etl.storage.store import Store

T = TypeVar("T")


class Site(Protocol):
    @property
    def staging(self) -> Store:
        """Every worker reaches it, and it is emptied when the build ends."""

    @property
    def task_bytes(self) -> int:
        """The memory that one task may use."""

    def run(self, step: str, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """The tasks' results, in order. A task may run more than once."""
