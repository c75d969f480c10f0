"""`kill -9` of a worker or of the whole build, in each step of the joins."""

import random
import time

import pytest

import etl
from tests.joins.builds import busy_case, full_spec, write_tables
from tests.pipeline.test_kills import Machines, kill, until
from tests.tables import shard_bytes

STEPS = ["join: scan keys", "join: read tables", "join: sort by user", "join: match by user", "prepare"]


@pytest.mark.slow
def test_a_build_that_is_killed_in_every_step_gives_the_same_bytes(tmp_path):
    case, given = busy_case(10_000, 40_000)
    write_tables(tmp_path, given, files=3)
    whole, broken = (full_spec(tmp_path, case, name, ["latest_n", "day7", "few0", "fact0"]) for name in "ab")
    machines, chance = Machines(tmp_path / "scratch"), random.Random(0)
    try:
        driver, pipe = machines.build(whole)
        assert until(pipe, "join: match by user") == "join: match by user"
        kill(machines.workers[0])
        machines.mend()
        assert until(pipe).built
        for first in range(len(STEPS)):
            driver, pipe = machines.build(broken)
            # On a busy machine the last kill may have come a step late.
            began = []
            while isinstance(said := pipe.recv(), str) and said not in STEPS[first:]:
                began.append(said)
            time.sleep(chance.uniform(0, 0.03))
            kill(driver, machines.scheduler, *machines.workers)
        assert not set(began) & set(STEPS[:3]), "a rerun repeats steps that had ended"
        assert until(machines.build(broken)[1]).version == 1
    finally:
        kill(*machines.started)
    assert shard_bytes(etl.Dataset(broken["output"])) == shard_bytes(etl.Dataset(whole["output"]))
