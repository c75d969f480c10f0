"""The loader's `weights`, `temperature`, `epoch_rows` and `source`, case by case."""

import pickle
from collections import Counter
from itertools import islice

import pytest

import etl
from etl.errors import InputError
from etl.reader.batches import Batches
from etl.storage.manifest import NamedSource
from etl.storage.store import Store
from tests.reader.datasets import ids, job, lockstep, make, make_sources, numbered, publish, sequences, write_shards

SOURCES = {"web": [numbered(60), numbered(30, 60)], "books": [numbered(10, 1000)]}
LAYOUT = {"block_rows": 8, "shard_blocks": 20}


@pytest.fixture
def uri(tmp_path):
    return make_sources(tmp_path, SOURCES, weights={"web": 3, "books": 1}, **LAYOUT)


def by_source(rows):
    return Counter(row // 1000 for row in rows)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {0: 75, 1: 25}),
        ({"weights": {"web": 0.1, "books": 0.9}}, {0: 10, 1: 90}),
        ({"weights": {"web": 0, "books": 1e308}, "epoch_rows": 30}, {1: 30}),
        ({"temperature": 1}, {0: 90, 1: 10}),
        ({"temperature": 2, "epoch_rows": 40}, {0: 30, 1: 10}),
        ({"temperature": 1e-3}, {0: 100}),
        ({"weights": False}, {0: 90, 1: 10}),
        ({"shuffle": False}, {0: 90, 1: 10}),
        ({"source": "books"}, {1: 10}),
        ({"source": "books", "epoch_rows": 25}, {1: 25}),
    ],
)
def test_an_epoch_has_these_rows_of_each_source(uri, options, expected):
    assert by_source(ids(Batches(uri, batch_size=16, **options))) == expected


def test_every_rank_gets_a_mix_that_is_spread_over_its_batch(uri):
    state = Batches(uri, batch_size=16, epoch_rows=96).state_dict()
    for reader in (*job(uri, 2, batch_size=8, epoch_rows=96), *job(uri, 2, state, batch_size=8, epoch_rows=96)):
        assert {tuple(by_source(ids([batch])[half : half + 4])[1] for half in (0, 4)) for batch in reader} == {(1, 1)}


def test_the_order_that_saved_states_depend_on_stays(uri):
    assert [ids(islice(reader, 2)) for reader in job(uri, 2, batch_size=2, seed=1)] == [
        [83, 1004, 81, 82],
        [18, 44, 75, 1003],
    ]


def test_a_tiny_weight_gets_its_rows_over_the_epochs(uri):
    batches = Batches(uri, batch_size=50, weights={"web": 499, "books": 1})
    assert sum(by_source(ids(batches))[1] for _ in range(10)) == 2


def test_an_epoch_that_is_left_early_loses_no_rows(uri):
    batches, rows = Batches(uri, batch_size=4), []
    for epoch in range(6):
        batches.set_epoch(epoch)
        rows += ids(islice(batches, 5))
    assert sorted(row for row in rows if row < 1000) == [*range(90)]


def test_a_state_saved_on_the_last_step_keeps_its_places_when_that_epoch_is_set_again(uri):
    straight, resumed = Batches(uri, batch_size=20), Batches(uri, batch_size=20)
    list(straight)
    resumed.load_state_dict(straight.state_dict())
    resumed.set_epoch(0)
    assert (ids(resumed), ids(pickle.loads(pickle.dumps(resumed)))) == ([], ids(straight))


