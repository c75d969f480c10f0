"""`fixed_shape` on built datasets of each kind: one shape a bucket, and the real rows as they come without it."""

from collections import defaultdict

import numpy as np
import pytest

from etl.reader.batches import Batches
from tests.audio.sounds import encoded, noise
from tests.inline import build_inline
from tests.reader.datasets import job, lockstep
from tests.tables import spec_for, write
from tests.text.talks import write_tokenizer

LENGTHS = [2 + row * 7 % 11 for row in range(23)]
TOKENS = {"input_ids": {"type": "text", "column": "ids", "vocabulary_size": 20}}
LABELS = {"labels": {"type": "copy", "column": "tags"}}
KINDS = {
    "packs": (TOKENS, {"pack": {"feature": "input_ids", "length": 16}}, {"batch_size": 4}),
    "two lengths": (
        TOKENS | LABELS,
        {"bucket": {"features": ["input_ids", "labels"], "count": [2, 2]}},
        {"max_tokens": 64, "pad_to_multiple_of": 4},
    ),
    "pairs": ({"pair": {"type": "preference"}}, {"bucket": {"feature": "pair", "count": 2}}, {"batch_size": 4}),
    "speech": (
        {"audio": {"type": "audio", "column": "clip", "storage": "flac"}} | LABELS,
        {"bucket": {"features": ["audio", "labels"], "count": [2, 2]}},
        {"max_seconds": 0.5},
    ),
}


@pytest.fixture(scope="module", params=KINDS)
def built(request, tmp_path_factory):
    folder, (features, keys, sizes) = tmp_path_factory.mktemp("fixed"), KINDS[request.param]
    if "pair" in features:
        features = {"pair": features["pair"] | {"tokenizer": write_tokenizer(tmp_path_factory.mktemp("tokenizer"))}}
    columns = {
        "ids": [[length] * length for length in LENGTHS],
        "tags": [[row] * (1 + row * 5 % 29) for row in range(len(LENGTHS))],
        "prompt": ["Why?"] * len(LENGTHS),
        "chosen": ["a " * length for length in LENGTHS],
        "rejected": ["e " * length for length in LENGTHS[::-1]],
        "clip": [encoded(noise(0.01 * length)) for length in LENGTHS],
    }
    write(folder / "raw" / "rows.parquet", columns)
    return build_inline(spec_for(folder, features, **keys)).uri, sizes


def test_a_bucket_has_one_shape_on_every_rank_within_the_budget(built):
    uri, sizes = built
    shapes = defaultdict(list)
    for step in lockstep(job(uri, 5, fixed_shape=True, attention_arguments=True, **sizes)):
        for batch in step:
            shapes[step[0].bucket].append({key: getattr(entry, "shape", entry) for key, entry in batch.items()})
            assert all(np.size(entry) <= sizes.get("max_tokens", np.inf) for entry in batch.values())
    assert all(shape == found[0] for found in shapes.values() for shape in found)


def test_real_rows_are_unchanged_and_stand_ins_have_no_target(built):
    uri, sizes = built
    stand_ins = 0
    for fixed, plain in zip(Batches(uri, fixed_shape=True, **sizes), Batches(uri, **sizes), strict=True):
        mask = fixed.pop("row_mask")
        stand_ins += (~mask).sum()
        assert fixed.keys() == plain.keys()
        for key, entry in fixed.items():
            real = np.tile(mask, len(entry) // len(mask))
            np.testing.assert_array_equal(entry[real][tuple(map(slice, plain[key].shape))], plain[key], strict=True)
            if key in ("labels", "completion_mask"):
                untrained = -100 if key == "labels" else 0
                assert (entry != untrained).sum() == (plain[key] != untrained).sum() > 0
    assert stand_ins


@pytest.mark.parametrize(
    "features",
    [
        {"labels": {"type": "target", "column": "score"}},
        {"labels": {"type": "category", "column": "tags", "encoding": "multi_hot"}},
        {"input_values": {"type": "audio", "column": "clip"}} | LABELS,
    ],
    ids=["regression", "several labels", "CTC"],
)
def test_labels_that_cannot_mark_a_stand_in_get_none_unless_the_mask_is_named(tmp_path, features):
    clips = [encoded(noise(0.01 * length)) for length in LENGTHS[:5]]
    write(tmp_path / "raw" / "rows.parquet", {"score": LENGTHS[:5], "tags": [[1, 2]] * 5, "clip": clips})
    uri = build_inline(spec_for(tmp_path, features)).uri
    for options, rows in (({}, 5), ({"mask_key": "real"}, 8)):
        [batch] = Batches(uri, batch_size=8, fixed_shape=True, **options)
        assert ({len(entry) for entry in batch.values()}, batch.real_rows) == ({rows}, 5)
