from collections import Counter
from itertools import combinations, pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.errors import SpecError
from etl.pipeline.fit.buckets import best_edges, fit_buckets
from etl.pipeline.prepare.summaries import PAIRS, count_lengths
from etl.reader.epoch.sizing import Sizing
from etl.report.inspect.forecast import forecast
from etl.report.inspect.overview import overview
from etl.report.terminal.inspection import overview_text
from etl.spec.bucket import Bucket
from tests.tables import ROW, build, stored, write


def padded_size(histogram, edges):
    return sum(count * min(e for e in [*edges, max(histogram)] if e >= length) for length, count in histogram.items())


@given(st.dictionaries(st.integers(0, 500), st.integers(1, 1000), min_size=1, max_size=11), st.integers(1, 6))
def test_no_other_edges_pad_less(histogram, buckets):
    lengths = sorted(histogram)
    edges = best_edges(np.array(lengths), np.array([histogram[length] for length in lengths]), buckets)
    assert len(edges) == min(buckets, len(lengths)) - 1
    assert edges == sorted(set(edges))
    assert padded_size(histogram, edges) == min(
        padded_size(histogram, e) for e in combinations(lengths[:-1], len(edges))
    )


def test_each_shard_holds_one_bucket_and_the_edges_come_from_training_rows(tmp_path):
    def part(lengths, first):
        return {"row": range(first, first + len(lengths)), "x": pa.array([[7] * n for n in lengths])}

    paths = {
        "train": str(write(tmp_path / "train", part([1, 2, 2, 10, 11, 30, 31] * 50, 0))),
        "test": str(write(tmp_path / "test", part([0, 3, 900], 1000))),
    }
    features = ROW | {"x": {"type": "copy", "column": "x"}}
    data = build(tmp_path, features, source=paths, bucket={"feature": "x", "count": 3})
    assert data.manifest.buckets.edges == (2, 11)
    found = [
        (shard.split, shard.bucket, shard.rows, shard.lengths["x"].min, shard.lengths["x"].max)
        for shard in data.manifest.segments[0].shards
    ]
    assert found == [
        ("train", 0, 150, 1, 2),
        ("train", 1, 100, 10, 11),
        ("train", 2, 100, 30, 31),
        ("test", 0, 1, 0, 0),
        ("test", 1, 1, 3, 3),
        ("test", 2, 1, 900, 900),
    ]
    assert stored(data, by="row")["row"].to_pylist() == list(range(350))


TWO = ROW | {name: {"type": "copy", "column": name} for name in "xy"}


def two_lengths(seed, count, longest=2000):
    random = np.random.default_rng(seed)
    x = random.integers(0, longest, count)
    y = (x / 20 * random.uniform(0.2, 2, count)).astype(int)
    lists = {name: pa.array([np.ones(n, np.int8) for n in lengths]) for name, lengths in (("x", x), ("y", y))}
    return {"row": range(seed * 10_000, seed * 10_000 + count), **lists}


def ranges_of(buckets):
    """The bounds of each bucket's two lengths, in the order of the buckets' numbers."""

    def spans(edges):
        return pairwise([-1, *edges, np.inf])

    pairs = zip(spans(buckets.edges), buckets.second_edges, strict=True)
    return [(first, second) for first, within in pairs for second in spans(within)]


