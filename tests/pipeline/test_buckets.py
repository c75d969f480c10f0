from itertools import combinations

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.pipeline.fit.buckets import best_edges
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
