import json
import os
import subprocess
import sys

import pytest

import etl
from etl.pipeline.budget import Budget
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.pipeline.cluster.executor import LocalExecutor
from etl.progress import Progress
from tests.tables import ROW, shard_bytes, spec_for, write

FEATURES = ROW | {"x": {"type": "number", "column": "x"}, "c": {"type": "category", "column": "c"}}
BUILD = """
import etl, json, sys
etl.build(json.loads(sys.argv[1]))
assert "polars" not in sys.modules, "its threads would hang a fork"
print("distributed" in sys.modules)
"""


@pytest.mark.parametrize(("rows", "uses_dask"), [(1000, False), pytest.param(100_000, True, marks=pytest.mark.slow)])
def test_only_a_small_build_does_without_dask_and_the_bytes_are_the_same(client, tmp_path, rows, uses_dask):
    write(tmp_path / "raw" / "a", {"row": range(rows), "x": range(rows), "c": [str(n) for n in range(rows)]})
    alone, shared = (spec_for(tmp_path, FEATURES, output=name) for name in ("alone", "shared"))
    done = subprocess.run([sys.executable, "-c", BUILD, json.dumps(alone)], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == str(uses_dask)
    etl.build(shared, client=client)
    assert shard_bytes(etl.Dataset(alone["output"])) == shard_bytes(etl.Dataset(shared["output"]))


def test_small_work_runs_in_this_process_unless_a_cluster_was_asked_for(client):
    for options, here in [({}, True), ({"client": client}, False)]:
        with DaskExecutor(**options) as executor:
            assert (executor.for_work(small=True).run("step", [os.getpid], Progress()) == [os.getpid()]) is here
    for executor, small in [(DaskExecutor(workers=1), True), (DaskExecutor(), False)]:
        assert executor.for_work(small=small) is executor


def test_a_failing_store_is_asked_again_without_workers_too():
    failures = [etl.StoreError("busy")] * 5

    def task():
        if failures:
            raise failures.pop()
        return "done"

    with LocalExecutor(Budget(1, 1 << 20)) as executor:
        with pytest.raises(etl.StoreError, match="busy"):
            executor.run("step", [task], Progress())
        assert executor.run("step", [task], Progress()) == ["done"]