def test_buckets_on_two_lengths_drop_nothing_pad_less_and_keep_their_edges(tmp_path):
    def padding(data, name):
        batches = list(data.batches(batch_size=16))
        return 1 - sum(batch[f"{name}_length"].sum() for batch in batches) / sum(batch[name].size for batch in batches)

    bucket = {"features": ["x", "y"], "count": [5, 3]}
    first = build(tmp_path, TWO, two_lengths(0, 600), bucket=bucket)
    single = build(tmp_path, TWO, output="single", bucket={"feature": "x", "count": 15})
    assert padding(first, "y") < 0.7 * padding(single, "y")
    planned = forecast(first, "train", Sizing(batch_size=16), 1)
    assert planned.steps == len(first.batches(batch_size=16))
    assert planned.padding == pytest.approx(padding(first, "x"), abs=0.02)
    table = [line.split() for line in overview_text(overview(first)).splitlines()]
    assert ["split", "bucket", "lengths", "y", "rows", "most", "padding"] in table
    y = next(batch["y_length"] for batch in first.batches(batch_size=600) if batch.bucket == 4)
    assert next(line[5:9] for line in table if line[:2] == ["train", "4"]) == [
        str(min(y)),
        "to",
        str(max(y)),
        str(len(y)),
    ]

    write(tmp_path / "raw/later.parquet", two_lengths(1, 100, longest=5000))
    later = build(tmp_path, TWO, bucket=bucket)
    assert (later.version, later.manifest.buckets) == (2, first.manifest.buckets)
    ranges, seen = ranges_of(later.manifest.buckets), []
    assert len(ranges) == 15
    for batch in later.batches(batch_size=16):
        for name, (low, high) in zip("xy", ranges[batch.bucket], strict=True):
            assert low < batch[f"{name}_length"].min() <= batch[f"{name}_length"].max() <= high
        seen += batch["row"].tolist()
    assert sorted(seen) == [*range(600), *range(10_000, 10_100)]


@pytest.mark.parametrize("seed", range(20))
def test_each_range_is_divided_for_the_least_padding_of_the_second_length(seed):
    x, y = np.random.default_rng(seed).integers(0, [[8], [seed % 7 + 1]], (2, 40))
    buckets = fit_buckets(Bucket(features=("x", "y"), count=(3, 2)), count_lengths([x, y]))
    ranges = ranges_of(buckets)
    numbers = buckets.assign([x, y]).tolist()
    assert buckets.count == len(ranges) == len(set(numbers))
    for *lengths, number in zip(x, y, numbers, strict=True):
        assert all(low < length <= high for length, (low, high) in zip(lengths, ranges[number], strict=True))
    for (low, high), within in zip(pairwise([-1, *buckets.edges, 8]), buckets.second_edges, strict=True):
        counts = Counter(y[(low < x) & (x <= high)].tolist())
        assert padded_size(counts, within) == min(padded_size(counts, [edge]) for edge in counts)


def test_the_count_of_pairs_does_not_grow_with_the_rows():
    x = np.random.default_rng(0).integers(8000, 480_000, 200_000)
    assert len(count_lengths([x, x // 4000 + x % 5])[PAIRS]["count"]) < 5000


@pytest.mark.parametrize(
    ("bucket", "message"),
    [
        ({}, "name a feature whose length varies"),
        ({"feature": ["x", "y"]}, "For two, write `features`"),
        ({"feature": "y", "features": ["x", "y"]}, "not both"),
        ({"features": ["x", "x"]}, "two different features"),
        ({"features": ["x", "y", "row"]}, "two different features"),
        ({"features": ["x", "z"]}, "there is no feature `z`"),
        ({"features": ["x", "row"]}, "`row` has no length that varies"),
        ({"features": ["x", "y"], "count": 30}, "a number for each feature"),
        ({"feature": "x", "count": [30, 2]}, "one number for one feature"),
        ({"features": ["x", "y"], "count": [100, 11]}, "1,100 buckets"),
        ({"features": ["x", "y"], "count": [3, 0]}, "whole numbers from 1"),
        ({"feature": "x", "count": 1001}, "`count`: .* 1000"),
    ],
)
def test_a_faulty_bucket_is_named(tmp_path, bucket, message):
    with pytest.raises(SpecError, match=message):
        build(tmp_path, TWO, two_lengths(0, 3), bucket=bucket)


def test_one_feature_has_one_fingerprint_however_it_is_written():
    for written in ({"feature": "x", "count": 4}, {"features": ["x"], "count": [4]}):
        assert Bucket.model_validate(written).model_dump(exclude_defaults=True) == {"feature": "x", "count": 4}
    two = Bucket(features=("x", "y"))
    assert (two.feature, two.count, Bucket.model_validate(two.model_dump(mode="json"))) == ("x", (30, 2), two)
