"""A simulated build of 100 TB of clicks on 1,000 workers: tasks at once, staging requests, and the driver's memory.

The driver's code is the real one. It plans all the source, which is a listing of made-up files, and takes a few
segments through every stage. A model stands in for the workers: it is handed each task, counts the requests that the
task would make, and gives back a result with the sizes of one unit that was really prepared.
"""

import argparse
import pickle
import resource
import shutil
import tempfile
import uuid
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import tests.loopback  # noqa: F401
from etl.features.state import VocabularyFile
from etl.pipeline import stages
from etl.pipeline.budget import shared_budget
from etl.pipeline.cluster.dispatch import tasks_in_flight
from etl.pipeline.finish import id_maps
from etl.pipeline.finish.schema import shard_schema_of
from etl.pipeline.finish_stage import finish_segments
from etl.pipeline.fit import counts
from etl.pipeline.fit.extension import FittedVocabulary
from etl.pipeline.plan.commits import first_base, plan_commits
from etl.pipeline.plan.plan import make_plan
from etl.pipeline.prepare import prepare
from etl.pipeline.staging import staging_area
from etl.progress import Progress
from etl.shuffle.merge import RowRange
from etl.shuffle.runs import PAGE, SPAN, Run, page_bytes
from etl.shuffle.sizes import fixed_bytes
from etl.sources.base import Probe, Snapshot
from etl.sources.listing import SourceFile, list_files
from etl.sources.parquet.format import Parquet
from etl.sources.selection import FileSource
from etl.spec.load import load_spec
from etl.storage.manifest import Shard, Span
from etl.storage.records import FileRef
from tests.benchmarks.clicks_data import FEATURES, clicks_table
from tests.inline import PicklingExecutor

WORKERS, WORKER_BYTES, FILE_BYTES, MAX_SIZE = 1000, 8 << 30, 1 << 30, 5_000_000
UPLOAD_PART_BYTES, WORDS, ENTRY_BYTES = 8 << 20, 1 << 48, 20


def ref(size_bytes, folder="staged"):
    return {"path": f"{folder}/{uuid.uuid4().hex}", "size_bytes": int(size_bytes), "checksum": "0" * 16}


