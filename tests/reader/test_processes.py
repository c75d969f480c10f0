"""Threads, forks and exits: the reader leaves nothing behind and never hangs."""

import json
import subprocess
import sys
import threading
import time
import weakref

import pytest

from etl.reader.batches import Batches
from tests.reader.datasets import ids, make, numbered

FORK = """
import json, os, sys
from etl.errors import InputError
from etl.reader.batches import Batches

batches = Batches(sys.argv[1], batch_size=4, storage_options=json.loads(sys.argv[2]))
running = iter(batches)
next(running)
if child := os.fork():
    assert os.waitpid(child, 0)[1] == 0
    print("parent", 4 + sum(len(batch["id"]) for batch in running))
else:
    try:
        next(running)
    except InputError as error:
        print("forked" in str(error))
    print("child", sum(len(batch["id"]) for batch in batches), flush=True)
    os._exit(0)
"""


def python(*arguments):
    return subprocess.run([sys.executable, "-c", *arguments], capture_output=True, text=True, timeout=120, check=False)


def reader_threads():
    """Those that are still there after they have had time to end."""
    deadline = time.monotonic() + 20
    while (
        found := [thread for thread in threading.enumerate() if thread.name.startswith("etl-")]
    ) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found


def test_a_forked_child_starts_its_own_pass_and_cannot_continue_its_parents(store_root):
    make(store_root.store, numbered(40), shard_blocks=10)
    done = python(FORK, store_root.uri, json.dumps(store_root.options))
    assert done.stdout.splitlines() == ["True", "child 40", "parent 40"], done.stderr


@pytest.mark.parametrize("steps", [1, 2000])
def test_no_thread_outlives_a_pass(tmp_path, steps):
    batches = Batches(make(tmp_path, numbered(2000), block_rows=100), batch_size=1)
    for batch in batches:
        if batch.step + 1 == steps:
            break
    assert reader_threads() == []


def test_batches_that_the_caller_drops_are_freed(tmp_path):
    alive = weakref.WeakValueDictionary()
    for batch in Batches(make(tmp_path, numbered(2000), block_rows=100), batch_size=1):
        alive[batch.step] = batch["id"]
        # At most as many as may wait in the queue.
        assert len(alive) < 300


def test_two_readers_at_once_do_not_disturb_each_other(tmp_path):
    uri = make(tmp_path, numbered(40))
    training, checking, seen = Batches(uri, batch_size=8), Batches(uri, batch_size=8, shuffle=False), []
    for batch in training:
        seen += ids([batch])
        assert ids(checking) == [*range(40)]
    assert seen == ids(Batches(uri, batch_size=8))


@pytest.mark.slow
def test_the_loader_is_light_and_a_process_ends_cleanly_mid_pass(tmp_path):
    pytest.importorskip("torch")
    script = """
import multiprocessing, sys, torch
from etl.torch import Loader

def busy(batch):
    return torch.ones(300, 300).matrix_power(8).sum()

running = iter(Loader(sys.argv[1], batch_size=1, transform=busy))
next(running)
heavy = {"dask", "distributed", "prefect", "numba", "pandas", "tokenizers"}
print(heavy & set(sys.modules), multiprocessing.active_children())
"""
    done = python(script, make(tmp_path, numbered(2000), block_rows=100))
    assert (done.returncode, done.stdout, done.stderr) == (0, "set() []\n", "")
