"""Train with Lightning, which keeps the loader's state in its checkpoints and so resumes mid-epoch.

    python train_lightning.py DATASET FOLDER

DATASET has a `number` feature `dense`, made with `columns`, a `label` feature `label`, and a validation split.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.nn.functional import cross_entropy

import etl
from etl.torch import Loader


class Classifier(lightning.LightningModule):
    def __init__(self, dataset, global_batch):
        super().__init__()
        self.dataset, self.global_batch = dataset, global_batch
        features = etl.Dataset(dataset).features
        self.model = torch.nn.Linear(features["dense"].shape[0], features["label"].cardinalities[0])

    def loader(self, split):
        batch_size = self.global_batch // self.trainer.world_size
        return Loader(self.dataset, split, batch_size=batch_size, device=self.device)

    # Lightning calls these once the ranks are known. A loader made before `fit` would not know its rank.
    def train_dataloader(self):
        return self.loader("train")

    def val_dataloader(self):
        return self.loader("validation")

    def loss(self, batch):
        return cross_entropy(self.model(batch["dense"]), batch["label"])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def fit(dataset, folder, epochs=2, global_batch=512, save_every=100, callbacks=()):
    """Train, going on from the newest checkpoint in the folder. Returns the validation loss."""
    checkpoints = ModelCheckpoint(folder, every_n_train_steps=save_every, save_last=True, enable_version_counter=False)
    trainer = lightning.Trainer(max_epochs=epochs, callbacks=[checkpoints, *callbacks], logger=False)
    last = Path(folder) / "last.ckpt"
    trainer.fit(Classifier(dataset, global_batch), ckpt_path=last if last.exists() else None)
    return trainer.callback_metrics.get("validation_loss")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=2)
    print("validation loss:", fit(**vars(parser.parse_args())))
