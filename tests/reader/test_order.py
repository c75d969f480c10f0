"""The order is part of what a saved state means, so it is pinned here. A change needs a new state format."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.reader.batches import Batches
from etl.reader.epoch import shuffle
from etl.reader.epoch.steps import Step, share, usual_lanes
from etl.storage.manifest import Shard, Span
from etl.storage.store import Store, checksum
from tests.reader.datasets import make, publish, sequences

GOLDEN = [
    [12, 54, 14, 26],
    [8, 1, 15, 17],
    [3, 10, 34, 45],
    [11, 30, 28, 42],
    [39, 46, 44, 4],
    [55, 13, 20, 43],
    [37, 0, 40, 2],
]
GOLDEN_FORMAT_1 = [
    [49, 39, 35, 37],
    [36, 31, 50, 34],
    [38, 24, 52, 55],
    [33, 51, 4, 40],
    [32, 2, 0, 53],
    [27, 29, 22, 41],
    [23, 21, 54, 25],
]


def test_the_generator_is_splitmix64():
    # Its first outputs from the seed 0.
    assert [shuffle.derive(0, n) for n in range(3)] == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]


@given(st.integers(0, 300), st.integers(0, 2**64 - 1))
def test_the_array_forms_agree_with_plain_python(count, key):
    assert shuffle.permutation(count, key).tolist() == sorted(range(count), key=lambda n: shuffle.derive(key, n))
    assert shuffle.fractions(count, key).tolist() == [shuffle.fraction(shuffle.derive(key, n)) for n in range(count)]


@given(st.integers(1, 24), st.integers(1, 24), st.integers(0, 100), st.integers(1, 100))
def test_shares_partition_a_step_evenly(lanes, world_size, start, rows):
    shares = [
        [
            row * lanes + run.lane
            for run in share(Step(0, 0, start, start + rows), lanes, rank, world_size)
            for row in range(run.start, run.stop)
        ]
        for rank in range(world_size)
    ]
    assert sorted(position for own in shares for position in own) == [*range(start, start + rows)]
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    if lanes % world_size == 0 or world_size % lanes == 0:
        for rank, own in enumerate(shares):
            assert {position % lanes for position in own} <= set(usual_lanes(lanes, rank, world_size))


@given(st.integers(1, 24), st.integers(1, 24))
def test_the_usual_lanes_are_those_of_an_even_step(lanes, world_size):
    for rank in range(world_size):
        runs = share(Step(0, 0, 0, lanes * world_size), lanes, rank, world_size)
        assert [run.lane for run in runs] == [*usual_lanes(lanes, rank, world_size)]


@pytest.fixture
def pinned(tmp_path):
    lengths = [1, 5, 2, 7, 3, 1, 6] * 6
    return make(tmp_path, sequences(lengths), sequences(lengths[:14], 42), edges=[3], block_rows=3)


def test_the_order_never_changes(pinned):
    batches = Batches(pinned, batch_size=4, seed=7, rank=1, world_size=2)
    batches.set_epoch(3)
    assert [batch["id"].tolist() for batch in batches] == GOLDEN


def test_a_state_of_format_1_resumes(pinned):
    batches = Batches(pinned, batch_size=4, rank=1, world_size=2)
    # Arrow's releases may write other bytes for these rows.
    content = batches.state_dict()["dataset"]["content"]
    batches.load_state_dict(
        {
            "format": 1,
            "dataset": {"uri": "/elsewhere", "split": "train", "version": 1, "content": content, "rows": 56},
            "epoch": 3,
            "shuffle": True,
            "seed": 7,
            "lanes": 2,
            "window_blocks": 4,
            "step": 3,
            "consumed": [8, 16],
            "between_epochs": False,
        }
    )
    assert [batch["id"].tolist() for batch in batches] == GOLDEN_FORMAT_1[3:]


def test_the_content_digest_never_changes(tmp_path):
    store = Store(tmp_path)
    index = Span(offset=0, size_bytes=1, checksum="0")
    shards = [
        Shard(
            path=f"{n}",
            size_bytes=1,
            checksum=f"{n:016x}",
            split="train",
            bucket=n % 2,
            rows=9,
            block_rows=4,
            index=index,
        )
        for n in range(5)
    ]
    publish(store, sequences([]).schema, [shards[:3], shards[3:]], edges=[3])
    listed = "0:{0},{2};1:{1};0:{4};1:{3};".format(*(f"{n:016x}/9/4" for n in range(5)))
    assert Batches(tmp_path, batch_size=1).state_dict()["dataset"]["content"] == checksum(listed.encode())
