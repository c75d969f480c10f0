"""Train a PyTorch Tabular model, going on from FOLDER's last checkpoint: python tabular_train.py DATASET FOLDER

DATASET has numbers, categories, a `label` or a `target`, and a validation split.
"""

import argparse
from pathlib import Path

from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_tabular import TabularModel
from pytorch_tabular.config import OptimizerConfig, TrainerConfig
from pytorch_tabular.models import CategoryEmbeddingModelConfig

from etl.integrations.pytorch_tabular import ShardsDataModule, fit


def train(dataset, folder, epochs=2, batch_size=1024, save_every=100, devices=1, callbacks=()):
    data = ShardsDataModule(dataset)
    model = TabularModel(
        data_config=data.data_config(),
        model_config=CategoryEmbeddingModelConfig(task=data.table.task, layers="64-32", learning_rate=3e-3),
        optimizer_config=OptimizerConfig(),
        trainer_config=TrainerConfig(
            batch_size=batch_size,
            max_epochs=epochs,
            devices=devices,
            checkpoints_path=f"{folder}/best",
            early_stopping=None,
            load_best=False,
            progress_bar="none",
        ),
    )
    saving = ModelCheckpoint(folder, "last", every_n_train_steps=save_every, enable_version_counter=False)
    last = Path(folder) / "last.ckpt"
    trainer = fit(model, data, resume_from=last if last.exists() else None, callbacks=[saving, *callbacks])
    print("validation loss:", float(trainer.callback_metrics.get("valid_loss", "nan")))
    return model


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("dataset")
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    train(**vars(options)).save_model(f"{options.folder}/model")
