"""What a trainer is given in place of its own dataset, and the batches that a Hugging Face model takes."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.masking import without_secrets
from etl.reader.batch import Batch
from etl.torch import Loader

_SIZES = ("batch_size", "max_tokens", "max_seconds")


class Shards:
    """A split of a dataset, with options for `etl.torch.Loader`. The trainer opens it once its ranks are known."""

    def __init__(self, uri: str | os.PathLike[str] | Dataset, split: str = "train", **options: Any) -> None:
        if isinstance(uri, Dataset):
            options = {
                name: getattr(uri, name) for name in ("version", "vocabulary_version", "storage_options")
            } | options
            uri = uri.uri
        self.uri, self.split, self.options = os.fspath(uri), split, options

    def __repr__(self) -> str:
        return f"Shards({without_secrets(self.uri)!r}, {self.split!r})"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        """The rows. Like an iterable dataset, one that follows a build has no length."""
        if self.follows:
            raise TypeError(f"{self} follows a build, so it has no known length. Train for a number of steps.")
        return self._rows

    @property
    def follows(self) -> bool:
        return bool(self.options.get("follow"))

    def dataset(self, version: int | None = None) -> Dataset:
        return Dataset(
            self.uri, version or self.options.get("version"), storage_options=self.options.get("storage_options")
        )

    def loader(self, batch_size: int, *, accepted: Collection[str] | None = None, **defaults: Any) -> Loader:
        """Batches of `model_inputs`. The trainer's `batch_size` and `defaults` yield to this object's own options."""
        if all(self.options.get(name) is None for name in _SIZES):
            defaults["batch_size"] = batch_size
        options = defaults | {name: value for name, value in self.options.items() if value is not None}
        options["transform"] = partial(_inputs_after, options.get("transform"), accepted)
        return Loader(self.uri, self.split, **options)

    @cached_property
    def _rows(self) -> int:
        return self.dataset().rows(self.split)


class Endless:
    """One epoch after another, with no length: a run of `max_steps` that does not depend on when a build ends."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.loader
            if not len(self.loader):
                raise InputError("The build has ended, and the split that is trained on has no rows.")


def model_inputs(batch: Mapping[str, Any], accepted: Collection[str] | None = None) -> dict[str, Any]:
    """The entries that a model's `forward` accepts, or all. A `label` becomes `labels`, as in Trainer's collators."""
    inputs = dict(batch)
    if "label" in inputs:
        inputs["labels"] = inputs.pop("label")
    if accepted is None:
        return inputs
    if "position_ids" in inputs and "position_ids" not in accepted:
        raise InputError(
            "The rows are packed, and this model takes no `position_ids`, so it cannot keep their documents apart. "
            "Build with `bucket` in place of `pack`."
        )
    kept = {name: entry for name, entry in inputs.items() if name in accepted}
    if not kept.keys() - {"labels"}:
        raise InputError(
            f"The model takes {listed(list(accepted))}, and the batch has {listed(list(inputs))}. "
            "Name the spec's features as the model's arguments, such as `input_ids`."
        )
    return kept


def _inputs_after(
    transform: Callable[[Any], Any] | None, accepted: Collection[str] | None, batch: Batch
) -> dict[str, Any]:
    result = batch if transform is None else transform(batch)
    if not isinstance(result, Mapping):
        raise InputError(f"For a Trainer, `transform` must return a dict, not {type(result).__name__}.")
    return model_inputs(result, accepted)
