"""Modelled workers for scale.py, in the stages that every build has.

The model is handed each task, counts the requests that the task would make, and gives back a result with the sizes of
one unit that was really prepared.
"""

import pickle
import uuid
from collections import Counter
from dataclasses import replace

import numpy as np

from etl.features.state import VocabularyFile
from etl.pipeline.budget import shared_budget
from etl.pipeline.cluster.dispatch import tasks_in_flight
from etl.pipeline.finish import id_maps
from etl.pipeline.fit import counts
from etl.pipeline.fit.extension import FittedVocabulary
from etl.shuffle.merge import RowRange
from etl.shuffle.runs import PAGE, SPAN, Run, page_bytes
from etl.shuffle.sizes import fixed_bytes
from etl.storage.manifest import Shard, Span
from etl.storage.records import FileRef
from tests.inline import PicklingExecutor

WORKERS, WORKER_BYTES, MAX_SIZE = 1000, 8 << 30, 5_000_000
UPLOAD_PART_BYTES, WORDS, ENTRY_BYTES = 8 << 20, 1 << 48, 20


def ref(size_bytes, folder="staged"):
    return {"path": f"{folder}/{uuid.uuid4().hex}", "size_bytes": int(size_bytes), "checksum": "0" * 16}


def row_bytes(schema, variable_bytes=0):
    return fixed_bytes(schema.types) + variable_bytes


class Model(PicklingExecutor):
    """A method for each kind of task, under that task's name."""

    def __init__(self, unit, summary):
        budget = shared_budget([(1, WORKER_BYTES)] * WORKERS, None)
        super().__init__(budget.workers, budget.task_bytes)
        self.unit, self.summary, self.ranges = unit, summary, {}
        [self.run_of_unit] = unit.runs
        self.variable_bytes = self.run_of_unit.variable_bytes.total() // self.run_of_unit.total_rows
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

    def totals(self):
        counters = {"requests": self.requests, "bytes": self.bytes, "tasks": {"": self.tasks}}
        return Counter({(kind, step): count for kind, own in counters.items() for step, count in own.items()})

    def count(self, sizes):
        self.count_all(len(sizes), sum(sizes))

    def count_all(self, requests, size_bytes):
        self.requests[self.step] += int(requests)
        self.bytes[self.step] += int(size_bytes)

    def upload(self, size_bytes):
        """With the two requests that frame a large one, and the one that removes the file."""
        parts = -(-int(size_bytes) // UPLOAD_PART_BYTES) or 1
        self.count_all(parts + 1 + 2 * (parts > 1), size_bytes)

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
            size_bytes = file.rows * row_bytes(run.schema, self.variable_bytes)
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
        total, size_bytes = sum(run.total_rows for run in runs), count * row_bytes(self.finished, self.variable_bytes)
        # Finished rows are taken not to be squeezed at all.
        self.upload(size_bytes)
        own = {
            "loaded_bytes": size_bytes,
            "rows": count,
            "first": WORDS * start // total,
            "last": WORDS * (start + count) // total - 1,
        }
        file = self.run_of_unit.files[0].model_copy(update=ref(size_bytes, "runs") | own | {"index_offset": size_bytes})
        return Run((file,), self.finished, Counter({0: count}), +Counter({0: count * self.variable_bytes}))

    def _write_shards(self, context, fitted, runs, schema, name, cuts):
        self.read_merged(context, runs, cuts[0].start, sum(cut.rows for cut in cuts))
        for _ in cuts:
            self.upload(300)
        index = Span(offset=0, size_bytes=0, checksum="0" * 16)
        place = {"split": "train", "index": index}
        return [Shard(**ref(cut.size_bytes), rows=cut.rows, block_rows=cut.block_rows, **place) for cut in cuts]
