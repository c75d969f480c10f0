"""The interface through which stages run their tasks, and `LocalExecutor`, which runs them in this process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Self, TypeVar

from etl.errors import StoreError
from etl.pipeline.budget import Budget
from etl.progress import Progress, ongoing
from etl.shuffle.grouping import group_by_size

T = TypeVar("T")

Check = Callable[[], str | None]
"""A check runs on a worker, and returns what is wrong there, or None."""

RETRIES = 2
_LONG_S = 60
# A batch grows from the least size to the most as long as each worker gets a few.
_LEAST_BATCH_BYTES, _MOST_BATCH_BYTES, _BATCH_TASKS, _BATCHES_PER_WORKER = 4 << 20, 64 << 20, 32, 3


class Executor(ABC):
    """Runs tasks: picklable calls without arguments.

    A task may run twice, also at once or after its step has ended. So it removes only files that it has made itself,
    and writes a file either under a new name or with content that is as good as the other attempt's.
    """

    is_local = True
    """Whether the tasks run on this machine, in processes that the build controls."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    @abstractmethod
    def budget(self) -> Budget:
        """How many tasks run at once, and the memory that each may use."""

    @abstractmethod
    def run(
        self,
        step: str,
        tasks: Sequence[Callable[[], T]],
        progress: Progress,
        weights: Sequence[int] | None = None,
        unit: str = "tasks",
    ) -> list[T]:
        """Return the tasks' results, in order. `progress` counts each task's weight, in `unit`."""

    def run_batched(
        self, step: str, tasks: Sequence[Callable[[], T]], sizes: Sequence[int], progress: Progress
    ) -> list[T]:
        """Like `run`, but send consecutive small tasks as one batch, since scheduling each costs more than its work."""
        share = sum(sizes) // (_BATCHES_PER_WORKER * self.budget.workers)
        most = min(max(share, _LEAST_BATCH_BYTES), _MOST_BATCH_BYTES)
        batches = group_by_size(tasks, sizes, max_size=most, max_items=_BATCH_TASKS)
        results = self.run(step, [partial(_run_batch, batch) for batch in batches], progress, list(map(len, batches)))
        return [result for batch in results for result in batch]

    def send_notes_to(self, progress: Progress) -> None:  # noqa: B027
        """Say there what the executor waits for, even before the first step."""

    def for_work(self, *, small: bool) -> "Executor":
        """The executor to use. `small` work would be done in this process before workers had started."""
        return self

    def dask_scheduler(self) -> object:
        """What Dask is to compute a collection with."""
        return "synchronous"

    def call_everywhere(self, function: Callable[[], None]) -> None:
        """Call `function` in this process, and in every worker that can still be reached."""
        function()

    def require(self, check: Check) -> None:  # noqa: B027
        """Make every worker of an external cluster pass `check`, now and as more join."""

    def stop_tasks(self) -> None:  # noqa: B027
        """After a failure, make sure that no task is still writing."""

    def close(self) -> None:  # noqa: B027
        """Stop the processes and connections that this executor started."""


class LocalExecutor(Executor):
    """Runs tasks one after another in this process, and retries a task whose store failed."""

    def __init__(self, budget: Budget, retries: int = RETRIES) -> None:
        self._budget, self._retries = budget, retries

    @property
    def budget(self) -> Budget:
        return self._budget

    def run(
        self,
        step: str,
        tasks: Sequence[Callable[[], T]],
        progress: Progress,
        weights: Sequence[int] | None = None,
        unit: str = "tasks",
    ) -> list[T]:
        if not len(tasks):
            return []
        # Workers import this module too, and need no tenacity.
        from tenacity import Retrying, retry_if_exception_type, stop_after_attempt

        attempts = stop_after_attempt(1 + self._retries)
        retrying = Retrying(retry=retry_if_exception_type(StoreError), stop=attempts, reraise=True)
        weights, results = weights or [1] * len(tasks), []
        progress.begin(step, sum(weights), unit)
        try:
            with ongoing(progress, f"{step}: still running in this process. --workers would retry a stall", _LONG_S):
                for task, done in zip(tasks, accumulate(weights), strict=True):
                    results.append(retrying(task))
                    progress.advance(done)
        finally:
            progress.end()
        return results


def _run_batch(tasks: Sequence[Callable[[], T]]) -> list[T]:
    return [task() for task in tasks]
