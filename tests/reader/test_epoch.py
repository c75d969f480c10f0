"""An epoch is exact, whatever the rows, buckets, ranks and batch sizes, and wherever it is interrupted."""

import json
import tempfile
from contextlib import contextmanager
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.reader.batches import Batches
from etl.storage.store import Store
from tests.reader.datasets import (
    global_batches,
    ids,
    job,
    lockstep,
    make,
    numbered,
    publish,
    sequences,
    write_shards,
)

LONGEST = 12
segments = st.lists(
    st.fixed_dictionaries(
        {"rows": st.integers(0, 45), "block_rows": st.integers(1, 9), "shard_blocks": st.integers(2, 6)}
    ),
    min_size=1,
    max_size=3,
)
layouts = st.tuples(
    segments, st.none() | st.sets(st.integers(0, LONGEST + 2), max_size=3).map(sorted), st.integers(0, 99)
)
worlds = st.integers(1, 5)
sizes = st.one_of(
    st.fixed_dictionaries({"batch_size": st.integers(1, 9)}),
    st.fixed_dictionaries({"max_tokens": st.integers(16, 60), "pad_to_multiple_of": st.sampled_from([None, 3, 8])}),
)
orders = st.fixed_dictionaries({"shuffle": st.booleans(), "seed": st.integers(-1, 2**64), "lanes": st.none() | worlds})


@contextmanager
def dataset(layout):
    """The URI, and each row's length by id."""
    parts, edges, seed = layout
    with tempfile.TemporaryDirectory() as folder:
        store, lengths, written = Store(folder), [], []
        for part in parts:
            added = np.random.default_rng([seed, len(lengths)]).integers(0, LONGEST + 1, part["rows"]).tolist()
            blocks = {"block_rows": part["block_rows"], "shard_blocks": part["shard_blocks"]}
            written.append(write_shards(store, sequences(added, len(lengths)), edges=edges, **blocks))
            lengths += added
        publish(store, sequences([]).schema, written, edges=edges)
        yield folder, lengths


def advance(readers, steps):
    """The first steps, and the one state that all ranks then have."""
    taken = list(islice(lockstep(readers), steps))
    states = [reader.state_dict() for reader in readers]
    assert all(state == states[0] for state in states)
    return taken, states[0]


@given(layouts, worlds, sizes, orders)
def test_every_row_comes_once_in_equal_steps_within_budget(layout, world_size, size, order):
    edges = layout[1] or []
    with dataset(layout) as (uri, lengths):
        readers = job(uri, world_size, **size, **order)
        promised = {len(reader) for reader in readers}
        steps = list(lockstep(readers))
    assert promised == {len(steps)}
    assert sorted(row for step in steps for row in ids(step)) == [*range(len(lengths))]
    assert not any(batch.filler for step in steps[:-1] for batch in step)
    for step in steps:
        assert len({batch.bucket for batch in step}) == 1 or len(ids(step)) <= world_size
        assert sum(batch.filler for batch in step) == max(0, world_size - len(ids(step)))
        assert max(len(batch["id"]) for batch in step) - min(len(batch["id"]) for batch in step) <= 1
        for batch in step:
            assert len(batch["id"]) <= size.get("batch_size", np.inf)
            assert batch["x"].size <= size.get("max_tokens", np.inf)
            assert batch["x"].shape[1] % (size.get("pad_to_multiple_of") or 1) == 0
            for row, values, length in zip(batch["id"], batch["x"].tolist(), batch["x_length"], strict=True):
                assert length == lengths[row]
                assert values == [row + 1] * length + [0] * (len(values) - length)
                assert sum(edge < length for edge in edges) == batch.bucket


@given(layouts, st.lists(st.tuples(worlds, sizes, st.floats(0, 0.9)), min_size=2, max_size=3), orders)
def test_resuming_with_other_ranks_and_sizes_loses_and_repeats_nothing(layout, runs, order):
    with dataset(layout) as (uri, lengths):
        state, seen = None, []
        for world_size, size, share in runs[:-1]:
            readers = job(uri, world_size, state, **size, **order)
            taken, state = advance(readers, int(share * readers[0].steps_left))
            seen += taken
        world_size, size, _ = runs[-1]
        readers = job(uri, world_size, state, **size, **order)
        promised, rest = readers[0].steps_left, list(lockstep(readers))
        following = list(lockstep(readers))
    assert len(rest) == promised
    assert not any(batch.filler for step in (seen + rest)[:-1] for batch in step)
    assert len(following) == len(readers[0])
    for epoch in (seen + rest, following):
        assert sorted(row for step in epoch for row in ids(step)) == [*range(len(lengths))]


