"""The processes of a local cluster: forked from a preloaded one, replaced when they die, and never left behind."""

import json
import os
import signal
import socket
import subprocess
import sys
from functools import partial

import numpy as np
import psutil
import pytest

import etl
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.progress import Progress
from tests.tables import spec_for, write

pytestmark = pytest.mark.slow

FUNCTION = """
import os, pathlib, time
import pyarrow as pa

def add(rows):
    if "HANG_IN" in os.environ and "POLARS_MAX_THREADS" in os.environ:  # in a worker
        pathlib.Path(os.environ["HANG_IN"]).write_text("hanging")
        time.sleep(600)
    seen = f"{hash('text')} {os.environ.get('POLARS_MAX_THREADS')} {pa.default_memory_pool().backend_name}"
    return {"seen": pa.array([seen] * len(rows), pa.string())}
"""


def die_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return "done"


def draw():
    return np.random.random()


def descendants():
    return set(psutil.Process().children(recursive=True))


def command(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2, 3]})
    (tmp_path / "own.py").write_text(FUNCTION)
    spec = spec_for(tmp_path, {"seen": {"type": "copy", "column": "seen"}}, function=f"{tmp_path}/own.py:add")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    return [sys.executable, "-m", "etl", "build", tmp_path / "spec.yaml", "--workers", "2"]


def test_a_dead_worker_is_replaced_and_a_frozen_one_is_ended(tmp_path):
    before = descendants()
    with DaskExecutor(workers=2, memory="2GiB") as executor:
        assert len(set(executor.client.run(draw).values())) == 2
        # Importing Polars starts threads, which the fork of the workers would lose.
        assert not any(executor.client.run(lambda: "polars" in sys.modules).values())
        first = set(executor.client.run(os.getpid).values())
        assert executor.run("die", [partial(die_once, tmp_path / "died")], Progress()) == ["done"]
        executor.client.wait_for_workers(2, timeout=120)
        now = set(executor.client.run(os.getpid).values())
        assert (len(now), len(now & first)) == (2, 1)
        started = descendants() - before
        assert now <= {process.pid for process in started}
        os.kill(min(now & first), signal.SIGSTOP)
    assert [process for process in started if process.is_running()] == []


def test_workers_that_were_never_needed_leave_no_process():
    before = descendants()
    with DaskExecutor(memory="2GiB") as executor:
        executor.for_work(small=False)
        started = descendants() - before
    assert started
    assert [process for process in started if process.is_running()] == []


def test_workers_of_the_command_and_of_the_function_have_the_same_settings(tmp_path):
    subprocess.run(command(tmp_path), check=True, capture_output=True)
    # A caller's default would make the channels to the workers non-blocking.
    socket.setdefaulttimeout(60)
    try:
        etl.build(tmp_path / "spec.yaml", output=tmp_path / "called", workers=1)
    finally:
        socket.setdefaulttimeout(None)
    forked, spawned = (next(iter(etl.Dataset(tmp_path / name).batches(batch_size=1))) for name in ("out", "called"))
    assert list(forked["seen"]) == list(spawned["seen"])
    assert forked["seen"][0].endswith(" 1 system")


def test_workers_end_when_the_command_is_killed(tmp_path):
    os.mkfifo(signs := tmp_path / "signs")
    with psutil.Popen(command(tmp_path), stderr=subprocess.DEVNULL, env=os.environ | {"HANG_IN": str(signs)}) as driver:
        assert signs.read_text() == "hanging"
        started = driver.children(recursive=True)
        driver.kill()
    assert len(started) == 3
    assert [left for left in psutil.wait_procs(started, 20)[1] if left.status() != psutil.STATUS_ZOMBIE] == []
