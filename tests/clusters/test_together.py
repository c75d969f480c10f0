"""The steps of small segments run as common steps."""

import threading
from functools import partial

import pytest

from etl.pipeline.cluster.together import run_together
from etl.progress import Progress
from tests.inline import PicklingExecutor


class Steps(Progress):
    def __init__(self):
        self.begun = []

    def begin(self, step, total, unit):
        self.begun.append((step, total))


def squares(count, steps, progress, executor):
    return [executor.run(step, [partial(pow, n, 2) for n in range(count)], progress) for step in steps]


def test_each_call_gets_its_own_results_and_a_large_one_runs_alone():
    progress, counts, steps = Steps(), [1, 3, 2, 100], ["ab", "a", "abc", "a"]
    calls = [partial(squares, *own, progress) for own in zip(counts, steps, strict=True)]
    found = run_together(PicklingExecutor(), calls, counts)
    assert found == [[[n * n for n in range(count)]] * len(own) for count, own in zip(counts, steps, strict=True)]
    assert progress.begun == [("a", 6), ("b", 3), ("c", 2), ("a", 100)]


@pytest.mark.parametrize("failing", [lambda _: 1 / 0, lambda executor: executor.run("a", [lambda: 1 / 0], Progress())])
def test_a_failure_ends_all_calls(failing):
    progress, threads = Steps(), set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        run_together(PicklingExecutor(), [partial(squares, 2, "abc", progress), failing], [2, 1])
    assert (len(progress.begun) <= 1, set(threading.enumerate()) <= threads) == (True, True)
