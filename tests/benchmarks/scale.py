"""A simulated build of 100 TB on 1,000 workers: tasks at once, staging requests, and the driver's memory.

The driver's code is the real one. It plans all the source, which is a listing of made-up files, deduplicates and joins
all of it, and takes a few segments through every other stage. A model stands in for the workers.
"""

import argparse
import pickle
import resource
import tempfile
import uuid
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import TypeAdapter

import tests.loopback  # noqa: F401
from etl.pipeline import stages
from etl.pipeline.budget import shared_budget
from etl.pipeline.build import _replanned
from etl.pipeline.cluster.dispatch import tasks_in_flight
from etl.pipeline.dedup_stage import deduplicate
from etl.pipeline.finish.schema import shard_schema_of
from etl.pipeline.finish_stage import finish_segments
from etl.pipeline.joins.plan import Broadcasts
from etl.pipeline.plan.commits import first_base, plan_commits
from etl.pipeline.plan.plan import make_plan
from etl.pipeline.prepare import prepare
from etl.pipeline.staging import staging_area
from etl.progress import Progress
from etl.shuffle.runs import Run
from etl.sources.base import Probe
from etl.sources.listing import SourceFile
from etl.sources.parquet.format import Parquet
from etl.sources.selection import FileSource
from etl.spec.load import load_spec
from etl.storage.records import get
from etl.storage.store import Store
from tests.benchmarks import web_data
from tests.benchmarks.clicks_data import FEATURES, clicks_table
from tests.benchmarks.scale_exchanges import ExchangeModel
from tests.benchmarks.scale_model import MAX_SIZE, WORKER_BYTES, WORKERS
from tests.inline import PicklingExecutor

FILE_BYTES, CLICK_ROWS, WEB_ROWS = 1 << 30, 750_000, 5000
# The joined table is this share of the source's size.
TABLE_SHARE = 0.01


def clicks(folder, table=None):
    pq.write_table(table or clicks_table(0, CLICK_ROWS), folder / "unit.parquet", row_group_size=CLICK_ROWS)
    return {"features": FEATURES | {"sparse": FEATURES["sparse"] | {"max_size": MAX_SIZE}}}


def joined_clicks(folder):
    chance, rows = np.random.default_rng(0), np.arange(CLICK_ROWS)
    users = {"user": rows} | {f"I{number}": chance.random(CLICK_ROWS) for number in range(14, 18)}
    pq.write_table(pa.table(users), folder / "users.parquet", row_group_size=CLICK_ROWS)
    table = clicks_table(0, CLICK_ROWS).append_column("user", pa.array(chance.permutation(rows)))
    return clicks(folder, table.append_column("event", pa.array(np.maximum(rows, 1)))) | {
        "tables": {"users": str(folder / "users.parquet")},
        "join": [{"table": "users", "key": "user"}],
        "dedup": {"column": "event"},
    }


def web(folder):
    """Uncompressed, so that the source's size is that of its text."""
    words = np.random.default_rng(0).integers(50_000, size=(WEB_ROWS, 450))
    texts = [" ".join(map("w{}".format, own)) for own in words.tolist()]
    table = pa.table({"id": np.arange(WEB_ROWS), "text": [texts[1], *texts[1:]]})
    pq.write_table(table, folder / "unit.parquet", compression="none", use_dictionary=False)
    return {key: web_data.spec_of("", "")[key] for key in ("dedup", "features")}


WORKLOADS = {"clicks": clicks, "joined": joined_clicks, "web": web}


class Recording(PicklingExecutor):
    """Keeps the first result of each kind of task."""

    def __init__(self):
        super().__init__(1, shared_budget([(1, WORKER_BYTES)], None).task_bytes)
        self.real = {}

    def run(self, step, tasks, *arguments, **options):
        results = super().run(step, tasks, *arguments, **options)
        for task, result in zip(tasks, results, strict=True):
            self.real.setdefault(task.func.__name__, result)
        return results


@contextmanager
def started(loaded, executor, after=lambda stage: None):
    """The build as it is before its first segment is prepared."""
    plan = make_plan(loaded, executor, Progress())
    base = first_base(plan)
    with staging_area(plan, base, executor, Progress()) as context:
        [commit] = commits = plan_commits(plan, context, None)
        build = stages.Build(plan, context, executor, Progress())
        after(f"planning {len(plan.units):,} units, as {len(plan.segments)} segments")
        if plan.binding.dedup:
            build, _ = deduplicate(build, base, commits)
            after("dedup")
        if plan.binding.joins:
            build, _, _ = _replanned(
                lambda _, call, *given: call(*given), build.executor, commits, build, base, commit, {}
            )
            after("the join")
        yield build, base, commit


