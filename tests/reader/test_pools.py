"""Sorting within pools: little padding, while batches still change from epoch to epoch and few pools are in memory."""

from itertools import islice

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from etl.storage.arrays import as_lists, to_arrow
from etl.storage.store import Store
from tests.reader.datasets import ids, job, lockstep, make, make_sources, publish, sequences, write_shards

CLIPS, BATCH_ITEMS = 6000, 2000


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Lengths as in speech, with 10 items to the second. Each of the 30 buckets has about 6 batches."""
    lengths = np.clip(10 * np.random.default_rng(0).lognormal(1.8, 0.5, CLIPS), 10, 300).astype(np.int64)
    table = pa.table({"id": np.arange(CLIPS), "x": as_lists(to_arrow(np.ones(lengths.sum(), np.int8)), lengths)})
    edges = np.geomspace(20, 220, 29).astype(int).tolist()
    return make(tmp_path_factory.mktemp("clips"), table, edges=edges, block_rows=8, shard_blocks=100)


def mates(*epochs):
    """For each row, how many others share its batch in all of these epochs."""
    batch_of = np.zeros((CLIPS, len(epochs)), np.int64)
    for column, epoch in zip(batch_of.T, epochs, strict=True):
        for number, batch in enumerate(epoch):
            column[batch["id"]] = number
    _, group, sizes = np.unique(batch_of, axis=0, return_inverse=True, return_counts=True)
    return sizes[group.ravel()] - 1


def test_padding_is_halved_and_most_of_a_rows_batch_mates_change_with_the_epoch(clips, monkeypatch):
    sorting = Batches(clips, max_tokens=BATCH_ITEMS)
    first, second = list(sorting), list(sorting)
    monkeypatch.setattr("etl.reader.epoch.pools.POOL_STEPS", 1)
    plain = Batches(clips, max_tokens=BATCH_ITEMS)
    unsorted = list(plain), list(plain)
    assert len(first) == len(unsorted[0])
    assert sorting.stats.padding < 0.5 * plain.stats.padding
    again, by_chance = (mates(*epochs).sum() / mates(epochs[0]).sum() for epochs in ((first, second), unsorted))
    assert again < min(0.4, 1.6 * by_chance)


def test_lengths_have_no_trend_in_an_epoch_in_a_bucket_or_in_a_batch(clips):
    epoch = list(Batches(clips, max_tokens=BATCH_ITEMS))
    widths, buckets = np.array([(batch["x"].shape[1], batch.bucket) for batch in epoch]).T
    assert max(abs(part.mean() / widths.mean() - 1) for part in np.array_split(widths, 3)) < 0.25
    assert np.mean(buckets[1:] == buckets[:-1]) < 0.12
    in_buckets = [np.diff(widths[buckets == bucket]) for bucket in range(30)]
    for changes in map(np.concatenate, (in_buckets, [np.diff(batch["x_length"]) for batch in epoch])):
        assert 0.4 < np.mean(changes[changes != 0] > 0) < 0.6


def test_the_ranks_of_a_step_get_the_same_range_of_lengths(tmp_path):
    uri = make(tmp_path, sequences(np.random.default_rng(0).integers(1, 41, 1024)), edges=[], block_rows=64)
    for step in lockstep(job(uri, 2, batch_size=64)):
        assert np.ptp(np.concatenate([batch["x_length"] for batch in step])) < 16


def test_the_order_is_the_same_without_the_bucketed_column(clips):
    whole, narrow = (islice(Batches(clips, batch_size=16, columns=names), 20) for names in (None, ["id"]))
    assert ids(whole) == ids(narrow)


def test_few_buckets_have_a_pool_in_memory_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("etl.reader.epoch.steps.SPREAD_STEPS", 8)
    uri = make(tmp_path, sequences(list(range(1, 31)) * 16), edges=range(1, 30), block_rows=16)
    steps, begun = np.zeros(30, np.int64), []
    for batch in Batches(uri, batch_size=1):
        steps[batch.bucket] += 1
        begun.append(np.count_nonzero(steps % 4))
    assert max(begun) <= 8


def test_large_batches_get_smaller_pools(clips, monkeypatch):
    monkeypatch.setattr("etl.reader.epoch.pools.POOL_BYTES", 1)
    assert all(steps == pools for steps, pools in Batches(clips, batch_size=16).state_dict()["pools"])


def test_a_pair_of_rows_is_sorted_by_the_longer(tmp_path):
    store, lengths = Store(tmp_path), np.random.default_rng(0).integers(1, 41, 256)
    table = sequences([1] * 256).append_column("y", sequences(lengths)["x"])
    publish(store, table.schema, [write_shards(store, table, block_rows=64)], edges=[], changes={"x": {"below": "y"}})
    assert max(np.ptp(lengths[batch["id"]]) for batch in Batches(tmp_path, batch_size=32)) < 16


@pytest.mark.parametrize(("before", "after", "steps"), [(1, 1, 5), (1, 3, 9), (2, 1, 3), (3, 2, 1), (2, 2, 8)])
def test_weights_go_on_with_the_rows_that_a_pool_had_left(two_sources, before, after, steps):
    readers = job(two_sources, before, batch_size=4)
    read = [row for step in islice(lockstep(readers), steps) for row in ids(step)]
    readers = job(two_sources, after, readers[0].state_dict(), batch_size=1, weights={"a": 1, "b": 0}, epoch_rows=120)
    left = set(range(60)) - set(read)
    rest = [ids(step) for step in lockstep(readers)]
    assert {row for step in rest[: len(left) // after] for row in step} <= left
    assert left <= {row for step in rest[: len(left) // after + 1] for row in step}


@pytest.fixture(scope="module")
def two_sources(tmp_path_factory):
    lengths = np.random.default_rng(0).integers(1, 20, 100)
    sources = {"a": [sequences(lengths[:60])], "b": [sequences(lengths[60:], 60)]}
    return make_sources(tmp_path_factory.mktemp("sources"), sources, edges=[], block_rows=5)


@pytest.mark.parametrize("pools", [[[4, 2]], [[4, 5]] * 30, [[CLIPS, 2]] * 30])
def test_damaged_pools_in_a_state_are_refused(clips, pools):
    batches = Batches(clips, batch_size=16)
    with pytest.raises(InputError, match="`pools` does not fit"):
        batches.load_state_dict(batches.state_dict() | {"pools": pools})