class Model(PicklingExecutor):
    """A method for each kind of task, under that task's name."""

    def __init__(self, unit, summary):
        budget = shared_budget([(1, WORKER_BYTES)] * WORKERS, None)
        super().__init__(budget.workers, budget.task_bytes)
        self.unit, self.summary, self.ranges = unit, summary, {}
        [self.run_of_unit] = unit.runs
        self.requests, self.bytes, self.tasks, self.largest_step, self.in_flight_bytes = Counter(), Counter(), 0, 0, 0

    def run(self, step, tasks, progress, weights=None, unit="tasks"):
        self.step, self.tasks, self.largest_step = step, self.tasks + len(tasks), max(self.largest_step, len(tasks))
        if tasks:
            held = min(len(tasks), tasks_in_flight(WORKERS))
            self.in_flight_bytes = max(self.in_flight_bytes, held * len(pickle.dumps(tasks[0])))
        # Through pickle, as from a worker, so that results share nothing in memory.
        return [pickle.loads(pickle.dumps(self.result(task))) for task in tasks]

    def result(self, task):
        return getattr(self, task.func.__name__)(*task.args) if hasattr(self, task.func.__name__) else task()

    def count(self, sizes):
        self.requests[self.step] += len(sizes)
        self.bytes[self.step] += int(sum(sizes))

    def upload(self, size_bytes):
        """With the two requests that frame a large one, and the one that removes the file."""
        parts = -(-int(size_bytes) // UPLOAD_PART_BYTES) or 1
        self.count([size_bytes / parts] * parts + [0] * (1 + 2 * (parts > 1)))

    def merged_entries(self, share):
        """Counted as if no two units had a value in common, in each column whose values keep coming."""
        part = share.high - share.low
        self.count([own.size_bytes for own in share.inputs])
        endless = self.run_of_unit.dictionaries[share.vocabulary][2] > self.run_of_unit.total_rows // 10
        # Each input holds the values of a range of hashes, and the task takes its own part of those.
        entries = [own.entries * min(1, part / self.ranges.get(own.path, 1 << 32)) for own in share.inputs]
        return max(1, int(sum(entries) if endless else max(entries)))

    def _run_batch(self, tasks):
        return [self.result(task) for task in tasks]

    def _prepare_unit(self, context, unit, counted, recalls):
        run = self.run_of_unit
        if recalls:
            self.count([4000])
        else:
            for size_bytes in (run.files[0].size_bytes, self.summary.size_bytes, 4000):
                self.upload(size_bytes)
        file = run.files[0].model_copy(update={"path": f"runs/{uuid.uuid4().hex}"})
        return replace(self.unit, runs=[replace(run, files=(file,))])

    def _merge_files(self, context, refs):
        self.count([own.size_bytes for own in refs])
        self.upload(self.summary.size_bytes)
        return self.summary

    _write_summaries = _merge_files

    def _statistics(self, context, refs, names, version):
        self.count([own.size_bytes for own in refs])
        return self.statistics

    def _density(self, context, share):
        entries, span = self.merged_entries(share), share.high - share.low
        return entries / span, entries * (ENTRY_BYTES - 8) / span

    def _scatter(self, context, share, count):
        entries, path = self.merged_entries(share), uuid.uuid4().hex
        self.upload(entries * ENTRY_BYTES)
        self.ranges[path] = (share.high - share.low) // count
        return [counts.Entries(path, 0, entries * ENTRY_BYTES // count, entries // count)] * count

    def keep_counts(self, context, share, most=None):
        entries = min(self.merged_entries(share), most or 1 << 62)
        self.upload(entries * ENTRY_BYTES)
        return counts.Entries((file := FileRef(**ref(entries * ENTRY_BYTES))).path, 0, file.size_bytes, entries, file)

    def _total(self, context, share):
        return self.keep_counts(context, share, MAX_SIZE)

    def _fit_afresh(self, context, slot, parts, earlier, version):
        values = min(MAX_SIZE, sum(part.entries for part in parts))
        self.count([part.size_bytes for part in parts])
        self.upload(values * ENTRY_BYTES)
        rule = context.vocabularies[slot].rule
        file = VocabularyFile(**ref(values * ENTRY_BYTES), name=rule.name, first_id=3, values=values, sizes={1: values})
        return FittedVocabulary(file)

    def _map(self, context, slot, file, dictionaries):
        self.count([file.size_bytes, *(own.size_bytes for own in dictionaries)])
        self.upload(4 * sum(own.entries for own in dictionaries))
        return uuid.uuid4().hex, []

    def read_merged(self, context, runs, start, count):
        """The maps, indexes and pages that `Merge` would fetch, were the keys spread evenly."""
        for lot in id_maps._neighbours(runs):
            self.count((4 * sum(run.map_sizes for run, _ in lot)).tolist())
        files = [(file, run) for run in runs for file in run.files]
        spans = np.array([(file.rows, file.first, file.last) for file, _ in files], SPAN)
        chosen, wanted = RowRange(start, count).select(spans)
        indexes = []
        for file, run in (files[place] for place in chosen):
            size_bytes = file.rows * fixed_bytes(run.schema.types)
            index = np.zeros(-(-size_bytes // page_bytes(context)), PAGE)
            words, rows = np.linspace(file.first, file.last, len(index) + 1), np.linspace(0, file.rows, len(index) + 1)
            index["first"], index["last"], index["rows"] = words[:-1], words[1:], np.diff(rows.round())
            index["size_bytes"] = size_bytes * file.index_offset // file.loaded_bytes // len(index)
            indexes.append(index)
        pages = np.concatenate(indexes)
        self.count([own.nbytes for own in indexes] + pages["size_bytes"][wanted.select(pages)[0]].tolist())

    def _merge(self, context, runs, wanted, make_finish):
        start, count = wanted
        self.read_merged(context, runs, start, count)
        total, size_bytes = sum(run.total_rows for run in runs), count * fixed_bytes(self.finished.types)
        # Finished rows are taken not to be squeezed at all.
        self.upload(size_bytes)
        own = {
            "loaded_bytes": size_bytes,
            "rows": count,
            "first": WORDS * start // total,
            "last": WORDS * (start + count) // total - 1,
        }
        file = self.run_of_unit.files[0].model_copy(update=ref(size_bytes, "runs") | own | {"index_offset": size_bytes})
        return Run((file,), self.finished, Counter({0: count}), Counter())

    def _write_shards(self, context, fitted, runs, schema, name, cuts):
        self.read_merged(context, runs, cuts[0].start, sum(cut.rows for cut in cuts))
        for _ in cuts:
            self.upload(300)
        index = Span(offset=0, size_bytes=0, checksum="0" * 16)
        place = {"split": "train", "index": index}
        return [Shard(**ref(cut.size_bytes), rows=cut.rows, block_rows=cut.block_rows, **place) for cut in cuts]


@contextmanager
def started(loaded, executor):
    plan = make_plan(loaded, executor, Progress())
    base = first_base(plan)
    with staging_area(plan, base, executor, Progress()) as context:
        [commit] = plan_commits(plan, context, None)
        yield stages.Build(plan, context, executor, Progress()), base, commit


def real_unit(loaded):
    """A unit's result, and what the fit makes of it."""
    with started(loaded, PicklingExecutor(1, shared_budget([(1, WORKER_BYTES)], None).task_bytes)) as (build, *planned):
        _, [segment] = stages.prepare_segments(build, *planned)
        unit = prepare._prepare_unit(segment.context, segment.plan.units[0], True, True)
        fitted = stages.fit_segments(build, *planned, [segment])
    model = Model(unit, unit.summaries[0])
    model.statistics = fitted.features, None
    model.finished = shard_schema_of(build.context, fitted).schema.append(unit.runs[0].schema.field("__order"))
    return model


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--terabytes", type=float, default=100)
    parser.add_argument("--segments", type=int, default=2, help="how many go through every stage")
    options, folder = parser.parse_args(), Path(tempfile.mkdtemp())
    pq.write_table(clicks_table(0, 750_000), folder / "unit.parquet", row_group_size=750_000)
    features = FEATURES | {"sparse": FEATURES["sparse"] | {"max_size": MAX_SIZE}}
    loaded = load_spec(
        {"source": str(folder / "unit.parquet"), "output": f"bucket://{folder}/out", "features": features}
    )
    model = real_unit(loaded)

    [real] = list_files(loaded.spec.source.path, {}, "")
    probe, groups = Parquet().probe(real, 0, {}), round(FILE_BYTES / real.size_bytes)
    count = round(options.terabytes * 1e12 / (groups * real.size_bytes))
    names = (f"day={n // 1000:04}/part-{n:06}.parquet" for n in range(count))
    files = [
        SourceFile(f"s3://bucket/clicks/{name}", name, "train", groups * real.size_bytes, uuid.uuid4().hex)
        for name in names
    ]
    FileSource.snapshot = lambda _: Snapshot(Parquet(), files, {}, len(files))
    Parquet.probe = lambda *_, **__: Probe(
        probe.schema, [probe.parts[0]._replace(start=n, stop=n + 1) for n in range(groups)]
    )
    with started(loaded, model) as (build, base, commit):
        segments, planning_tasks = commit.segments, model.tasks
        print(
            f"{options.terabytes:g} TB: {count:,} files, {len(build.plan.units):,} units, {len(segments)} segments",
            flush=True,
        )
        _, tried = stages.prepare_segments(build, base, replace(commit, segments=segments[: options.segments]))
        before, stats = (
            (model.requests.copy(), model.bytes.copy(), model.tasks),
            [pickle.dumps(segment.stats) for segment in tried],
        )
        every = [replace(tried[0], stats=pickle.loads(stats[n % len(tried)])) for n in range(len(segments))]
        fitted = stages.fit_segments(build, base, commit, every)
        once = model.requests - before[0], model.bytes - before[1], model.tasks - before[2] + planning_tasks
        for segment in tried:
            finish_segments(build, base, commit, [segment], fitted)
            print(f"peak after a segment: {peak_bytes() / 2**30:.2f} GiB", flush=True)
    shutil.rmtree(folder)

    def scaled(total, own):
        return own + (total - own) * len(segments) / len(tried)

    requests, sizes = (
        {step: scaled(all_[step], own[step]) for step in all_}
        for all_, own in zip((model.requests, model.bytes), once, strict=False)
    )
    for step, number in requests.items():
        print(f"{step:32}{number:14,.0f} requests of {sizes[step] / number / 2**20:6.2f} MiB")
    number = sum(requests.values())
    print(f"{'all staging':32}{number:14,.0f} requests of {sum(sizes.values()) / number / 2**20:6.2f} MiB")
    at_once = min(model.largest_step, tasks_in_flight(WORKERS))
    tasks, held_mib = scaled(model.tasks, once[2]), model.in_flight_bytes / 2**20
    print(f"{tasks:,.0f} tasks, at most {at_once:,} at once, which take {held_mib:.0f} MiB")
    print(f"The driver's peak: {peak_bytes() / 2**30:.2f} GiB, the model's included.")


if __name__ == "__main__":
    main()
