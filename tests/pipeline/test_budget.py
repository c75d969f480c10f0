import os
import sys

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.options import parse_size
from etl.pipeline import budget
from etl.sources.base import Request
from etl.sources.listing import list_files
from etl.sources.parquet.format import Parquet
from tests.benchmarks.giant_row_group import build_and_measure, write_giant
from tests.benchmarks.measure import measure
from tests.tables import ROW, spec_for, write


@pytest.mark.slow
def test_a_row_group_larger_than_the_budget_builds_within_it(tmp_path):
    """The benchmark `giant_row_group`, scaled down."""
    rows = write_giant(tmp_path / "giant.parquet", 600 << 20)
    run = build_and_measure(tmp_path / "giant.parquet", tmp_path / "out", workers=1, memory="512MiB")
    assert etl.Dataset(tmp_path / "out").rows("train") == rows
    assert run.peak_bytes < 512 << 20 < (tmp_path / "giant.parquet").stat().st_size


def test_long_values_behind_a_small_dictionary_come_in_small_batches(tmp_path):
    column = pa.DictionaryArray.from_arrays(np.zeros(20_000, np.int32), ["x" * 10_000])
    write(tmp_path / "a", {"text": column}, store_schema=False)
    [file] = list_files({"train": [str(tmp_path / "a")]}, {}, "/nowhere")
    probe = Parquet().probe(file, 0, {})
    sizes = [records.rows.nbytes for records in Parquet().read(file, probe.parts, Request(probe.schema, 1 << 20))]
    assert sum(sizes) > 200_000_000
    assert max(sizes) <= 1.1 * (1 << 20)


@pytest.mark.parametrize(
    ("text", "size"), [("2GiB", 2 << 30), ("2g", 2 << 30), ("500 MB", 500_000_000), ("1.5kib", 1536), (7, 7), ("9B", 9)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_the_default_workers_follow_cores_and_memory(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(budget, "_cgroup_values", lambda name: ["max 100000", "650000 100000"] * (name == "cpu.max"))
    assert [budget.local_budget(None, memory).workers for memory in ("64GiB", "2GiB", "600MiB")] == [7, 4, 1]
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "3")
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "400")
    assert (budget.available_cores(), budget.available_memory()) == (3, 1200 << 20)


def test_a_limit_on_an_enclosing_cgroup_counts(tmp_path):
    files = {"proc/self/cgroup": "0::/job/step\n", "sys/fs/cgroup/job/memory.max": "1000\n"}
    for name, text in (files | {"sys/fs/cgroup/job/step/memory.max": "max\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert budget._cgroup_values("memory.max", tmp_path) == ["max", "1000"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"workers": 4, "memory": "1GiB"},
            "4 workers need 1.4 GiB, and the budget is 1.0 GiB. Raise --memory, or lower",
        ),
        ({"memory": "lots"}, "--memory: `lots` is not a size"),
        ({"workers": 0}, "--workers: must be a whole number, 1 or more"),
        ({"workers": 1, "scheduler": "tcp://127.0.0.1:1"}, "only one of"),
    ],
)
def test_impossible_settings_are_refused(tmp_path, options, message):
    with pytest.raises(etl.InputError, match=message):
        etl.build(spec_for(tmp_path, ROW), **options)


@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_keeps_its_environment_and_ports(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2, 3]})
    script = f"""
import os, sys, psutil, etl
from etl.progress import Progress

hosts = set()
class Watch(Progress):
    def end(self):
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            hosts.update(link.laddr.ip for link in process.net_connections() if link.status == "LISTEN")

before = dict(os.environ)
print(etl.build({spec_for(tmp_path, ROW)!r}, workers=1, progress=Watch()).splits["train"].rows)
print(dict(os.environ) == before, hosts, "numba" in sys.modules, "prefect" in sys.modules)
"""
    (tmp_path / "script.py").write_text(script)
    assert measure([sys.executable, tmp_path / "script.py"]).output == "3\nTrue {'127.0.0.1'} False False\n"
