"""What the adapters hand to their trainers. No trainer is installed here: `make test-trainers` runs those."""

import re
import subprocess
import sys
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
from ruamel.yaml import YAML

from etl.errors import InputError
from etl.integrations import ludwig
from etl.integrations.table import Table, cardinalities_of, names_of
from etl.reader.tokens import ATTENTION_ARGUMENTS
from tests.environments import ROOT
from tests.tables import build, stored
from tests.text.talks import write_tokenizer

torch = pytest.importorskip("torch")
from etl.integrations.axolotl_config import check, check_rows, shards_of  # noqa: E402
from etl.integrations.shards import Endless, Shards, model_inputs  # noqa: E402
from etl.torch import Loader  # noqa: E402

ROWS = 21
CAUSAL = ["input_ids", "attention_mask", "position_ids", "labels"]
RAW = {
    "id": list(range(ROWS)),
    "a": [n / 3 for n in range(ROWS)],
    "town": [f"t{n % 3}" for n in range(ROWS)],
    "text": ["z" * (2 + n % 4) for n in range(ROWS)],
}


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    return {"input_ids": {"type": "text", "tokenizer": write_tokenizer(tmp_path_factory.mktemp("tokenizer"))}}


@pytest.fixture(scope="module")
def data(tmp_path_factory, tokens):
    features = {
        "id": {"type": "copy", "column": "id"},
        "dense": {"type": "number", "columns": ["a", "id"]},
        "alone": {"type": "number", "column": "a", "indicator": True},
        "sparse": {"type": "category", "columns": ["town", "text"]},
        "hashed": {"type": "hash", "column": "town", "buckets": 8},
        "binned": {"type": "bins", "column": "a", "edges": [1, 2]},
        "hot": {"type": "category", "column": "town", "encoding": "one_hot"},
        "label": {"type": "label", "column": "town"},
        "amount": {"type": "target", "column": "a"},
    }
    return build(tmp_path_factory.mktemp("data"), features | tokens, RAW)


@pytest.fixture(scope="module")
def packed(tmp_path_factory, tokens):
    return build(tmp_path_factory.mktemp("packed"), tokens, RAW, pack={"feature": "input_ids", "length": 16})


def shapes(batch):
    return {name: (tuple(entry.shape), str(entry.dtype).removeprefix("torch.")) for name, entry in batch.items()}


def test_a_causal_model_gets_its_arguments_and_no_others(data, packed):
    batch = next(iter(Shards(data, columns=["input_ids", "id"]).loader(ROWS, accepted=CAUSAL)))
    assert shapes(batch) == dict.fromkeys(["input_ids", "attention_mask", "labels"], ((ROWS, 5), "int64"))
    batch = next(iter(Shards(packed).loader(99, accepted=CAUSAL)))
    assert [batch.pop(name) for name in ATTENTION_ARGUMENTS][-1] is False
    assert shapes(batch) == dict.fromkeys(["input_ids", "position_ids", "labels"], ((packed.rows(), 16), "int64"))
    with pytest.raises(InputError, match="takes no `position_ids`"):
        model_inputs(batch, ["input_ids", "labels"])
    with pytest.raises(InputError, match="Name the spec's features as the model's arguments"):
        model_inputs({"tokens": 1, "labels": 2}, CAUSAL)


def test_a_classifier_gets_its_label_as_labels_after_the_transform(data):
    shards = Shards(data, shuffle=False, transform=lambda batch: batch | {"label": batch["label"] + 10})
    batch = next(iter(shards.loader(ROWS, accepted=CAUSAL)))
    assert batch["labels"].tolist() == [label + 10 for label in stored(data)["label"].to_pylist()]
    with pytest.raises(InputError, match="must return a dict, not tuple"):
        next(iter(Shards(data, transform=lambda batch: (1, 2)).loader(4)))


def test_the_trainer_sets_only_what_the_shards_leave_open(data):
    assert Shards(data).loader(4, seed=7).batch_sizes == (4,)
    own = Shards(data, max_tokens=50, seed=3).loader(4, seed=7)
    assert (own.batch_sizes, own.state_dict()["seed"], len(Shards(data.uri))) == ((10,), 3, ROWS)
    fillers = [batch.filler for rank in (0, 1) for batch in Shards(data).loader(1, rank=rank, world_size=2)]
    assert sum(fillers) == 1


def test_a_followed_build_has_no_length_and_no_end(data):
    shards = Shards(data.uri, follow=True)
    with pytest.raises(TypeError, match="follows a build"):
        len(shards)
    assert [batch.epoch for batch in islice(Endless(shards.loader(11)), 5)] == [0, 0, 1, 1, 2]


def test_the_axolotl_example_names_two_splits(data):
    config = YAML().load(ROOT / "docs/examples/trainers/axolotl.yaml")
    check(config)
    train, test = shards_of(config | {"shard_etl": {"version": 3}})
    assert [(own.uri, own.split, own.options["version"]) for own in (train, test)] == [
        ("s3://bucket/datasets/chat", split, 3) for split in ("train", "validation")
    ]
    check_rows(Shards(data), data.version, 5)
    with pytest.raises(InputError, match="has a row of 5 tokens, and `sequence_len` is 4"):
        check_rows(Shards(data), data.version, 4)


