"""`kill -9` of a worker, the scheduler or the whole build, at seeded moments."""

import multiprocessing
import random
import time
from collections import Counter
from dataclasses import replace

import pytest

import etl
from etl.features.copy import CopyEncoder
from tests.pipeline import victims
from tests.pipeline.nightly import Night

pytestmark = pytest.mark.slow

STEPS = ["prepare", "fit: count values", "fit: rank values", "finish: map ids", "finish: regroup", "finish"]
# Each victim dies once in each step. `python -m tests.soak` kills many more.
KILLS = 3 * len(STEPS)


class Machines:
    def __init__(self, folder):
        self._context, self._folder = multiprocessing.get_context("forkserver"), str(folder)
        self._context.set_forkserver_preload(["tests.pipeline.warm"])
        self.started, self.scheduler, self.workers = [], None, []

    def start(self, target, *arguments):
        self.started.append(self._context.Process(target=target, args=arguments, daemon=True))
        self.started[-1].start()
        return self.started[-1]

    def mend(self):
        if not (self.scheduler and self.scheduler.is_alive()):
            kill(*self.workers)
            ours, theirs = self._context.Pipe()
            self.scheduler = self.start(victims.scheduler, theirs)
            self.address = ours.recv()
        self.workers = [own for own in self.workers if own.is_alive()]
        self.workers += [self.start(victims.worker, self.address, self._folder) for _ in range(2 - len(self.workers))]

    def build(self, spec):
        self.mend()
        ours, theirs = self._context.Pipe()
        return self.start(victims.driver, spec, self.address, theirs), ours


def kill(*processes):
    for process in processes:
        process.kill()
        process.join()


def until(pipe, step=None):
    """The step once it begins, or else the build's result or error."""
    while True:
        assert pipe.poll(180), "the build hangs"
        if not isinstance(said := pipe.recv(), str) or said == step:
            return said


def test_seeded_kills_tear_no_version_and_lose_no_row(tmp_path, monkeypatch):
    monkeypatch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=victims.UNIT_ROWS))
    night = Night(tmp_path, files=8, rows=victims.UNIT_ROWS, shard_size="64KiB")
    machines, chance, kills, reused = Machines(tmp_path / "scratch"), random.Random(0), Counter(), 0
    try:
        while kills.total() < KILLS:
            victim, step = ("worker", "scheduler", "all")[kills.total() % 3], STEPS[kills.total() // 3 % len(STEPS)]
            driver, pipe = machines.build(night.fresh())
            assert until(pipe, step) == step
            # The last step is followed by the commit, which has none of its own.
            time.sleep(chance.uniform(0, 0.4 if step in ("prepare", "finish") else 0.03))
            if not driver.is_alive():
                continue
            kills[victim] += 1
            if victim == "worker":
                kill(chance.choice(machines.workers))
                machines.mend()
                assert until(pipe).built
            elif victim == "scheduler":
                kill(machines.scheduler)
                outcome = until(pipe)
                assert not isinstance(outcome, etl.InputError), outcome
            else:
                kill(driver, machines.scheduler, *machines.workers)
            driver.join()
            version = night.whole_version()
            result = until(machines.build(night.spec("out"))[1])
            assert (result.built, night.whole_version()) == (version == 1, 2)
            reused += any("An earlier attempt had prepared" in note for note in result.notes)
    finally:
        kill(*machines.started)
    print(f"{dict(kills)}, and {reused} reruns reused units")
    assert reused >= KILLS // 3
