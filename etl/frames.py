"""Batches as pandas frames, with one column for each position of a feature."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from etl.errors import InputError, MissingExtraError
from etl.features.info import FeatureInfo
from etl.reader.tokens import derived_keys, items_key
from etl.storage.columns import Column


def position_names(features: Mapping[str, FeatureInfo]) -> dict[str, list[str]]:
    """Name each position of each `[B, n]` batch entry. A name that is used twice is prefixed with its entry's key."""
    wanted: dict[str, list[str]] = {}
    for name, feature in features.items():
        if names := _names(feature):
            wanted[name] = names
            if feature.options.get("indicator"):
                wanted[f"{name}_missing"] = [f"{position}_missing" for position in names]
    unsplit = [name for name in features if name not in wanted]
    unsplit += [f"{name}_missing" for name in unsplit if features[name].options.get("indicator")]
    uses = Counter([*unsplit, *(position for names in wanted.values() for position in names)])
    return {key: [name if uses[name] == 1 else f"{key}_{name}" for name in names] for key, names in wanted.items()}


def _names(feature: FeatureInfo) -> list[str]:
    names = ["_".join(output) for output in feature.outputs]
    if feature.layout == "object" and feature.kind == "copy":
        return names
    if feature.layout != "fixed" or len(feature.shape) != 1:
        return []
    if feature.shape == (len(names),):
        return names
    return [f"{feature.name}_{position}" for position in range(feature.shape[0])]


class Framer:
    """Turns a batch into a frame, and then applies the user's `transform`."""

    def __init__(
        self,
        features: Mapping[str, FeatureInfo],
        columns: Sequence[Column] = (),
        transform: Callable[[Any], Any] | None = None,
    ) -> None:
        if transform is not None and not callable(transform):
            raise InputError(f"`transform` must be a function of a frame, not {transform!r}.")
        self._names, self._transform = position_names(features), transform
        self._ragged = [column for column in columns if column.layout == "ragged"]
        _pandas()

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        cells: dict[str, Any] = {}
        nulls = getattr(batch, "nulls", {})
        entries = {**batch, **{key: np.where(mask, None, batch[key]) for key, mask in nulls.items() if mask.any()}}
        unpadded = self._unpadded(entries)
        for key, entry in entries.items():
            for name, values in self._columns(key, unpadded.get(key, entry)):
                if name in cells:
                    raise InputError(f"Two columns of the frame would be named `{name}`. Rename the feature `{key}`.")
                cells[name] = values
        frame = _pandas().DataFrame(cells)
        frame = frame.iloc[: getattr(batch, "real_rows", None)]
        return frame if self._transform is None else self._transform(frame)

    def _columns(self, key: str, entry: Any) -> list[tuple[str, np.ndarray]]:
        names = self._names.get(key)
        if isinstance(entry, np.ndarray) and entry.ndim == 1:
            return [(key, entry)]
        if names is None:
            return [(key, _objects(entry))]
        if isinstance(entry, np.ndarray):
            return list(zip(names, entry.T, strict=True))
        return [(name, _objects([row[position] for row in entry])) for position, name in enumerate(names)]

    def _unpadded(self, batch: Mapping[str, Any]) -> dict[str, list[np.ndarray]]:
        """Return the variable-length entries as unpadded rows. A pack whose batch has no length keeps its padding."""
        rows = {}
        for column in (column for column in self._ragged if items_key(column) in batch and not column.one_hot):
            keys = dict(derived_keys(column))
            if "length" in keys:
                lengths = batch[keys.pop("length")]
            elif "attention_mask" in keys:
                lengths = batch[keys["attention_mask"]].sum(axis=1)
            elif f"{column.feature}_length" in batch:
                lengths = batch[f"{column.feature}_length"]
            else:
                continue
            for key in (key for key in (items_key(column), *keys.values()) if key in batch):
                rows[key] = [row[:length] for row, length in zip(batch[key], lengths, strict=True)]
        return rows


def _objects(values: Any) -> np.ndarray:
    """Return an object array with a cell for each row, or pandas would turn integers with a null into floats."""
    return np.fromiter(values, object, len(values))


def _pandas() -> Any:
    try:
        import pandas as pd
    except ModuleNotFoundError:
        raise MissingExtraError("Frames need pandas, which is not installed: pip install pandas.") from None
    return pd
