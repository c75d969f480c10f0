"""Sizes, columns, the transform hook, statistics, and the refusal of arguments that make no sense."""

import threading
import time

import numpy as np
import pyarrow as pa
import pytest

from etl.errors import InputError
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch
from tests.reader.datasets import ids, make, numbered, sequences

LENGTHS = [2, 3, 10, 29] * 12


@pytest.fixture(scope="module")
def bucketed(tmp_path_factory):
    """Four buckets, the third of them empty, at 100 items a second."""
    return make(tmp_path_factory.mktemp("data"), sequences(LENGTHS), edges=[3, 10, 20], changes={"x": {"rate": 100.0}})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_tokens": 60}, [20, 6, 2]),
        ({"max_tokens": 60, "pad_to_multiple_of": 8}, [7, 3, 1]),
        ({"max_tokens": 60, "batch_size": 5}, [5, 5, 2]),
        ({"max_seconds": 0.29}, [9, 2, 1]),
        ({"batch_size": [12, 4, 9, 3]}, [12, 4, 3]),
        ({"batch_size": np.int64(6)}, [6, 6, 6]),
        ({"batch_size": np.array([12, 4, 9, 3]), "max_seconds": np.float32(9)}, [12, 4, 3]),
        ({"batch_size": (np.int8(12), 4, 9, 3), "max_seconds": 9, "seed": np.int64(-1)}, [12, 4, 3]),
    ],
)
def test_each_bucket_gets_the_largest_size_that_fits(bucketed, options, expected):
    batches = Batches(bucketed, **options)
    assert [batches.batch_sizes[bucket] for bucket in (0, 1, 3)] == expected
    found = list(batches)
    assert len(found) == sum(-(-rows // size) for rows, size in zip((24, 12, 12), expected, strict=True))
    assert all(len(batch["id"]) <= batches.batch_sizes[batch.bucket] for batch in found)


def test_without_buckets_every_list_that_is_read_keeps_to_the_budget(tmp_path):
    uri = make(tmp_path, sequences([1, 4] * 10).append_column("y", pa.array([[0] * 10] * 20)))
    assert Batches(uri, max_tokens=40).batch_sizes == (4,)
    assert Batches(uri, max_tokens=40, columns=["x"]).batch_sizes == (10,)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pass `batch_size`, `max_tokens` or `max_seconds`"),
        ({"batch_size": 0}, "`batch_size` must be a whole number, 1 or more"),
        ({"batch_size": 2.5}, "`batch_size` must be a whole number"),
        ({"batch_size": True}, "`batch_size` must be a whole number"),
        ({"batch_size": "4"}, "`batch_size` must be a whole number"),
        ({"batch_size": [4, 0, 4, 4]}, r"or a list of them, not \[4, 0, 4, 4\]"),
        ({"max_seconds": float("inf")}, "above 0"),
        ({"max_seconds": True}, "above 0"),
        ({"batch_size": [4, 4]}, "lists 2 sizes, and the dataset has 4 buckets"),
        ({"max_tokens": 28}, r"\(29 items\) does not fit `max_tokens=28`. Raise it to 29"),
        ({"max_tokens": 30, "pad_to_multiple_of": 8}, "padded to 32"),
        ({"max_seconds": 0.2}, "Raise it to 0.29 or more"),
        ({"max_seconds": float("nan")}, "above 0"),
        ({"batch_size": 4, "split": "valid"}, "Did you mean `validation`"),
        ({"batch_size": 4, "columns": ["ids"]}, "Did you mean `id`"),
        ({"batch_size": 4, "columns": "id"}, "a list"),
        ({"batch_size": 4, "mask_key": "x_length"}, "does not have yet"),
        ({"batch_size": 4, "rank": 1}, "together"),
        ({"batch_size": 4, "rank": 2, "world_size": 2}, "below `world_size`"),
        ({"batch_size": 4, "version": 9}, "no version 9"),
        ({"batch_size": 4, "transform": "flip"}, "a function"),
        ({"batch_size": 4, "fetch": {"timeout_s": 1}}, "Fetch"),
    ],
)
def test_a_bad_argument_is_refused_when_the_reader_is_made(bucketed, options, message):
    with pytest.raises(InputError, match=message):
        Batches(bucketed, **options)


@pytest.mark.parametrize(
    "options", [{"cache_dir": "cache"}, {"timeout_s": 0}, {"concurrency": 0}, {"cache_dir": 1, "cache_bytes": 1}]
)
def test_bad_fetch_options_are_refused(options):
    with pytest.raises(InputError, match=next(iter(options))):
        Fetch(**options)


@pytest.mark.parametrize("option", ["max_tokens", "max_seconds"])
def test_a_budget_needs_a_column_to_measure(tmp_path, option):
    with pytest.raises(InputError, match=f"`{option}` needs"):
        Batches(make(tmp_path, numbered(4)), **{option: 10})


def test_selecting_columns_keeps_the_batches(bucketed):
    chosen = list(Batches(bucketed, max_tokens=60, columns=["id"]))
    assert {tuple(batch) for batch in chosen} == {("id",)}
    assert ids(chosen) == ids(Batches(bucketed, max_tokens=60))


def test_a_transform_runs_off_the_callers_thread_and_keeps_the_batchs_attributes(tmp_path):
    def transform(batch):
        return {"double": batch["id"] * 2, "thread": threading.get_ident()}

    (batch,) = Batches(make(tmp_path, numbered(1, 21)), batch_size=1, rank=1, world_size=2, transform=transform)
    assert (batch["double"].tolist(), batch.filler) == ([42], True)
    assert batch["thread"] != threading.get_ident()


def test_a_transforms_error_arrives_at_its_batch(bucketed):
    batches = Batches(bucketed, batch_size=4, transform=lambda batch: 1 / (2 - batch.step))
    running = iter(batches)
    assert [next(running), next(running)] == [0.5, 1]
    with pytest.raises(ZeroDivisionError):
        next(running)
    assert batches.state_dict()["step"] == 2


def test_a_transform_cannot_drop_a_batch_or_end_the_epoch(bucketed):
    with pytest.raises(InputError, match="returned None"):
        list(Batches(bucketed, batch_size=4, transform=lambda batch: None))
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(Batches(bucketed, batch_size=4, transform=lambda batch: next(iter(()))))


def test_changing_a_batch_changes_no_other(bucketed):
    seen = []
    for batch in Batches(bucketed, batch_size=2):
        seen += ids([batch])
        assert (batch["x"][:, 0] == batch["id"] + 1).all()
        for array in batch.values():
            array[...] = -1
    assert sorted(seen) == [*range(48)]


def test_stats_count_rows_and_padding(bucketed):
    batches = Batches(bucketed, batch_size=4, pad_to_multiple_of=4)
    found, stats = list(batches), batches.stats
    assert (stats.batches, stats.rows, stats.items) == (len(found), 48, sum(LENGTHS))
    assert stats.padding == sum((batch["x"] == 0).sum() for batch in found) / sum(batch["x"].size for batch in found)
    assert "48 rows" in str(stats)


def test_stats_tell_waiting_from_training(bucketed):
    batches = Batches(bucketed, batch_size=48, transform=lambda batch: time.sleep(0.03) or batch)
    for _ in batches:
        time.sleep(0.02)
    assert batches.stats.waited_s >= 0.03
    assert batches.stats.elapsed_s - batches.stats.waited_s >= 0.04