@given(layouts, st.permutations([1, 2, 3, 4, 6]), st.floats(0, 0.99), orders)
def test_the_same_global_batch_gives_the_same_global_batches(layout, world_sizes, share, order):
    before, after = world_sizes[:2]
    with dataset(layout) as (uri, lengths):
        # The rows of a bucket that has fewer than there are ranks share steps with other buckets' rows.
        rows = np.bincount(np.searchsorted(layout[1] or [], lengths))
        order = order | {"fixed_shape": bool(((rows > 0) & (rows < max(before, after))).any())}
        whole = list(lockstep(job(uri, before, batch_size=12 // before, **order)))
        head, state = advance(job(uri, before, batch_size=12 // before, **order), int(share * len(whole)))
        tail = list(lockstep(job(uri, after, state, batch_size=12 // after, **order)))
    assert global_batches(head + tail) == global_batches(whole)


def test_resume_continues_exactly_from_every_step_of_two_epochs(tmp_path):
    uri = make(tmp_path, sequences([1, 5, 9, 2, 7] * 8), edges=[2, 6])

    def reader():
        return Batches(uri, batch_size=[4, 3, 2], rank=1, world_size=2)

    def three_epochs(batches):
        while batches.epoch < 3:
            for batch in batches:
                yield (batch.epoch, batch.step, batch["id"].tolist()), json.dumps(batches.state_dict())

    expected, states = zip(*three_epochs(reader()), strict=True)
    assert len(expected) == 3 * len(reader())
    for stop, state in enumerate(states[: 2 * len(reader())], 1):
        resumed = reader()
        resumed.load_state_dict(json.loads(state))
        assert resumed.state_dict() == json.loads(state)
        assert tuple(batch for batch, _ in three_epochs(resumed)) == expected[stop:]


@pytest.mark.parametrize(
    ("rows", "batch_size", "expected"), [(9, 8, [4, 5]), (16, 8, [8, 8]), (17, 8, [5, 6, 6]), (1, 8, [1]), (0, 8, [])]
)
def test_the_last_batch_is_not_tiny(tmp_path, rows, batch_size, expected):
    assert [len(batch["id"]) for batch in Batches(make(tmp_path, numbered(rows)), batch_size=batch_size)] == expected


def test_three_rows_on_four_ranks_take_one_step_with_one_filler(tmp_path):
    uri = make(tmp_path, numbered(3), split="validation")
    (step,) = lockstep(job(uri, 4, split="validation", batch_size=8, mask_key="real"))
    assert [batch.filler for batch in step] == [False, False, False, True]
    assert [batch["real"].tolist() for batch in step] == [[True], [True], [True], [False]]
    assert ids(step) == [0, 1, 2]


@pytest.mark.parametrize("batch_size", [1, 16])
def test_few_rows_in_many_buckets_need_stand_ins_in_one_step(tmp_path, batch_size):
    uri = make(tmp_path, sequences([1 + row % 30 for row in range(86)]), edges=range(1, 30))
    steps = list(lockstep(job(uri, 8, batch_size=batch_size)))
    assert [sum(batch.real_rows for batch in step) for step in steps] == [8] * 10 + [6]
    assert sorted(row for step in steps for row in ids(step)) == [*range(86)]


@given(layouts, worlds, sizes, orders)
def test_with_fixed_shapes_a_bucket_has_one_shape_and_no_row_is_lost(layout, world_size, size, order):
    with dataset(layout) as (uri, lengths):
        readers = job(uri, world_size, fixed_shape=True, **size, **order)
        promised, steps = len(readers[0]), list(lockstep(readers))
    assert len(steps) == promised
    assert sorted(row for step in steps for row in ids(step)) == [*range(len(lengths))]
    shapes = {}
    for step in steps:
        for batch in step:
            shape = {key: (entry.shape, entry.dtype) for key, entry in batch.items()}
            assert shapes.setdefault(step[0].bucket, shape) == shape
            rows = readers[0].batch_sizes[batch.bucket]
            assert batch["row_mask"].tolist() == [row < batch.real_rows for row in range(rows)]
            assert batch["x"].size <= size.get("max_tokens", np.inf)
            for row, values in zip(batch["id"], batch["x"].tolist(), strict=True):
                assert values == [row + 1] * lengths[row] + [0] * (len(values) - lengths[row])


def test_only_the_training_split_is_shuffled_by_default(tmp_path):
    store = Store(tmp_path)
    shards = write_shards(store, numbered(40)) + write_shards(store, numbered(40, 40), split="validation")
    publish(store, numbered(0).schema, [shards])
    assert ids(Batches(tmp_path, "validation", batch_size=7)) == [*range(40, 80)]
    assert ids(Batches(tmp_path, batch_size=7, shuffle=False)) == [*range(40)]
    assert ids(Batches(tmp_path, batch_size=7)) != [*range(40)]


def test_each_epoch_and_seed_has_its_own_order_whatever_the_batch_size(tmp_path):
    uri = make(tmp_path, numbered(200))
    batches = Batches(uri, batch_size=7)
    found = [ids(batches), ids(batches), ids(batches), ids(Batches(uri, batch_size=7, seed=1))]
    assert len(set(map(tuple, found))) == 4
    other = Batches(uri, batch_size=32)
    for _ in range(2):
        other.set_epoch(2)
        assert ids(other) == found[2]


@pytest.mark.parametrize("shuffle", [True, False])
def test_loops_of_a_few_steps_go_through_the_epochs_and_a_look_changes_nothing(tmp_path, shuffle):
    uri = make(tmp_path, sequences([1, 5] * 20), edges=[2])
    capped, whole = (Batches(uri, batch_size=4, shuffle=shuffle) for _ in range(2))
    seen = []
    while capped.epoch < 2:
        looked_at = ids([next(iter(capped))])
        loop = ids(islice(capped, 4))
        assert loop[:4] == looked_at
        seen += loop
    assert seen == ids(whole) + ids(whole)


def test_set_epoch_goes_back_to_the_top_after_a_loop_and_does_nothing_inside_one(tmp_path):
    batches = Batches(make(tmp_path, numbered(40)), batch_size=4)
    head = ids(islice(batches, 2))
    assert (batches.epoch, batches.step, batches.steps_left) == (0, 2, 8)
    batches.set_epoch(0)
    assert batches.steps_left == 10
    running = iter(batches)
    assert ids(islice(running, 2)) == head
    batches.set_epoch(0)
    assert (batches.step, len(ids(running))) == (2, 32)


def test_an_evaluation_that_was_left_early_begins_again(tmp_path):
    batches = Batches(make(tmp_path, numbered(40), split="validation"), "validation", batch_size=4)
    assert ids(islice(batches, 2)) == ids(islice(batches, 2)) == [*range(8)]
    assert ids(batches) == [*range(40)]


def test_fixed_lanes_give_the_same_global_batches_on_any_ranks(tmp_path):
    uri = make(tmp_path, numbered(100))
    one, three = (global_batches(lockstep(job(uri, ranks, batch_size=12 // ranks, lanes=6))) for ranks in (1, 3))
    assert one == three


def test_a_rank_gets_other_rows_each_epoch_even_from_one_block(tmp_path):
    batches = Batches(make(tmp_path, numbered(40), block_rows=64), batch_size=5, rank=0, world_size=4)
    assert len({row for _ in range(30) for row in ids(batches)}) == 40


def test_rows_land_anywhere_and_neighbours_part(tmp_path):
    batches = Batches(make(tmp_path, numbered(512), block_rows=32), batch_size=16)
    places = np.array([np.argsort(ids(batches)) for _ in range(40)])
    # The mean of 40 uniform places has a deviation of 23, and two rows of a 128-row window share 15 batches in 127.
    assert np.abs(places.mean(axis=0) - 255.5).max() < 105
    assert np.mean(places[:, 1:] // 16 == places[:, :-1] // 16) < 0.13


def test_segments_are_mixed_in_proportion_throughout(tmp_path):
    uri = make(tmp_path, numbered(2400), numbered(800, 2400), block_rows=50, shard_blocks=8)
    shares = [np.mean(batch["id"] >= 2400) for batch in Batches(uri, batch_size=100)]
    assert 0.1 < min(shares) <= max(shares) < 0.4


@pytest.mark.parametrize("day_rows", [[100] * 120, [2000] + [60, 130, 25] * 13], ids=["equal", "unequal"])
@pytest.mark.parametrize("world_size", [1, 4])
def test_a_batch_of_many_small_segments_mixes_as_many_as_rows_drawn_at_random(tmp_path, day_rows, world_size):
    firsts, days = np.cumsum([0, *day_rows]), np.repeat(np.arange(len(day_rows)), day_rows)
    uri = make(tmp_path, *map(numbered, day_rows, firsts), block_rows=100)
    batches = Batches(uri, batch_size=250, rank=0, world_size=world_size)
    drawn = [days[batch["id"]] for batch in batches]
    expected = np.sum(1 - (1 - np.array(day_rows) / len(days)) ** len(drawn[0]))
    assert min(len(set(own)) for own in drawn) > 0.8 * expected
    # Each block once, but for the one at which a segment's circle closes, and the footers of larger shards.
    assert batches.stats.requests <= sum(1 if rows <= 100 else 2 + 2 * rows // 100 for rows in day_rows)


def test_segments_whose_blocks_would_not_fit_in_memory_share_streams(tmp_path, monkeypatch):
    monkeypatch.setattr("etl.reader.epoch.mixed.STREAMS_BYTES", 1)
    uri = make(tmp_path, *(numbered(50, 50 * day) for day in range(40)), block_rows=50)
    batches = Batches(uri, batch_size=200)
    found = [batch["id"] for batch in batches]
    assert sorted(np.concatenate(found)) == [*range(2000)]
    # A window takes half a block from each of 8 streams.
    assert all(8 <= len(set(own // 50)) <= 16 for own in found)


def test_the_rows_of_a_small_segment_come_at_other_times_and_ranks_each_epoch(tmp_path):
    uri = make(tmp_path, *(numbered(16, 16 * day) for day in range(20)), block_rows=16)
    batches = Batches(uri, batch_size=16, rank=0, world_size=2)
    assert len({row for _ in range(60) for row in ids(list(batches)[:4])}) == 320


def test_buckets_are_spread_over_the_epoch(tmp_path):
    uri = make(tmp_path, sequences([1] * 300 + [9] * 100), edges=[4], block_rows=20)
    buckets = np.array([batch.bucket for batch in Batches(uri, batch_size=5)])
    assert all(4 <= quarter.sum() <= 6 for quarter in np.split(buckets, 4))
