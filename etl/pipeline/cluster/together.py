"""Run the steps of several small segments as common steps, so that they keep all workers busy.

Each segment's driver code runs in a thread. Once all of them wait for tasks, the calling thread runs those as one step.
"""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from etl.pipeline.budget import Budget
from etl.pipeline.cluster.executor import Executor
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size

T = TypeVar("T")
Call = Callable[[Executor], T]

_MOST_CALLS, _UNITS_PER_WORKER = 64, 16


class _Request(NamedTuple):
    number: int
    step: str
    tasks: Sequence[Callable[[], Any]]
    progress: Progress
    weights: Sequence[int]
    unit: str
    answer: Future[list[Any]]


def run_together(executor: Executor, calls: Sequence[Call[T]], units: Sequence[int]) -> list[T]:
    """The results of `calls`, each of which is given an executor. `units` says how many tasks a step of each has."""
    most = _UNITS_PER_WORKER * executor.budget.workers if len(calls) > 1 else 1
    groups = group_by_size(calls, units, max_size=most, max_items=_MOST_CALLS)
    return [result for group in groups for result in (_run(executor, group) if group[1:] else [group[0](executor)])]


class _Requesting(Executor):
    def __init__(self, number: int, budget: Budget, requests: queue.SimpleQueue[_Request | Future[Any]]) -> None:
        self._number, self._budget, self._requests = number, budget, requests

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
        request = _Request(self._number, step, tasks, progress, weights or [1] * len(tasks), unit, Future())
        self._requests.put(request)
        return request.answer.result()


def _run(executor: Executor, calls: Sequence[Call[T]]) -> list[T]:
    requests: queue.SimpleQueue[_Request | Future[Any]] = queue.SimpleQueue()
    waiting: list[_Request] = []
    with ThreadPoolExecutor(len(calls)) as pool:
        started: list[Future[T]] = []
        try:
            for number, call in enumerate(calls):
                started.append(pool.submit(call, _Requesting(number, executor.budget, requests)))
                started[-1].add_done_callback(requests.put)
            running = len(calls)
            while running:
                if isinstance(message := requests.get(), _Request):
                    waiting.append(message)
                else:
                    message.result()
                    running -= 1
                if waiting and len(waiting) == running:
                    _answer(executor, sorted(waiting, key=lambda request: request.number))
                    waiting = []
        finally:
            for request in waiting:
                request.answer.cancel()
            while not all(future.done() for future in started):
                if isinstance(message := requests.get(), _Request):
                    message.answer.cancel()
    return [future.result() for future in started]


def _answer(executor: Executor, requests: Sequence[_Request]) -> None:
    """The step is shown as the first request's, and counts only the tasks that have its unit."""
    first = requests[0]
    tasks = [task for request in requests for task in request.tasks]
    weights = [weight * (request.unit == first.unit) for request in requests for weight in request.weights]
    results = iter(executor.run(first.step, tasks, first.progress, weights, first.unit))
    for request in requests:
        request.answer.set_result(list(islice(results, len(request.tasks))))
