"""What the sort needs to know of the task that it runs in."""

from typing import Protocol

from etl.storage.store import Store


class TaskContext(Protocol):
    @property
    def staging(self) -> Store:
        """Every worker reaches it, and it is emptied when the build ends."""

    @property
    def task_bytes(self) -> int:
        """The memory that one task may use."""

    @property
    def ahead_bytes(self) -> int:
        """How far a task reads ahead of its work."""

    @property
    def rows(self) -> int:
        """The most rows that will be sorted, or 0 if that is not known."""