def real_unit(loaded):
    """The model, with a unit's results and what the fit makes of them."""
    with started(loaded, Recording()) as (build, *planned):
        _, [segment] = stages.prepare_segments(build, *planned)
        unit = prepare._prepare_unit(segment.context, segment.plan.units[0], True, True)
        fitted = stages.fit_segments(build, *planned, [segment])
    model = ExchangeModel(unit, unit.summaries[0] if unit.summaries else None, build.executor.real)
    model.statistics = fitted.features, None
    model.finished = shard_schema_of(build.context, fitted).schema.append(unit.runs[0].schema.field("__order"))
    return model


def make_up_files(model, size_bytes):
    """From now on, each real file stands for a listing of files that repeat its row group."""
    real_snapshot, real_probe, probes = FileSource.snapshot, Parquet.probe, {}

    def snapshot(source):
        [real] = (listed := real_snapshot(source)).files
        stem, groups = Path(real.uri).stem, round(FILE_BYTES / real.size_bytes)
        probes[stem] = real_probe(Parquet(), real, 0, {}), groups
        count = round(size_bytes * (1 if stem == "unit" else TABLE_SHARE) / (groups * real.size_bytes)) or 1
        if stem == "unit":
            rows = probes[stem][0].parts[0].rows
            model.set_source(count, count * groups * rows, rows)
            print(f"{size_bytes / 1e12:g} TB: {count:,} files, {model.rows:,} rows", flush=True)
        names = (f"{n // 1000:04}/part-{n:06}.parquet" for n in range(count))
        files = [
            SourceFile(f"s3://bucket/{stem}/{name}", name, "train", groups * real.size_bytes, uuid.uuid4().hex)
            for name in names
        ]
        return replace(listed, files=files)

    def probe(_, file, *arguments, **options):
        real, groups = probes[file.uri.split("/")[3]]
        return Probe(real.schema, [real.parts[0]._replace(start=n, stop=n + 1) for n in range(groups)])

    FileSource.snapshot, Parquet.probe = snapshot, probe
    # The model counts the removal of a file when it counts its upload.
    Store.remove_all = lambda *_: None


def note_peak(stage):
    print(
        f"The driver's peak after {stage}: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB",
        flush=True,
    )


def simulate(loaded, model, count):
    """Requests and bytes by step, and tasks. Those of `count` segments are scaled up to all."""
    with started(loaded, model, note_peak) as (build, base, commit):
        if joined := build.context.joined:
            model.results = TypeAdapter(list[Run]).validate_json(
                get(joined.work.context.staging, joined.steps[0].results)
            )
        segments, marks = commit.segments, [model.totals()]
        _, tried = stages.prepare_segments(build, base, replace(commit, segments=segments[:count]))
        marks.append(model.totals())
        stats = [pickle.dumps(segment.stats) for segment in tried]
        every = [replace(tried[0], stats=pickle.loads(stats[n % len(tried)])) for n in range(len(segments))]
        fitted = stages.fit_segments(build, base, commit, every)
        marks.append(model.totals())
        for segment in tried:
            finish_segments(build, base, commit, [segment], fitted)
        note_peak("all stages")
    once, total = marks[0] + (marks[2] - marks[1]), model.totals()
    return {key: once[key] + (total[key] - once[key]) * len(segments) / len(tried) for key in total}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", nargs="?", choices=WORKLOADS, default="joined")
    parser.add_argument("--terabytes", type=float, default=100)
    parser.add_argument("--segments", type=int, default=2, help="how many go through every stage")
    options = parser.parse_args()
    # The real unit's table is small, and must be exchanged all the same.
    with tempfile.TemporaryDirectory() as name, mock.patch.object(Broadcasts, "take", return_value=False):
        spec = WORKLOADS[options.workload](Path(name))
        loaded = load_spec({"source": f"{name}/unit.parquet", "output": f"bucket://{name}/out", **spec})
        make_up_files(model := real_unit(loaded), options.terabytes * 1e12)
        totals = simulate(loaded, model, options.segments)
    steps = [step for (kind, step), count in totals.items() if kind == "requests" and count]
    groups = {step: [step] for step in steps} | {
        f"all of {stage or 'the build'}": own
        for stage in ("dedup", "join", "")
        if (own := [s for s in steps if s.startswith(stage)])
    }
    for name, own in groups.items():
        requests, size_bytes = (sum(totals.get((kind, step), 0) for step in own) for kind in ("requests", "bytes"))
        mib, rate = size_bytes / requests / 2**20, requests / options.terabytes
        print(f"{name:28}{requests:14,.0f} requests of {mib:5.2f} MiB,{rate:12,.0f} a terabyte")
    at_once, held_mib = min(model.largest_step, tasks_in_flight(WORKERS)), model.in_flight_bytes / 2**20
    print(f"{totals['tasks', '']:,.0f} tasks, at most {at_once:,} at once, which take {held_mib:.0f} MiB")


if __name__ == "__main__":
    main()
