"""Runs in PyTorch Tabular's environment: `python -m tests.trainers.tabular_job NAME ARGUMENTS...` prints JSON last."""

import json
import os
import runpy
import sys
from contextlib import suppress
from functools import partial

import pandas as pd
import pytorch_lightning as pl
import torch
from pytorch_tabular import TabularModel, models
from pytorch_tabular.config import OptimizerConfig, TrainerConfig

from etl.errors import InputError
from etl.integrations.pytorch_tabular import ShardsDataModule, fit
from tests.environments import ROOT
from tests.trainers.forks import KEPT, on_ranks

train = runpy.run_path(str(ROOT / "docs/examples/trainers/tabular_train.py"))["train"]


class Watch(pl.Callback):
    def __init__(self, crash_at=None):
        self.seen, self.crash_at = [], crash_at

    def on_train_batch_start(self, trainer, module, batch, index):
        if len(self.seen) == self.crash_at:
            raise MemoryError
        self.seen.append(batch["continuous"][:, 0].tolist())


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.model.parameters()).tolist()


def resume(dataset, folder, saved):
    whole, first, second = Watch(), Watch(crash_at=int(saved) + 2), Watch()
    options = {"epochs": 3, "batch_size": 64, "save_every": int(saved)}
    unbroken = train(dataset, f"{folder}/whole", callbacks=[whole], **options)
    with suppress(MemoryError):
        train(dataset, f"{folder}/broken", callbacks=[first], **options)
    resumed = train(dataset, f"{folder}/broken", callbacks=[second], **options)
    return {
        "seen": [whole.seen, first.seen, second.seen],
        "weights": [weights(unbroken), weights(resumed)],
    }


def ranks(dataset, folder):
    watch = Watch()
    model = train(dataset, folder, epochs=1, batch_size=64, devices=2, callbacks=[watch])
    seen = [None, None]
    torch.distributed.all_gather_object(seen, watch.seen)
    return seen if model.trainer.is_global_zero else sys.exit()


def made(data, config, **more):
    usual = {"batch_size": 64, "max_epochs": 4, "progress_bar": "none", "checkpoints": None, "load_best": False}
    return TabularModel(None, data.data_config(), config, OptimizerConfig(), TrainerConfig(**(usual | more)))


def evaluated(dataset):
    """The validation loss of a model that does not learn, and its loss on all those rows at once."""
    data, ranks = ShardsDataModule(dataset), int(os.environ["WORLD_SIZE"])
    config = models.GANDALFConfig(
        task="classification", gflu_stages=1, learning_rate=0.0, batch_norm_continuous_input=False
    )
    model = made(data, config, batch_size=5, max_epochs=1, devices=ranks, early_stopping=None)
    # Lightning then takes the ranks as torchrun's, and starts none.
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    KEPT.append(trainer := fit(model, data))
    (rows,) = data.loader("validation", batch_size=10_000, rank=0, world_size=1)
    whole = torch.nn.functional.cross_entropy(model.model.eval()(rows)["logits"], rows["target"][:, 0])
    return [float(trainer.callback_metrics["valid_loss"]), whole.item()]


def evaluations(dataset):
    return {count: on_ranks(count, {"loss": partial(evaluated, dataset)})["loss"] for count in (1, 3, 8)}


def regression(dataset, raw, folder):
    """Through PyTorch Tabular's own `fit`, with a model that takes its first weights from a batch."""
    data, rows = ShardsDataModule(dataset, targets=["price"]), pd.read_parquet(raw)
    model = made(data, models.GANDALFConfig(task="regression", gflu_stages=2, learning_rate=0.02))
    model.fit(None, datamodule=data)
    model.save_model(folder)
    return {
        "on shards": model.evaluate(test_loader=data.loader("validation"))[0]["test_loss"],
        "on raw rows": model.evaluate(rows)[0]["test_loss"],
    }


def families(dataset):
    data, losses = ShardsDataModule(dataset, targets=["label"]), {}
    for config in (
        models.FTTransformerConfig(task="classification", num_attn_blocks=1, num_heads=2, learning_rate=0.01),
        models.NodeConfig(task="classification", num_trees=16, depth=3, learning_rate=0.05),
    ):
        losses[type(config).__name__] = float(fit(made(data, config), data).callback_metrics["valid_loss"])
    try:
        fit(made(data, models.GANDALFConfig(task="regression")), data)
    except InputError as error:
        return {"losses": losses, "error": str(error)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