def test_weights_are_shares_of_the_bucketed_length_and_the_stats_say_so(tmp_path):
    tables = {"long": [sequences([6, 10] * 20)], "short": [sequences([1, 3] * 20, 1000)]}
    uri = make_sources(tmp_path, tables, weights={"long": 1, "short": 1}, edges=[2, 7], **LAYOUT)
    batches, items = Batches(uri, max_tokens=60, epoch_rows=200, fixed_shape=True), Counter()
    for batch in batches:
        real = batch["row_mask"]
        assert (batch["x"][:, 0] == batch["id"] + 1).all()
        assert real[: batch.real_rows].all()
        for row, length in zip(batch["id"][real], batch["x_length"][real], strict=True):
            items[row // 1000] += length
    assert items == {0: 320, 1: 320}
    assert batches.stats.shares == batches.weights == {"long": 0.5, "short": 0.5}
    assert batches.passes == {"long": 1, "short": 4}
    assert str(batches.stats).endswith("long 50.0%, short 50.0%")


def test_other_splits_have_each_row_once_and_one_source_can_be_evaluated(tmp_path):
    store, tables = Store(tmp_path), (numbered(9), numbered(3, 1000))
    segments = [write_shards(store, table, split="validation") for table in tables]
    sources = {"web": NamedSource(weight=1), "books": NamedSource(weight=1)}
    publish(store, tables[0].schema, segments, names=list(sources), sources=sources)
    options = {"weights": {"web": 0, "books": 1}, "epoch_rows": 5, "shuffle": True}
    assert sorted(ids(Batches(tmp_path, "validation", batch_size=4, **options))) == [*range(9), 1000, 1001, 1002]
    assert ids(Batches(tmp_path, "validation", batch_size=4, source="books")) == [1000, 1001, 1002]
    assert etl.Dataset(tmp_path).rows("validation", "books") == 3
    with pytest.raises(InputError, match="`web`, `books` has a weight, and nothing in split `train`"):
        Batches(tmp_path, batch_size=4)


def test_epoch_rows_cuts_a_dataset_of_one_source_into_short_epochs(tmp_path):
    batches = Batches(make(tmp_path, numbered(30)), batch_size=4, epoch_rows=10)
    assert len(batches) == 3
    assert sorted(ids(batches) + ids(batches) + ids(batches)) == [*range(30)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"web": 1, "book": 1}}, "no source `book`. Did you mean `books`"),
        ({"weights": {"web": 1}}, "lacks `books`"),
        ({"weights": {"web": 0, "books": 0}}, "above 0"),
        ({"weights": {"web": -1, "books": float("nan")}}, "`weights` must be a dict"),
        ({"weights": [0.5, 0.5]}, "`weights` must be a dict"),
        ({"weights": {"web": 1, "books": 1}, "temperature": 2}, "not both"),
        ({"temperature": 0}, "above 0"),
        ({"temperature": 2, "source": "web"}, "one source alone"),
        ({"source": "wbe"}, "Did you mean `web`"),
        ({"epoch_rows": 0}, "1 or more"),
    ],
)
def test_bad_options_are_refused(uri, options, message):
    with pytest.raises(InputError, match=message):
        Batches(uri, batch_size=4, **options)


def test_too_many_passes_over_buckets_are_refused(tmp_path):
    uri = make_sources(tmp_path, {"tiny": [sequences([1, 5])]}, edges=[2])
    with pytest.raises(InputError, match="`tiny` 500,000,000 times"):
        Batches(uri, batch_size=4, epoch_rows=10**9)


def test_a_state_keeps_to_its_version_unless_a_new_source_is_given_a_weight(uri):
    batches = Batches(uri, batch_size=4)
    head, state = ids(islice(batches, 10)), batches.state_dict()
    added = {"code": [numbered(20, 2000)]} | SOURCES
    make_sources(uri, added, weights={"code": 1, "web": 1, "books": 1}, version=2, **LAYOUT)
    [plain] = job(uri, 1, state, batch_size=4)
    assert (plain.version, ids(plain)) == (1, ids(batches))
    [newer] = job(uri, 1, state, batch_size=4, weights={"code": 1, "web": 3, "books": 0}, epoch_rows=120)
    assert newer.version == 2
    assert sorted(head + ids(newer)) == [*range(90), *range(1000, 1010), *range(2000, 2020)]
    make_sources(uri, added | {"books": [numbered(11, 1000)]}, version=3, **LAYOUT)
    with pytest.raises(InputError, match="`version=1`"):
        job(uri, 1, state, batch_size=4, version=3)


def test_a_damaged_place_is_refused_and_the_loader_stays(uri):
    batches = Batches(uri, batch_size=4)
    list(islice(batches, 3))
    before, state = batches.state_dict(), batches.state_dict()
    state["mix"]["places"][0][0][0] += 1
    with pytest.raises(InputError, match="damaged: its place in `web`"):
        batches.load_state_dict(state)
    assert batches.state_dict() == before


def test_following_a_stream_takes_no_weights(tmp_path):
    store, table = Store(tmp_path), numbered(8)
    sources = {"web": NamedSource(weight=1)}
    publish(store, table.schema, [write_shards(store, table)], names=["web"], sources=sources, first_version=1)
    with pytest.raises(InputError, match="weights=False"):
        Batches(tmp_path, batch_size=4, follow=True)
    assert sorted(ids(Batches(tmp_path, batch_size=4, follow=True, weights=False))) == [*range(8)]


def test_ranks_fetch_their_own_rows_and_a_small_source_once(tmp_path):
    tables = {"a": [numbered(800)], "b": [numbered(400, 1000)], "c": [numbered(3, 2000)]}
    uri = make_sources(tmp_path, tables, weights={"a": 8, "b": 4, "c": 1}, block_rows=10, shard_blocks=100)
    readers = job(uri, 4, batch_size=5, epoch_rows=1300)
    assert by_source(row for step in lockstep(readers) for row in ids(step)) == {0: 800, 1: 400, 2: 100}
    # Its 30 blocks, 3 footers or small shards, and the windows at the ends of its shares.
    assert max(reader.stats.requests for reader in readers) <= 30 + 3 + 16
