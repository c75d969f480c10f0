"""What the user sees when the scheduler dies, and while a slow plan is made."""

import json
import os
import pty
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import pytest

import etl
from etl import progress
from etl.pipeline.plan import comparison
from tests.clusters.test_stalls import Notes
from tests.tables import ROW, spec_for, write

# The worker shares the scheduler's process, so a task can kill both.
CLUSTER = """
import distributed, sys
from tornado.ioloop import IOLoop

async def serve():
    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    scheduler = await distributed.Scheduler(port=0, dashboard=False, **place)
    await distributed.Worker(scheduler.address, nthreads=1, memory_limit=0, local_directory=sys.argv[1], **place)
    print(scheduler.address, flush=True)
    await scheduler.finished()

IOLoop().run_sync(serve)
"""
KILL = "import os\ndef f(rows):\n    if len(rows):\n        os.kill(os.getpid(), 9)\n    return {'same': rows['row']}\n"
LOST = "the Dask scheduler was lost"


@contextmanager
def cluster(folder):
    command = [sys.executable, "-c", CLUSTER, str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


@pytest.mark.slow
def test_the_terminal_shows_a_message_and_no_traceback(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1]})
    (tmp_path / "kill.py").write_text(KILL)
    spec = spec_for(tmp_path, {"same": {"type": "copy", "column": "same"}}, function="kill.py:f")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec))
    (ours, theirs), shown = pty.openpty(), b""
    with cluster(tmp_path) as address:
        command = [sys.executable, "-m", "etl", "build", str(tmp_path / "spec.yaml"), "--scheduler", address]
        with subprocess.Popen(command, stdout=theirs, stderr=theirs) as build:
            os.close(theirs)
            with suppress(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
                while data := terminal.read(4096):
                    shown += data
    assert (build.returncode, f"{address}: {LOST}" in shown.decode()) == (1, True), shown.decode()
    assert not [word for word in (b"Traceback", b"Error", b"ERROR", b"Warning") if word in shown], shown.decode()


@pytest.mark.slow
def test_a_frame_that_is_being_computed_gives_the_same_message(tmp_path):
    import dask.dataframe

    frame = dask.dataframe.from_dict({"row": [1]}, npartitions=1)
    frame = frame.map_partitions(lambda rows: os.kill(os.getpid(), 9), meta={"row": "int64"})
    with cluster(tmp_path) as address, pytest.raises(etl.EtlError, match=LOST):
        etl.build(spec_for(tmp_path, ROW), source=frame, scheduler=address)


def test_a_slow_plan_says_what_it_is_doing(tmp_path, monkeypatch):
    class Waited(Notes):
        def note(self, text):
            super().note(text)
            if "2 files so far" in text:
                noted.set()

    for name in "ab":
        write(tmp_path / "raw" / name, {"row": [1]})
    notes, noted, assets = Waited(), threading.Event(), comparison._assets
    monkeypatch.setattr(progress, "FIRST_NOTE_S", 0.001)
    monkeypatch.setattr(comparison, "_assets", lambda *arguments: noted.wait(60) and assets(*arguments))
    etl.plan(spec_for(tmp_path, ROW), progress=notes)
    assert noted.is_set()
    assert notes.text.startswith("plan: listing the source")
