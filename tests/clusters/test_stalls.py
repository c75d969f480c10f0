"""Tasks that hang, lag or only take long, and workers that freeze or are paused."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.pipeline.cluster.attempt import has_tasks
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.pipeline.cluster.reporting import report
from etl.pipeline.cluster.stalls import MOST_ATTEMPTS, Attempt, Patience, StallDetector, Watched
from etl.pipeline.cluster.survey import Place, Survey, WorkerStatus
from etl.progress import Progress
from etl.storage.store import Store
from tests.tables import ROW, shard_bytes, spec_for, write


class Notes(Progress):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += f"{text}\n"


def run(client, tasks, timeout):
    # On a busy machine, a worker's first imports take as long as these timeouts.
    client.run(partial(has_tasks, ""))
    client.run(spin, 0)
    notes, executor = Notes(), DaskExecutor(client=client, stall_timeout=timeout)
    try:
        return executor.run("step", tasks, notes), notes.text
    finally:
        executor.stop_tasks()
        wait_until_idle(client)


def wait_until_idle(client):
    while any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()):
        time.sleep(0.05)


def is_first(folder):
    return Store(folder).create("first", str(os.getpid()).encode())


def hang_once(folder):
    if is_first(folder):
        threading.Event().wait()
    return os.getpid()


def test_a_task_that_hangs_once_ends_on_another_worker_and_frees_its_own(client, tmp_path):
    [pid], notes = run(client, [partial(hang_once, tmp_path)], "2s")
    [stuck] = (name for name, own in client.run(os.getpid).items() if own == int((tmp_path / "first").read_text()))
    assert pid != client.run(os.getpid)[stuck]
    assert "step: task 1 of 1 " in notes
    assert f"on the worker at {stuck}" in notes
    assert client.submit(pow, 2, 3, workers=[stuck]).result(60) == 8


def test_a_function_that_always_hangs_fails_the_build_by_file_and_worker(client, tmp_path):
    def hang(rows):
        if len(rows):
            threading.Event().wait()
        return {"same": rows["row"]}

    write(tmp_path / "raw" / "a", {"row": [1]})
    write(tmp_path / "raw" / "b", {"row": [2]})
    notes, spec = Notes(), spec_for(tmp_path, {"same": {"type": "copy", "column": "same"}}, function=hang)
    with pytest.raises(
        etl.EtlError, match=r"which reads .*raw/a and 1 more, .* for 1 s on the worker at tcp"
    ) as caught:
        etl.build(spec, client=client, stall_timeout="1s", progress=notes)
    assert not isinstance(caught.value, etl.InputError)
    assert notes.text.count("Trying it again") == MOST_ATTEMPTS - 1
    assert not (tmp_path / "out").exists()


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        pass


def healthy(seconds):
    """Each way of being busy lasts longer than the timeout."""
    spin(seconds)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(spin, seconds).result()
    busy = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", busy], check=True)
    for _ in range(seconds * 5):
        time.sleep(0.2)
        report(0)
    return "done"


def hold_the_gil(seconds):
    """A child computes for the call, which keeps the worker from sending anything."""
    busy = f"import time\nend = time.time() + {seconds}\nwhile time.time() < end: pass"
    ctypes.PyDLL(None).system(f'{sys.executable} -c "{busy}"'.encode())
    return "done"


@pytest.mark.parametrize(("task", "timeout"), [(partial(healthy, 2), "1.5s"), (partial(hold_the_gil, 6), "4s")])
def test_a_long_task_that_works_never_stalls_nor_does_one_that_waits_behind_it(client, task, timeout):
    results, notes = run(client, [task, task, int], timeout)
    assert results == ["done", "done", 0]
    assert "no progress" not in notes


def lag_once(folder):
    if is_first(folder):
        try:
            while not (folder / "go").exists():
                spin(0.05)
            Store(folder).write("late", b"")
        finally:
            (folder / "ended").touch()
        return "first"
    return "second"


def test_a_straggler_is_overtaken_and_writes_nothing_afterwards(client, tmp_path):
    notes, executor = Notes(), DaskExecutor(client=client, stall_timeout="10s")
    assert executor.run("step", [partial(lag_once, tmp_path), int, int], notes) == ["second", 0, 0]
    assert "step: task 1 of 3 lags behind on the worker at tcp" in notes.text
    while any(
        client.run(lambda dask_worker: any(t.state != "cancelled" for t in dask_worker.state.executing)).values()
    ):
        time.sleep(0.05)
    (tmp_path / "go").touch()
    while not (tmp_path / "ended").exists():
        time.sleep(0.05)
    assert not (tmp_path / "late").exists()


def test_a_worker_that_freezes_in_mid_build_changes_no_byte(client, tmp_path):
    def freeze(rows):
        if len(rows) and is_first(tmp_path / "mark"):
            os.kill(os.getpid(), signal.SIGSTOP)
        return {"same": rows["row"]}

    write(tmp_path / "raw" / "a", {"row": range(100)})
    notes, features = Notes(), ROW | {"same": {"type": "copy", "column": "same"}}
    try:
        result = etl.build(
            spec_for(tmp_path, features, function=freeze), client=client, stall_timeout="10s", progress=notes
        )
    finally:
        os.kill(int((tmp_path / "mark" / "first").read_text()), signal.SIGCONT)
    expected = etl.build(spec_for(tmp_path, features, function=freeze, output="expected"))
    assert shard_bytes(etl.Dataset(result.uri)) == shard_bytes(etl.Dataset(expected.uri))
    assert "which has been silent" in notes.text
    wait_until_idle(client)
    assert not (tmp_path / "out" / "_staging").exists()


def pause(dask_worker):
    dask_worker.status = type(dask_worker.status).paused


@pytest.mark.slow
def test_a_paused_worker_is_restarted_or_else_named():
    with DaskExecutor(workers=1, memory="1GiB") as own:
        held = own.client.scatter("data that a restart would lose")
        own.client.run(pause)
        with pytest.raises(etl.EtlError, match=r"Dask has paused because its memory .* Give the workers more memory"):
            run(own.client, [int], "1s")
        held.release()
        results, notes = run(own.client, [int], "20s")
    assert results == [0]
    assert "Restarting it" in notes


@pytest.mark.parametrize("timeout", ["0", "soon", "10"])
def test_a_timeout_that_cannot_work_is_refused(tmp_path, timeout):
    with pytest.raises(etl.InputError, match="--stall-timeout: "):
        etl.build(spec_for(tmp_path, ROW), stall_timeout=timeout)


@given(st.lists(st.tuples(st.integers(1, 200), st.booleans()), max_size=20))
def test_a_task_stalls_exactly_when_it_has_been_idle_for_the_timeout(pulses):
    detector, task = StallDetector(Patience(300)), Watched(1, {"key": Attempt(0, 0, "a", 0)})
    survey = Survey({"a": WorkerStatus(1, 0, "running", 0, 1, False, None)}, {"key": Place("processing", "a")})
    waiting, now, idle = Watched(1, {"queued": Attempt(0, 0)}), 0, 0
    for seconds, is_active in pulses:
        now, idle = now + seconds, 0 if is_active else idle + seconds
        task.attempts["key"].progress_at = now - idle
        verdicts = [verdict[:3] for verdict in detector.review({0: task, 1: waiting}, survey, now)]
        assert verdicts == [(0, "stalled", "a")] * (idle >= 300)
