import tempfile
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.shuffle.merge import Merge, RowRange, WordRange
from etl.shuffle.premerge import MAX_RUNS, plan_merges
from etl.shuffle.runs import RunWriter, page_bytes, staged_rows, write_sorted
from etl.shuffle.sizes import fixed_bytes, variable_bytes
from etl.storage.order import stable_order
from etl.storage.store import Store


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=60), min_size=1, max_size=5), st.data())
def test_a_merge_of_any_rows_or_words_is_a_stable_sort(words, data):
    """So few distinct words make ties common, across pages and across runs."""
    with tempfile.TemporaryDirectory() as folder:
        context = SimpleNamespace(
            staging=Store(folder),
            ahead_bytes=data.draw(st.sampled_from([0, 2000])),
            task_bytes=256 * data.draw(st.integers(1, 400)),
            rows=data.draw(st.sampled_from([0, sum(map(len, words))])),
        )
        runs, everything = [], []
        for run_words in words:
            names = ["x" * word + str(len(everything) + i) for i, word in enumerate(run_words)]
            everything += zip(run_words, names, strict=True)
            writer = RunWriter(context)
            writer.add(staged_rows({"name": pa.array(names)}, np.array(run_words, np.uint64)))
            runs.append(writer.flush())
        expected = [name for _, name in sorted(everything, key=lambda pair: pair[0])]
        if data.draw(st.booleans()):
            count = sum(map(len, words[:2]))
            runs[:2] = [write_sorted(context, Merge(context, runs[:2], RowRange(0, count)).pages(count))]
        first, last = sorted(data.draw(st.tuples(st.integers(0, 41), st.integers(0, 41))))
        found = [
            name for page in Merge(context, runs, WordRange(first, last)).pages() for name in page["name"].to_pylist()
        ]
        assert found == [name for name in expected if first <= name.count("x") <= last]
        at = data.draw(st.integers(0, len(expected) - 1))
        stop = data.draw(st.integers(at + 1, len(expected)))
        merge = Merge(context, runs, RowRange(at, stop - at))
        while at < stop:
            count = data.draw(st.integers(1, stop - at))
            assert merge.take(count)["name"].to_pylist() == expected[at : at + count]
            at += count


def test_a_little_excess_merges_few_runs():
    merged = {
        room: sum(len(group) for group in plan_merges([8] * 50, [4] * 50, room) if len(group) > 1)
        for room in (599, 480)
    }
    assert len(plan_merges([8] * 50, [4] * 50, 600)) == 1
    assert 0 < merged[599] < merged[480] < 15


@given(st.lists(st.tuples(st.integers(0, 30), st.integers(1, 10)), min_size=1, max_size=400), st.integers(1, 9000))
def test_merging_in_groups_keeps_the_order_and_the_room_and_comes_to_an_end(runs, room):
    while True:
        groups = plan_merges([maps for maps, _ in runs], [held for _, held in runs], room)
        assert [n for group in groups for n in group] == list(range(len(runs)))
        # Two runs are merged whatever they need.
        assert all(
            len(group) <= 2 or (len(group) <= MAX_RUNS and sum(sum(runs[n]) for n in group) <= room) for group in groups
        )
        if len(groups) == 1:
            break
        assert len(groups) < len(runs)
        runs = [(0, max(runs[n][1] for n in group)) if group[1:] else runs[group[0]] for group in groups]


def test_row_sizes_of_nested_and_sliced_arrays():
    array = pa.array([{"a": ["skipped"], "b": 0}, {"a": ["xy", "z"], "b": 1}, None, {"a": [], "b": 2}]).slice(1)
    assert fixed_bytes([array.type, pa.list_(pa.float32(), 3), pa.bool_()]) == 4 + 8 + 12 + 1
    assert variable_bytes([array]).tolist() == [2 * 4 + 3, 0, 0]
    assert variable_bytes([pa.array([1.0])]) is None


@given(st.lists(st.integers(0, 2**64 - 1) | st.integers(0, 9) | st.integers(2**63, 2**63 + 9)))
def test_the_order_is_that_of_a_stable_sort(words):
    assert stable_order(np.array(words, np.uint64)).tolist() == sorted(range(len(words)), key=words.__getitem__)


@settings(max_examples=20)
@given(st.sampled_from([1, 50, 9000, 2**20, 2**48]), st.sampled_from([1, 3, 2**16]), st.integers(0, 99))
def test_many_words_are_sorted_stably_however_they_are_spread(keys, groups, seed):
    rng = np.random.default_rng(seed)
    words = rng.integers(0, keys, 20_000 * min(groups, 3), np.uint64) | rng.integers(
        0, groups, 20_000 * min(groups, 3), np.uint64
    ) << np.uint64(48)
    assert (stable_order(words) == np.argsort(words, kind="stable")).all()


@given(st.integers(0, 99))
def test_words_that_differ_only_in_their_last_bits_are_sorted(seed):
    rng = np.random.default_rng(seed)
    words = rng.choice(rng.integers(0, 2**63, 900, np.uint64), 2000) + rng.integers(0, 5, 2000, np.uint64)
    assert (stable_order(words) == np.argsort(words, kind="stable")).all()


@given(st.lists(st.integers(1, 10**6), min_size=1, max_size=300), st.integers(64 << 20, 8 << 30))
def test_larger_pages_add_at_most_a_tenth_of_a_task_to_a_merge(run_rows, task_bytes):
    context = SimpleNamespace(staging=Store("."), task_bytes=task_bytes, rows=sum(run_rows))
    least, sizes = page_bytes(context), [page_bytes(context, rows) for rows in run_rows]
    assert least <= min(sizes)
    assert sum(size for size in sizes if size > least) <= task_bytes / 10
    assert page_bytes(context, context.rows) == 3 * least
