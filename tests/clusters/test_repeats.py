"""Any task may be a straggler: it runs beside its copy, or goes on after the build has moved on."""

from contextlib import suppress

import pytest

import etl
from etl.pipeline.build import run_build
from etl.progress import Progress
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor, build_inline
from tests.soak import workloads
from tests.tables import shard_bytes


class Repeating(PicklingExecutor):
    """Runs each task twice, and once more after the next step. Nothing stops that late attempt from writing."""

    late = ()

    def run(self, step, tasks, progress, weights=None, unit="tasks"):
        results = super().run(step, tasks, progress, weights, unit)
        super().run(step, tasks, Progress())
        for task in self.late:
            with suppress(etl.EtlError, FileNotFoundError):  # its inputs may be gone
                super().run(step, [task], Progress())
        self.late = list(tasks) or self.late
        return results


@pytest.mark.slow
@pytest.mark.parametrize("add", [workloads.joins, workloads.dedup, workloads.sources, workloads.graph_holdout])
def test_repeated_and_late_tasks_change_no_byte(tmp_path, add):
    for night in range(2):
        spec = add(tmp_path, night)
        once = build_inline(spec | {"output": str(tmp_path / "once")})
        twice = run_build(load_spec(spec | {"output": str(tmp_path / "twice")}), Repeating())
        assert shard_bytes(etl.Dataset(twice.uri)) == shard_bytes(etl.Dataset(once.uri))
        assert twice.accounts == once.accounts
