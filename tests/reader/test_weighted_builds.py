"""Weights from a spec to the batches: packed text, bucketed audio and pairs, and what `etl inspect` says of them."""

import json
from collections import Counter

import pytest
from typer.testing import CliRunner

from etl.cli.main import app
from etl.integrations.axolotl_config import shards_of
from etl.torch import Loader
from tests.audio.sounds import noise, save
from tests.pipeline.corpora import built, write_lines
from tests.reader.datasets import make_sources, sequences
from tests.text.talks import write_tokenizer


def mixed(folder, rows, features, **keys):
    """A dataset whose sources `a` and `b` have these rows, and the weights 1 and 3."""
    sources = {
        name: {"path": write_lines(folder / f"{name}.jsonl", own), "weight": weight}
        for name, own, weight in zip("ab", rows, (1, 3), strict=True)
    }
    return built({"sources": sources, "output": str(folder / "out"), "features": features, **keys})


def inspect(data, *arguments):
    return CliRunner().invoke(app, ["inspect", data.uri, *arguments], catch_exceptions=False).stdout


def test_packed_text_gets_its_shares_of_tokens(tmp_path):
    rows = [{"text": [1] * 10}] * 120, [{"text": [2] * 8}] * 50
    features = {"input_ids": {"type": "text", "vocabulary_size": 3}}
    data = mixed(tmp_path, rows, features, pack={"feature": "input_ids", "length": 16})
    loader, tokens = Loader(data, batch_size=10, epoch_rows=230), Counter()
    for batch in loader:
        tokens.update(batch["input_ids"].flatten().tolist())
        assert (
            batch["cu_seq_lens_q"][:-1].tolist() == (batch["position_ids"].flatten() == 0).nonzero().flatten().tolist()
        )
    assert (tokens[1], tokens[2]) == (800, 2400)
    lines = [line.split() for line in inspect(data, "--epoch-rows", "230").splitlines()]
    assert ["a", "120", "1,200", "25%", "80", "0.667"] in lines
    assert ["b", "25", "400", "75%", "150", "6"] in lines
    reading = {"weights": {"a": 1, "b": 0}, "epoch_rows": 12}
    shards, _ = shards_of({"datasets": [{"path": data.uri}], "shard_etl": reading})
    assert [batch["input_ids"].max() for batch in shards.loader(4)] == [1] * (len(shards) // 4) == [1, 1, 1]


@pytest.mark.slow
def test_bucketed_audio_gets_its_shares_of_seconds_in_the_steps_that_inspect_says(tmp_path):
    lengths = [0.1, 0.2, 0.4, 0.5] * 3, [0.1, 0.2, 0.3] * 2
    rows = [[{"audio": f"{name}{n}.wav"} for n in range(len(own))] for name, own in zip("ab", lengths, strict=True)]
    for own, seconds in zip(rows, lengths, strict=True):
        for row, length in zip(own, seconds, strict=True):
            save(tmp_path / row["audio"], noise(length, 0))
    features = {"audio": {"type": "audio", "column": "audio"}, "source": {"type": "copy", "column": "source"}}
    data = mixed(tmp_path, rows, features, bucket={"feature": "audio", "count": 3})
    shown = json.loads(inspect(data, "--max-seconds", "1", "--world-size", "2", "--epoch-rows", "33", "--json"))
    assert [source["repeats"] for source in shown["sources"].values()] == pytest.approx([0.5, 4.5])
    readers, samples = (
        [data.batches(max_seconds=1, rank=rank, world_size=2, epoch_rows=33) for rank in (0, 1)],
        Counter(),
    )
    for reader in readers * 2:
        batches = list(reader)
        assert len(batches) == len(reader) == shown["forecasts"][0]["steps"]
        for batch in batches:
            for source, length in zip(batch["source"][: batch.real_rows], batch["audio_length"], strict=False):
                samples[source] += length
    assert samples == {"a": 3.6 * 16_000, "b": 10.8 * 16_000}


def test_the_rows_of_a_pair_and_the_nulls_stay_with_their_record(tmp_path):
    def record(n):
        return {"prompt": "?", "chosen": "a" * n, "rejected": "b" * (n + 1), "n": n, "even": None if n % 2 else n}

    features = {"pair": {"type": "preference", "tokenizer": write_tokenizer(tmp_path / "tokenizer")}}
    features |= {name: {"type": "copy", "column": name} for name in ("n", "even")}
    data = mixed(tmp_path, ([*map(record, range(1, 9))], [*map(record, range(9, 15))]), features)
    for batch in data.batches(batch_size=8):
        n = batch["n"].tolist()
        assert min(n) < 9 <= n[0]
        assert (batch["completion_mask"].sum(1) - 1).tolist() == n + [count + 1 for count in n]
        assert batch.is_null("even").tolist() == [count % 2 == 1 for count in n]


@pytest.mark.slow
def test_lightning_reads_whole_epochs_and_resumes_under_other_weights(tmp_path):
    import lightning
    import torch

    tables = {"a": [sequences([1, 4, 7] * 20)], "b": [sequences([2, 6] * 4, 1000)]}
    uri, seen = make_sources(tmp_path / "data", tables, weights={"a": 1, "b": 1}, edges=[2, 5]), []

    class Model(lightning.LightningModule):
        def __init__(self, **options):
            super().__init__()
            self.weight, self.options = torch.nn.Parameter(torch.ones(1)), options

        def train_dataloader(self):
            return Loader(uri, batch_size=4, epoch_rows=50, **self.options)

        def training_step(self, batch):
            seen.extend((self.current_epoch, row) for row in batch["id"].tolist())
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    stop = len(Model().train_dataloader()) + 5
    saving = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "last", every_n_train_steps=stop)
    lightning.Trainer(max_steps=stop, callbacks=[saving], **quiet | {"enable_checkpointing": True}).fit(Model())
    before = len(seen)
    lightning.Trainer(max_epochs=3, **quiet).fit(Model(weights={"a": 1, "b": 0}), ckpt_path=tmp_path / "last.ckpt")
    assert Counter(epoch for epoch, _ in seen) == {0: 50, 1: 50, 2: 50}
    assert max(row for _, row in seen[before:]) < 1000
    assert sorted([row for _, row in seen if row < 1000][:60]) == [*range(60)]
