"""A dataset as tabular trainers see one: continuous inputs, categorical inputs and targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from etl.errors import InputError, listed, suggest
from etl.frames import position_names
from etl.serving.preprocessor import FeatureInfo, Preprocessor

_TASKS = {"label": "classification", "target": "regression"}


@dataclass(frozen=True)
class Entry:
    """One entry of a batch."""

    key: str
    feature: str
    names: tuple[str, ...]
    """The name of each position, as in `Dataset.frames`."""
    cardinalities: tuple[int, ...] = ()


@dataclass(frozen=True)
class Table:
    continuous: tuple[Entry, ...]
    categorical: tuple[Entry, ...]
    targets: tuple[Entry, ...]
    task: str

    @classmethod
    def of(cls, data: Preprocessor, inputs: Sequence[str] | None = None, targets: Sequence[str] | None = None) -> Self:
        """By default, labels and targets are predicted from all other features but copies."""
        features = data.features
        for argument, names in (("inputs", inputs), ("targets", targets)):
            if isinstance(names, str):
                raise InputError(f"`{argument}` must be a list of features, not {names!r}.")
            for name in (name for name in names or () if name not in features):
                raise InputError(f"{data.store}: there is no feature `{name}`. {suggest(name, features)}")
        if targets is None:
            targets = [name for name, feature in features.items() if feature.kind in _TASKS]
        if inputs is None:
            inputs = [name for name, feature in features.items() if feature.kind not in (*_TASKS, "copy")]
        kinds = {features[name].kind for name in targets}
        if len(kinds) != 1 or not kinds <= _TASKS.keys():
            raise InputError(
                f"{data.store}: the model predicts features of type `label`, or of type `target`, and was given "
                f"{listed([f'{name}: {features[name].type}' for name in targets]) or 'none'}. Choose with `targets`."
            )
        if not inputs or set(inputs) & set(targets):
            raise InputError(f"{data.store}: `inputs` must name one or more features, and none that is predicted.")
        positions = position_names(features)
        for name in (name for name in inputs if not _entries(features[name], positions)):
            raise InputError(
                f"{data.store}: feature `{name}` ({features[name].type}) is not a fixed number of floats or ids, so a "
                "tabular model cannot take it. Name the others in `inputs`."
            )
        entries = [entry for name in inputs for entry in _entries(features[name], positions)]
        return cls(
            continuous=tuple(entry for entry in entries if not entry.cardinalities),
            categorical=tuple(entry for entry in entries if entry.cardinalities),
            targets=tuple(entry for name in targets for entry in _entries(features[name], positions)),
            task=_TASKS[kinds.pop()],
        )

    @property
    def inputs(self) -> list[str]:
        return _features(self.continuous + self.categorical)

    @property
    def features(self) -> list[str]:
        return [*self.inputs, *_features(self.targets)]

    def arrays(self, batch: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """`continuous` [B, n], `categorical` [B, m] and, if the batch has them all, `target` [B, t]."""
        rows = len(batch[(self.continuous + self.categorical)[0].key])
        groups = {"continuous": (self.continuous, np.float32), "categorical": (self.categorical, np.int64)}
        if all(entry.key in batch for entry in self.targets):
            groups["target"] = self.targets, np.int64 if self.task == "classification" else np.float32
        return {
            name: np.concatenate(
                [np.empty((rows, 0), dtype), *(np.asarray(batch[entry.key]).reshape(rows, -1) for entry in entries)],
                axis=1,
                dtype=dtype,
            )
            for name, (entries, dtype) in groups.items()
        }


def tabular_entries(data: Preprocessor) -> list[Entry]:
    """The entries of all features that a tabular model could take."""
    positions = position_names(data.features)
    return [entry for feature in data.features.values() for entry in _entries(feature, positions)]


def names_of(entries: Sequence[Entry]) -> list[str]:
    return [name for entry in entries for name in entry.names]


def cardinalities_of(entries: Sequence[Entry]) -> list[int]:
    return [count for entry in entries for count in entry.cardinalities]


def _features(entries: Sequence[Entry]) -> list[str]:
    return list(dict.fromkeys(entry.feature for entry in entries))


def _entries(feature: FeatureInfo, positions: Mapping[str, list[str]]) -> list[Entry]:
    name = feature.name
    if feature.layout == "fixed" and len(feature.shape) <= 1:
        if (feature.dtype or "").startswith("float"):
            keys = [name, f"{name}_missing"] if feature.options.get("indicator") else [name]
            return [Entry(key, name, tuple(positions.get(key, [key]))) for key in keys]
        if len(feature.cardinalities) == len(names := positions.get(name, [name])):
            return [Entry(name, name, tuple(names), tuple(feature.cardinalities))]
    return []
