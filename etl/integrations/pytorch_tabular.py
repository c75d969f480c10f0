"""PyTorch Tabular on shards: a data module in place of its own, which needs all rows in memory."""

import inspect
import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_tabular import TabularModel
from pytorch_tabular.config import DataConfig, InferredConfig

from etl.dataset import Dataset
from etl.errors import InputError
from etl.integrations.table import Table, cardinalities_of, names_of
from etl.serving.preprocessor import Preprocessor
from etl.torch import Loader

__all__ = ["ShardsDataModule", "fit"]


class ShardsDataModule(pl.LightningDataModule):
    """Gives a `TabularModel` its sizes and batches, and encodes the raw rows of `predict` as the shards were.

    `inputs` names the features to read, by default all but labels, targets and copies. `targets` names those to
    predict, by default all labels or targets. `validation` is the split to validate on, or None.
    `options` are the Loader's. `save_model` keeps the fitted state with the model, and neither rows nor credentials.
    """

    def __init__(
        self,
        data: str | os.PathLike[str] | Dataset,
        *,
        inputs: Sequence[str] | None = None,
        targets: Sequence[str] | None = None,
        validation: str | None = "validation",
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(data, Dataset):
            dataset_options = {
                name: options.pop(name, None) for name in ("version", "vocabulary_version", "storage_options")
            }
            data = Dataset(data, **dataset_options)
        if validation is not None and not data.rows(validation):
            raise InputError(f"{data.store}: the split `{validation}` has no rows. Pass another as `validation`.")
        self.fitted: Preprocessor = data
        self.table, self.validation, self.options = Table.of(data, inputs, targets), validation, options
        self.batch_size = 0

    def data_config(self) -> DataConfig:
        """For `TabularModel(data_config=...)`. The build has scaled the numbers already."""
        return DataConfig(
            target=names_of(self.table.targets),
            continuous_cols=names_of(self.table.continuous),
            categorical_cols=names_of(self.table.categorical),
            normalize_continuous_features=False,
        )

    def loader(self, split: str, **options: Any) -> Loader:
        """A split's batches, as for `model.evaluate(test_loader=...)`."""
        if not isinstance(self.fitted, Dataset):
            raise InputError("A saved model holds no rows. Make a new ShardsDataModule to train or to read a split.")
        ours: dict[str, Any] = {"columns": self.table.features, "transform": partial(_tensors, self.table)}
        given: dict[str, Any] = {"batch_size": self.batch_size} | self.options | options
        return Loader(self.fitted, split, **given, **ours)

    # What follows is what PyTorch Tabular asks of its own data module.

    def update_config(self, config: Any) -> InferredConfig:
        table, ours = self.table, self.data_config()
        if config.task != table.task:
            raise InputError(f"The model's `task` is {config.task}, and the dataset's targets are for {table.task}.")
        keys = ("target", "continuous_cols", "categorical_cols", "continuous_feature_transform", "date_columns")
        for key in (key for key in keys if (config[key] or None) != (getattr(ours, key) or None)):
            raise InputError(f"The model's `{key}` is not the dataset's. Give it this data module's `data_config()`.")
        self.batch_size = config.batch_size
        sizes, classes = cardinalities_of(table.categorical), cardinalities_of(table.targets)
        self._inferred_config = InferredConfig(
            categorical_dim=len(sizes),
            continuous_dim=len(ours.continuous_cols),
            output_dim=sum(classes) or len(ours.target),
            output_cardinality=classes or None,
            categorical_cardinality=sizes,
            # PyTorch Tabular's own rule for widths.
            embedding_dims=config.get("embedding_dims") or [(size, min(50, (size + 1) // 2)) for size in sizes],
        )
        if (given := [size for size, _ in self._inferred_config.embedding_dims]) != sizes:
            raise InputError(f"`embedding_dims` is for {given} ids, and the dataset's columns have {sizes}.")
        return self._inferred_config

    def train_dataloader(self, batch_size: int | None = None) -> Loader:
        if batch_size is not None:
            # Some models take their first weights from a batch, before the ranks have started.
            return self.loader("train", batch_size=batch_size, rank=0, world_size=1)
        return self.loader("train")

    def val_dataloader(self) -> Loader | list[Any]:
        return [] if self.validation is None else self.loader(self.validation)

    def prepare_inference_dataloader(self, df: Any, batch_size: int | None = None, **_: Any) -> Any:
        rows: dict[str, Any] = _tensors(self.table, self.fitted.transform(df, features=self._present(df)))
        items: Any = torch.utils.data.StackDataset(**rows)
        return torch.utils.data.DataLoader(items, batch_size or self.batch_size)

    @property
    def label_encoder(self) -> list["_Classes"]:
        return [_Classes(self.fitted.vocabulary(entry.feature)) for entry in self.table.targets]

    @property
    def do_target_transform(self) -> bool:
        return self.table.task == "regression"

    @property
    def target_transforms(self) -> list["_Unscaling"]:
        return [
            _Unscaling(self.fitted, entry.feature, column)
            for entry in self.table.targets
            for column in self.fitted.features[entry.feature].columns
        ]

    def inference_only_copy(self) -> "ShardsDataModule":
        return self

    def _present(self, frame: Any) -> list[str]:
        """The features to encode: the targets too if their columns are there, as `evaluate` needs."""
        columns = {column for entry in self.table.targets for column in self.fitted.features[entry.feature].columns}
        complete = columns <= set(frame.columns) and not frame[list(columns)].isna().any(axis=None)
        return self.table.features if complete else self.table.inputs

    def __getstate__(self) -> dict[str, Any]:
        with TemporaryDirectory() as folder:
            self.fitted.save_fitted(folder)
            paths = [path for path in Path(folder).rglob("*") if path.is_file()]
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        return vars(self) | {"fitted": files, "options": {}, "trainer": None, "_folder": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._folder = TemporaryDirectory()
        for name, content in state["fitted"].items():
            path = Path(self._folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        self.fitted = Preprocessor(self._folder.name)


def fit(
    model: TabularModel,
    data: ShardsDataModule,
    *,
    resume_from: str | os.PathLike[str] | None = None,
    callbacks: Sequence[pl.Callback] = (),
    **options: Any,
) -> pl.Trainer:
    """As `model.fit`, which cannot resume, and makes its loaders before the ranks start.

    `resume_from` is a Lightning checkpoint that you trust. `options` are `prepare_model`'s, such as `loss`.
    """
    if model.config.auto_lr_find:
        raise InputError("`auto_lr_find` would move the loader. Use `model.fit(None, datamodule=...)` for that.")
    pl.seed_everything(model.config.seed)
    module = model.prepare_model(data, **options)
    model._prepare_for_training(module, data, list(callbacks))
    # The checkpoints hold the config as objects, which Lightning 2.6 no longer loads unless told to.
    trust = {"weights_only": False} if "weights_only" in inspect.signature(model.trainer.fit).parameters else {}
    model.trainer.fit(module.train(), datamodule=data, ckpt_path=resume_from, **trust)
    model._is_fitted = True
    if model.config.load_best:
        model.load_best_model()
    return model.trainer


class _Classes:
    def __init__(self, classes: list[Any]) -> None:
        self.classes_ = np.array(classes)

    def inverse_transform(self, ids: np.ndarray) -> np.ndarray:
        return self.classes_[ids]


class _Unscaling:
    def __init__(self, fitted: Preprocessor, feature: str, column: str) -> None:
        self.inverse_transform = partial(fitted.decode, feature, column=column)


def _tensors(table: Table, batch: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in table.arrays(batch).items()}
