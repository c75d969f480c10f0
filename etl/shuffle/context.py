"""What the sort needs from the task that it runs in, and from the driver."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from etl.storage.store import Store

RunTasks = Callable[[str, Sequence[Callable[[], Any]]], list[Any]]
"""Runs tasks under a name for the progress display, and returns their results in order. A task may run twice."""


class TaskContext(Protocol):
    @property
    def staging(self) -> Store:
        """A store that every worker reaches, and that is emptied when the build ends."""

    @property
    def task_bytes(self) -> int:
        """The memory that one task may use."""

    @property
    def ahead_bytes(self) -> int:
        """How far a task reads ahead of its work."""

    @property
    def rows(self) -> int:
        """The most rows that will be sorted, or 0 if that is not known."""
