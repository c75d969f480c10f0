import json
import os
import subprocess
import sys

import pytest

import etl
from etl.pipeline.cluster.executor import Executor
from etl.progress import Progress
from tests.tables import ROW, shard_bytes, spec_for, write

FEATURES = ROW | {"x": {"type": "number", "column": "x"}, "c": {"type": "category", "column": "c"}}
BUILD = """
import etl, json, sys
name = etl.options.__name__
etl.build(json.loads(sys.argv[1]))
assert "polars" not in sys.modules, "its threads would hang a fork"
print("distributed" in sys.modules, name)
"""


@pytest.mark.parametrize(("rows", "uses_dask"), [(30_000, False), (30_001, True)])
def test_only_a_little_build_does_without_dask_and_the_bytes_are_the_same(client, tmp_path, rows, uses_dask):
    write(tmp_path / "raw" / "a", {"row": range(rows), "x": range(rows), "c": [str(n) for n in range(rows)]})
    alone, shared = (spec_for(tmp_path, FEATURES, output=name) for name in ("alone", "shared"))
    done = subprocess.run([sys.executable, "-c", BUILD, json.dumps(alone)], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == f"{uses_dask} etl.options"
    etl.build(shared, client=client)
    assert shard_bytes(etl.Dataset(alone["output"])) == shard_bytes(etl.Dataset(shared["output"]))


def test_a_cluster_that_was_asked_for_gets_even_little_work(client):
    for options, here in [({}, True), ({"workers": 1}, False), ({"client": client}, False)]:
        with Executor(**options) as cluster:
            cluster.for_work(small=True)
            assert (cluster.run("step", [os.getpid], Progress()) == [os.getpid()]) is here


def test_a_failing_store_is_asked_again_without_workers_too():
    failures = [etl.StoreError("busy")] * 5

    def task():
        if failures:
            raise failures.pop()
        return "done"

    with Executor() as cluster:
        cluster.for_work(small=True)
        with pytest.raises(etl.StoreError, match="busy"):
            cluster.run("step", [task], Progress())
        assert cluster.run("step", [task], Progress()) == ["done"]
