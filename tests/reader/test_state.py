"""What a saved state accepts, refuses and pins."""

import pickle
import shutil
import time
from itertools import islice

import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from tests.reader.datasets import ids, make, numbered


@pytest.fixture
def uri(tmp_path):
    return make(tmp_path / "data", numbered(40))


def stopped(uri, steps, **options):
    batches = Batches(uri, batch_size=4, **options)
    return ids(islice(batches, steps)), batches.state_dict()


def resumed(uri, state, **options):
    batches = Batches(uri, batch_size=4, **options)
    batches.load_state_dict(state)
    return batches


def test_the_state_counts_delivered_batches_not_prepared_ones(uri):
    prepared = []
    batches = Batches(uri, batch_size=4, transform=lambda batch: prepared.append(batch) or batch)
    running = iter(batches)
    head = ids([next(running)])
    deadline = time.monotonic() + 30
    while len(prepared) < 10 and time.monotonic() < deadline:
        time.sleep(0.005)
    assert len(prepared) == 10
    assert head + ids(resumed(uri, batches.state_dict())) == ids(prepared)


def test_set_epoch_keeps_a_loaded_place_in_that_epoch_only(uri):
    head, state = stopped(uri, 3)
    batches = resumed(uri, state)
    batches.set_epoch(0)
    assert (len(batches), batches.steps_left) == (10, 7)
    assert sorted(head + ids(batches)) == [*range(40)]
    batches = resumed(uri, state)
    batches.set_epoch(1)
    assert len(ids(batches)) == 40


@pytest.mark.parametrize(("epoch", "rows"), [(None, 40), (1, 40), (0, 0)])
def test_a_state_saved_on_the_last_step_suits_each_way_of_counting_epochs(uri, epoch, rows):
    batches = resumed(uri, stopped(uri, 10)[1])
    assert batches.epoch == 1
    if epoch is not None:
        batches.set_epoch(epoch)
    assert len(ids(batches)) == rows
    assert len(ids(batches)) == 40


def test_a_new_epoch_takes_the_lanes_of_the_new_ranks(uri):
    ranks = {"rank": 0, "world_size": 3}
    assert resumed(uri, stopped(uri, 10)[1], **ranks).state_dict()["lanes"] == 3
    batches = resumed(uri, stopped(uri, 5)[1], **ranks)
    assert batches.state_dict()["lanes"] == 1
    list(batches)
    assert batches.state_dict()["lanes"] == 3


def test_the_state_brings_its_seed(uri):
    head, state = stopped(uri, 3, seed=5)
    straight, batches = Batches(uri, batch_size=4, seed=5), resumed(uri, state, seed=6, shuffle=False)
    assert (head + ids(batches), ids(batches)) == (ids(straight), ids(straight))


def test_a_copied_folder_resumes(uri, tmp_path):
    head, state = stopped(uri, 3)
    assert sorted(head + ids(resumed(shutil.move(uri, tmp_path / "moved"), state))) == [*range(40)]


def test_the_state_pins_its_version(uri):
    head, state = stopped(uri, 3)
    make(uri, numbered(40), numbered(20, 40), version=2)
    assert Batches(uri, batch_size=4).version == 2
    batches = resumed(uri, state)
    assert (batches.version, len(batches)) == (1, 10)
    assert sorted(head + ids(batches)) == sorted(ids(batches)) == [*range(40)]
    with pytest.raises(InputError, match=r"(?s)version 1.*version 2.*`version=1`"):
        resumed(uri, state, version=2)


def test_another_datasets_state_is_refused_with_both_identities(uri, tmp_path):
    state = stopped(uri, 3)[1]
    batches = Batches(make(tmp_path / "other", numbered(40, 100)), batch_size=4)
    before = batches.state_dict()
    with pytest.raises(InputError) as refusal:
        batches.load_state_dict(state)
    for identity in (state["dataset"], before["dataset"]):
        assert identity["uri"] in str(refusal.value)
        assert identity["content"] in str(refusal.value)
    assert batches.state_dict() == before
    with pytest.raises(InputError, match=r"(?s)split `train`.*split `validation`"):
        resumed(uri, state, split="validation")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 3}, "Upgrade shard-etl"),
        ({"format": None}, "not a loader's state"),
        ({"consumed": [41]}, "does not fit"),
        ({"consumed": [1, 1]}, "does not fit"),
        ({"lanes": 0}, "`lanes`"),
    ],
)
def test_a_bad_state_is_refused(uri, change, message):
    with pytest.raises(InputError, match=message):
        resumed(uri, stopped(uri, 3)[1] | change)


def test_moving_the_loader_ends_a_pass_in_progress(uri):
    batches = Batches(uri, batch_size=4)
    running = iter(batches)
    next(running)
    batches.set_epoch(4)
    with pytest.raises(InputError, match="during a pass"):
        next(running)
    assert (batches.epoch, batches.step) == (4, 0)


def test_resuming_fetches_nothing_that_was_consumed(tmp_path):
    uri = make(tmp_path, numbered(4000), block_rows=20, shard_blocks=200)
    state = Batches(uri, batch_size=4).state_dict() | {"step": 990, "consumed": [3960]}
    batches = resumed(uri, state, fetch=Fetch(concurrency=1))
    assert len(ids(batches)) == 40
    assert batches.stats.requests == 1 + state["window_blocks"]


def test_a_reader_can_be_pickled_for_a_spawned_process(uri):
    head, state = stopped(uri, 3)
    batches = resumed(uri, state)
    next(iter(batches))
    assert sorted(head + ids(pickle.loads(pickle.dumps(batches)))) == [*range(40)]
