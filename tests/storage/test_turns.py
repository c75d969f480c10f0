"""Runs take turns on a dataset."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from etl.errors import EtlError
from etl.storage import heartbeat, running, turns
from etl.storage.store import Store
from etl.storage.turns import AlreadyQueuedError, Turn


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.01)
    monkeypatch.setattr(running, "PAUSE_S", 0.005)
    monkeypatch.setattr(turns, "_PAUSE_S", 0.005)
    return Store(tmp_path)


def test_runs_that_start_together_never_overlap_and_leave_nothing(store, tmp_path):
    inside, seen, dead = [], [], []

    def run(number):
        time.sleep(random.Random(number).random() / 100)
        with Turn(store, str(number)).taken(lambda: None, dead.append):
            inside.append(number)
            time.sleep(0.003)
            seen.append(len(inside))
            inside.remove(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(12)))
    assert (seen, dead, store.files()) == ([1] * 12, [], [])


def test_a_run_is_not_needed_if_an_equal_one_is_waiting(store):
    def run(name, work, waiting):
        with Turn(store, name, work).taken(waiting.set, pytest.fail):
            return name

    with ThreadPoolExecutor(2) as pool, Turn(store, "first", "same").taken(pytest.fail, pytest.fail):
        later = []
        for name, work in (("second", "same"), ("third", "other")):
            later.append(pool.submit(run, name, work, waiting := threading.Event()))
            assert waiting.wait(60)
        with pytest.raises(AlreadyQueuedError):
            run("fourth", "same", threading.Event())
        assert not any(own.done() for own in later)
    assert [own.result() for own in later] == ["second", "third"]


def test_a_silent_run_loses_its_turn_and_stops_when_it_wakes(store, monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 3600)
    monkeypatch.setattr(running, "WATCH_S", 0.02)
    monkeypatch.setattr(turns, "_TRUSTED_S", 0.05)
    silent, dead = Turn(store, "silent"), []
    with silent.taken(pytest.fail, pytest.fail):
        silent.check()
        with Turn(store, "next").taken(lambda: None, dead.append), pytest.raises(EtlError, match="taken its turn"):
            silent.check()
    assert (dead, store.files()) == (["silent"], [])
