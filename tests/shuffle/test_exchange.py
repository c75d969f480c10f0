from collections import defaultdict
from functools import partial

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import StoreError
from etl.shuffle.exchange import key_words, partition, stage_by_key
from etl.steps.base import StepContext
from etl.storage.store import Store

KEYS = ["user", "city"]


def context_for(folder, task_bytes):
    return StepContext(Store(str(folder)), Store(str(folder / "pending")), task_bytes)


def run_here(step, tasks):
    return [task() for task in tasks]


def events(seed, rows):
    """A third of the rows have one key, and others lack part or all of theirs."""
    rng = np.random.default_rng(seed)
    hot, distinct = rng.random(rows) < 1 / 3, rng.choice([3, 100, 10_000])
    users, cities = rng.integers(0, distinct, rows), rng.choice(["Oslo", "Rome", ""], rows)
    return pa.table(
        {
            "row": np.arange(rows),
            "user": pa.array(np.where(hot, 1, users), mask=~hot & (rng.random(rows) < 0.2)),
            "city": pa.array(np.where(hot, "Oslo", cities), pa.string(), mask=~hot & (rng.random(rows) < 0.2)),
            "note": pa.array(["n" * length for length in rng.geometric(0.1, rows)], pa.string()),
        }
    )


def read(context, part):
    return [row for batch in part.batches(context) for row in batch.to_pylist()]


def exchanged(context, tables, map_tasks, batch_rows):
    """For each table, the rows of each partition."""
    inputs = []
    for table in tables:
        shares = [table.take(rows) for rows in np.array_split(np.arange(len(table)), map_tasks)]
        batches = [[batch.take(np.arange(len(batch))) for batch in share.to_batches(batch_rows)] for share in shares]
        inputs.append([run for share in batches for run in stage_by_key(context, share, KEYS)])
    partitions = partition(context, inputs, run_here, workers=map_tasks, partition_bytes=20_000)
    return [[read(context, part) for part in parts] for parts in zip(*partitions, strict=True)]


def grouped(rows):
    groups = defaultdict(list)
    for row in rows:
        groups[row["user"], row["city"]].append(row)
    return groups


@pytest.mark.parametrize(("seed", "rows"), list(enumerate([0, 1, 40, 400, 700, 1200])))
def test_partitions_hold_whole_groups_in_input_order_at_any_memory_and_workers(tmp_path, seed, rows):
    table = events(seed, rows)
    settings = [(1 << 28, 1, 5000), (1 << 20, 40, 30), (100_000, 3, 100), (30_000, 7, 50)]
    results = [exchanged(context_for(tmp_path, memory), [table], *cuts)[0] for memory, *cuts in settings]
    assert all(result == results[0] for result in results)
    groups = [pair for rows in results[0] for pair in grouped(rows).items()]
    assert len(groups) == len(dict(groups))
    assert dict(groups) == grouped(table.to_pylist())
    assert len(results[0]) > rows // 500


def test_two_inputs_meet_whatever_the_types_of_their_keys(tmp_path):
    left = events(0, 2000)
    right = left.slice(0, 300).set_column(1, "user", left["user"][:300].cast(pa.float32()).fill_null(np.nan))
    right = right.set_column(2, "city", right["city"].dictionary_encode())
    sides = exchanged(context_for(tmp_path, 1 << 20), [left, right, left.slice(0, 0)], 2, 500)
    assert len(sides[0]) > 2
    for left_rows, right_rows, no_rows in zip(*sides, strict=True):
        assert [row["row"] for row in left_rows if row["row"] < 300] == [row["row"] for row in right_rows]
        assert no_rows == []


def test_the_hash_is_pinned_and_tells_the_key_columns_apart():
    assert key_words([pa.array([1, None]), pa.array(["a", "a"])]).tolist() == [212768696357361, 22200389945824]
    words = key_words([pa.array(["a", "b", "ab", "", None, "a"]), pa.array(["b", "a", "", "ab", "a", None])])
    assert len(set(words.tolist())) == 6


def test_a_key_far_larger_than_a_task_is_merged_and_read_within_its_memory(tmp_path):
    rows, task_bytes, read_bytes = 400_000, 1 << 20, []

    class Counting(Store):
        def read(self, *arguments):
            data = super().read(*arguments)
            read_bytes.append(len(data))
            return data

    context = StepContext(Counting(str(tmp_path)), Store(str(tmp_path)), task_bytes)
    batches = (pa.record_batch({"key": [7] * 1000, "row": np.arange(n, n + 1000)}) for n in range(0, rows, 1000))
    runs = stage_by_key(context, batches, ["key"])
    assert max(run.files[0].loaded_bytes for run in runs) < task_bytes / 2
    [[part]] = partition(context, [runs], run_here)
    before, seen = pa.total_allocated_bytes(), 0
    for batch in part.batches(context):
        assert batch["row"].to_pylist() == list(range(seen, seen + len(batch)))
        assert pa.total_allocated_bytes() - before < task_bytes / 2
        seen += len(batch)
    assert seen == rows
    # One pass merges and one reads. No task reads the key from its start to reach its own rows.
    assert sum(read_bytes) < 2.3 * 24 * rows


def test_dask_workers_give_the_same_partitions(tmp_path, client):
    def run_on_dask(step, tasks):
        return client.gather([client.submit(task, pure=False) for task in tasks])

    def rows_of(part):
        return [row for batch in part.batches(context) for row in batch.to_pylist()]

    table, context = events(1, 2000), context_for(tmp_path, 1 << 20)
    staged = run_on_dask("map", [partial(stage_by_key, context, [batch], KEYS) for batch in table.to_batches(50)])
    parts = partition(context, [[run for runs in staged for run in runs]], run_on_dask, partition_bytes=20_000)
    found = run_on_dask("reduce", [partial(rows_of, part) for [part] in parts])
    assert [found] == exchanged(context, [table], 1, 5000)


def test_a_run_whose_index_is_cut_off_is_not_taken_for_a_shorter_one(tmp_path):
    context = context_for(tmp_path, 64 << 20)
    [[part]] = partition(context, [runs := stage_by_key(context, events(0, 50).to_batches(), KEYS)], run_here)
    [file] = runs[0].files
    (tmp_path / file.path).write_bytes((tmp_path / file.path).read_bytes()[: file.index_offset])
    with pytest.raises(StoreError, match="cut off"):
        read(context, part)
