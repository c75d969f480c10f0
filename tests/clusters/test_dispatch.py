"""Tasks on the shared workers: the window, the progress, and what a failure leaves running."""

import gc
import os
import time
from collections.abc import Sequence
from functools import partial

import distributed
import pytest

import etl
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.pipeline.cluster.dispatch import tasks_in_flight
from etl.pipeline.cluster.reporting import report
from etl.pipeline.cluster.stalls import elsewhere
from etl.progress import Progress


class Watched(Progress):
    def __init__(self):
        self.done = [0]

    def advance(self, done):
        self.done.append(done)


def test_tasks_are_made_on_demand_and_the_scheduler_holds_only_a_window(client):
    progress, ahead, held = Watched(), [], []

    class Squares(Sequence):
        def __len__(self):
            return 60

        def __getitem__(self, number):
            ahead.append(number + 1 - progress.done[-1])
            held.append(len(client.cluster.scheduler.tasks))
            return partial(pow, number, 2)

    assert DaskExecutor(client=client).run("square", Squares(), progress) == [number**2 for number in range(60)]
    assert (len(ahead), max(ahead)) == (60, tasks_in_flight(2))
    # A result is let go in a message of its own, which may trail the next task.
    assert max(held) <= 2 * tasks_in_flight(2)
    assert progress.done == sorted(progress.done)
    assert tasks_in_flight(1000) < tasks_in_flight(1000 * 64) < 100_000


def test_a_task_can_ask_dask_for_its_worker(client):
    [address] = DaskExecutor(client=client).run("ask", [lambda: distributed.get_worker().address], Progress())
    assert address in client.nthreads()


def endless(folder, number):
    while True:
        with (folder / str(number)).open("a") as file:
            file.write(".")
        report(1)
        time.sleep(0.01)


def refuse(folder):
    while not any(folder.iterdir()):
        time.sleep(0.01)
    raise etl.InputError("no good")


def test_after_a_failure_no_task_of_a_shared_cluster_still_writes(client, tmp_path):
    executor = DaskExecutor(client=client)
    with pytest.raises(etl.InputError, match="no good"):
        executor.run("write", [partial(refuse, tmp_path), partial(endless, tmp_path, 1)], Progress())
    executor.stop_tasks()
    assert not any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values())
    assert executor.run("after", [partial(pow, 2, 3)], Progress()) == [8]


def test_workers_drop_a_failed_step_without_a_garbage_collection(client, tmp_path):
    executor = DaskExecutor(client=client)
    gc.disable()
    try:
        with pytest.raises(etl.InputError, match="no good") as caught:
            executor.run("dropped", [int, partial(refuse, tmp_path), partial(endless, tmp_path, 1)], Progress())
        executor.stop_tasks()
        held = client.run(lambda dask_worker: [str(key) for key in dask_worker.state.tasks])
    finally:
        gc.enable()
    assert [key for keys in held.values() for key in keys if "dropped" in key] == [], caught


def fail(folder, error):
    with (folder / "tries").open("a") as file:
        file.write(".")
    raise error


@pytest.mark.parametrize(("error", "tries"), [(etl.StoreError("x"), 3), (etl.SpecError("x"), 1), (KeyError("x"), 3)])
def test_a_task_is_tried_again_unless_the_input_is_invalid(client, tmp_path, error, tries):
    with pytest.raises(type(error)):
        DaskExecutor(client=client).run("fail", [partial(fail, tmp_path, error)], Progress())
    assert len((tmp_path / "tries").read_text()) == tries


def square_unless_on(pid, number):
    if os.getpid() == pid:
        raise etl.StoreError("s3://bucket/a: Access Denied")
    time.sleep(0.05)
    return number**2


def test_a_worker_that_has_lost_the_store_leaves_its_tasks_to_the_others(client):
    notes, progress, (address, pid) = [], Watched(), min(client.run(os.getpid).items())
    progress.note = notes.append
    tasks = [partial(square_unless_on, pid, number) for number in range(20)]
    assert DaskExecutor(client=client).run("square", tasks, progress) == [number**2 for number in range(20)]
    [note] = (note for note in notes if "Access Denied" in note)
    assert f"on the worker at {address}" in note


@pytest.mark.parametrize(
    ("failed_on", "failing", "expected"),
    [
        (["tcp://a:1"], [], ["tcp://b:1", "tcp://c:1"]),
        (["tcp://a:1"], ["tcp://b:1"], ["tcp://c:1"]),
        (["tcp://a:1"], ["tcp://b:1", "tcp://c:1"], ["tcp://a:2"]),
        (["tcp://a:1", "tcp://b:1"], ["tcp://a:2", "tcp://c:1"], ["tcp://a:2", "tcp://c:1"]),
        (["tcp://a:1", "tcp://a:2", "tcp://b:1", "tcp://c:1"], [], []),
    ],
)
def test_a_retry_prefers_another_host_and_workers_that_still_reach_the_store(failed_on, failing, expected):
    assert elsewhere(["tcp://a:1", "tcp://a:2", "tcp://b:1", "tcp://c:1"], failed_on, failing) == expected