def test_every_axolotl_key_that_would_be_ignored_is_named_at_once():
    config = {"datasets": [{"path": "a", "type": "alpaca"}, {"path": "b"}], "sample_packing": True, "rl": "dpo"}
    with pytest.raises(InputError) as refusal:
        check(config | {"val_set_size": 0, "context_parallel_size": 2, "shard_etl": {"follow": True}})
    keys = [line.split("`")[1] for line in str(refusal.value).splitlines()[1:]]
    assert keys == ["sample_packing", "rl", "context_parallel_size", "datasets", "datasets", "shard_etl.follow"]


INPUTS = ["dense", "sparse", "alone", "hashed", "binned", "hot"]


@pytest.mark.parametrize(("target", "dtype"), [("label", "int64"), ("amount", "float32")])
def test_a_tabular_batch(data, target, dtype):
    table, rows = Table.of(data, INPUTS, [target]), stored(data)
    arrays = table.arrays(next(iter(data.batches(batch_size=ROWS, shuffle=False, columns=table.features))))
    assert shapes(arrays) == {
        "continuous": ((ROWS, 2 + 2 + 5), "float32"),
        "categorical": ((ROWS, 4), "int64"),
        "target": ((ROWS, 1), dtype),
    }
    assert names_of(table.continuous)[:5] == ["a", "dense_id", "alone", "alone_missing", "hot_0"]
    assert dict(zip(names_of(table.categorical), cardinalities_of(table.categorical), strict=True)) == {
        "town": 3 + 3,
        "text": 3 + 4,
        "hashed": 2 + 8,
        "binned": 2 + 3,
    }
    np.testing.assert_array_equal(arrays["continuous"][:, :2], rows["dense"].to_pylist())
    np.testing.assert_array_equal(arrays["categorical"][:, 2], rows["hashed"])
    np.testing.assert_array_equal(arrays["target"][:, 0], rows[target])


def test_a_raw_row_has_no_target_and_a_model_may_have_no_categories(data):
    table = Table.of(data, ["dense"], ["label"])
    arrays = table.arrays(data.transform({"a": 1, "id": 2}, features=table.inputs))
    assert shapes(arrays) == {"continuous": ((1, 2), "float32"), "categorical": ((1, 0), "int64")}


@pytest.mark.parametrize(
    ("inputs", "targets", "words"),
    [
        (INPUTS, None, "`label: label`, `amount: target`. Choose with `targets`"),
        (None, ["label"], r"`input_ids` \(text\) is not a fixed number"),
        (["id"], ["label"], r"`id` \(copy\) is not a fixed number"),
        (["dens"], ["label"], "Did you mean `dense`"),
        (["dense", "label"], ["label"], "none that is predicted"),
        ("dense", ["label"], "must be a list"),
    ],
)
def test_what_a_tabular_model_cannot_take(data, inputs, targets, words):
    with pytest.raises(InputError, match=words):
        Table.of(data, inputs, targets)


def test_ludwig_gets_the_frames_columns_our_ids_and_no_second_scaling(data, monkeypatch):
    monkeypatch.setattr(ludwig, "_sanitized", str)
    config = ludwig.features(data, inputs=["dense", "sparse"], targets=["label"])
    described = config["input_features"] + config["output_features"]
    frame = next(iter(data.frames(columns=["dense", "sparse", "label"])))
    assert [feature["name"] for feature in described] == list(frame)
    for feature in described:
        feature.update(column=feature["name"], preprocessing=feature.get("preprocessing", {}))
    metadata = ludwig.metadata(SimpleNamespace(config=config), data)
    assert [metadata["town"]["str2idx"][word] for word in frame["town"].astype(str)] == frame["town"].tolist()
    assert (metadata["text"]["vocab_size"], metadata["a"]) == (7, {"preprocessing": {"normalization": None}})
    described[0]["preprocessing"]["normalization"] = "zscore"
    with pytest.raises(InputError, match="would scale `a` again"):
        ludwig.metadata(SimpleNamespace(config=config), data)


def test_a_dataloader_s_arguments_are_answered_all_at_once(data):
    with pytest.raises(InputError, match=r"(?s)not a DataLoader.*`num_workers`: .*threads.*`drop_last`: ") as refusal:
        Loader(data, batch_size=4, num_workers=2, drop_last=True)
    assert isinstance(refusal.value, TypeError)


def test_no_adapter_is_loaded_unasked():
    script = "import sys, etl; etl.Dataset, etl.build; print([m for m in sys.modules if 'etl.integrations' in m])"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT).stdout == "[]\n"


def test_the_manual_s_code_is_that_of_the_examples():
    quoted = re.findall(
        r"\((examples/\S+)\):\n\n```\w+\n(.*?)```", page := (ROOT / "docs/trainers.md").read_text(), re.S
    )
    assert len(quoted) == page.count("```") // 2
    for path, code in quoted:
        assert " ".join(code.split()) in " ".join((ROOT / "docs" / path).read_text().split())
