"""A build with `dedup` that dies in any of its steps."""

import random
import shutil
import time
from contextlib import suppress

import pytest

import etl
from etl.pipeline.build import run_build
from etl.spec.load import load_spec
from tests.curation.dedup import built, kept, survivors, texts
from tests.curation.test_near import NEAR, families
from tests.pipeline.histories import DyingExecutor, Killed
from tests.pipeline.test_kills import Machines, kill, until
from tests.tables import ROW, shard_bytes, spec_for, write

pytestmark = pytest.mark.slow
RULES = [{"column": "text", "keep": "last"}, NEAR]


@pytest.mark.parametrize("stream", [False, True])
def test_a_rerun_is_right_though_the_source_has_grown_meanwhile(tmp_path, small_spans, stream):
    documents = families(2, 36)
    files = {name: texts(first, *documents[first : first + 12]) for name, first in zip("abc", (0, 12, 24), strict=True)}
    fresh, _ = built(tmp_path / "fresh", files, dedup=RULES)
    for steps in range(1, 40, 2):
        shutil.rmtree(folder := tmp_path / "later", ignore_errors=True)
        built(folder, {"a": files["a"]}, dedup=RULES)
        write(folder / "raw" / "b.parquet", files["b"])
        with suppress(Killed):
            run_build(load_spec(spec_for(folder, ROW, dedup=RULES)), DyingExecutor(steps), stream=stream)
        if steps % 4 == 1:
            built(folder, dedup=RULES, options={"stream": stream})
        data, _ = built(folder, {"c": files["c"]}, dedup=RULES)
        assert (kept(data), survivors(data)) == (kept(fresh), survivors(fresh)), steps


def test_killed_processes_give_the_same_bytes(tmp_path):
    documents = families(3, 6000)
    for first in range(0, 6000, 2000):
        write(tmp_path / "raw" / f"{first}.parquet", texts(first, *documents[first : first + 2000]))
    whole, broken = (spec_for(tmp_path, ROW, output=name, dedup=RULES) for name in "ab")
    machines, chance = Machines(tmp_path / "scratch"), random.Random(0)
    try:
        driver, pipe = machines.build(whole)
        assert until(pipe, "dedup: compare") == "dedup: compare"
        kill(machines.workers[0])
        machines.mend()
        assert until(pipe).built
        for step in ("dedup: sort by key", "dedup: find clusters"):
            driver, pipe = machines.build(broken)
            until(pipe, step)
            time.sleep(chance.uniform(0, 0.03))
            kill(driver, machines.scheduler, *machines.workers)
        assert until(machines.build(broken)[1]).version == 1
    finally:
        kill(*machines.started)
    first, second = etl.Dataset(whole["output"]), etl.Dataset(broken["output"])
    assert (shard_bytes(first), first.manifest.duplicates) == (shard_bytes(second), second.manifest.duplicates)
