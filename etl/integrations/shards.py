"""What a trainer is given in place of its own dataset, and the batches that a Hugging Face model takes."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.masking import without_secrets
from etl.reader.batch import ROW_MASK, Batch
from etl.reader.collate import batch_keys
from etl.reader.mixing.weights import WEIGHTED_SPLIT
from etl.reader.tokens import ATTENTION_ARGUMENTS
from etl.storage.columns import Column
from etl.storage.inventory import all_shards
from etl.torch import Loader

Step = Callable[[Batch], Mapping[str, Any]]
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
        """The rows of an epoch. Like an iterable dataset, one that follows a build has no length."""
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

    def loader(
        self, batch_size: int, *, accepted: Collection[str] | None = None, steps: Sequence[Step] = (), **defaults: Any
    ) -> Loader:
        """Batches of `model_inputs`, changed by each of `steps`.

        The trainer's `batch_size` and `defaults` yield to this object's own options.
        """
        if all(self.options.get(name) is None for name in _SIZES):
            defaults["batch_size"] = batch_size
        options = defaults | {name: value for name, value in self.options.items() if value is not None}
        options["transform"] = partial(_inputs_after, options.get("transform"), accepted, steps)
        return Loader(self.uri, self.split, **options)

    @cached_property
    def _rows(self) -> int:
        epoch_rows = self.options.get("epoch_rows") if self.split == WEIGHTED_SPLIT else None
        return epoch_rows or self.dataset().rows(self.split, self.options.get("source"))


class Endless:
    """One epoch after another, with no length: a run of `max_steps` that does not depend on when a build ends."""

    def __init__(self, loader: Loader) -> None:
        self.loader = loader

    def __iter__(self) -> Iterator[Any]:
        while True:
            yield from self.loader
            if not len(self.loader):
                raise InputError("The build has ended, and the split that is trained on has no rows.")


class WholeBatches:
    """The batches that a single rank would get, dealt out to the ranks in turn. Each rank reads them all."""

    def __init__(self, loader: Loader, rank: int, world_size: int) -> None:
        self.loader, self._rank, self._world_size = loader, rank, world_size

    def __len__(self) -> int:
        return -(-len(self.loader) // self._world_size)

    def __iter__(self) -> Iterator[Any]:
        total = len(self.loader)
        for number, batch in enumerate(self.loader):
            turn = number % self._world_size
            if turn == self._rank:
                yield batch
            elif number == total - 1 and turn < self._rank:
                batch.filler, batch.real_rows = True, 0
                yield batch


def column_giving(data: Dataset, key: str) -> Column | None:
    """The column that a batch's entry comes from."""
    return next((column for column in data.manifest.columns if key in batch_keys([column])), None)


def longest_row(data: Dataset, split: str, column: Column) -> int:
    in_split = [shard for shard in all_shards(data.store, data.manifest) if shard.split == split]
    names = [name for name in (column.name, column.below) if name]
    return max((shard.lengths[name].max for shard in in_split for name in names if name in shard.lengths), default=0)


def model_inputs(batch: Mapping[str, Any], accepted: Collection[str] | None = None) -> dict[str, Any]:
    """The entries that a model's `forward` accepts, or all. A `label` becomes `labels`, as in Trainer's collators."""
    inputs = {name: entry for name, entry in batch.items() if name != ROW_MASK or name in (accepted or ())}
    if "label" in inputs:
        inputs["labels"] = inputs.pop("label")
    if accepted is None:
        return inputs
    if "position_ids" in inputs and "position_ids" not in accepted:
        raise InputError(
            "The rows are packed, and this model takes no `position_ids`, so it cannot keep their documents apart. "
            "Build with `bucket` in place of `pack`."
        )
    kept = {name: entry for name, entry in inputs.items() if name in accepted or name in ATTENTION_ARGUMENTS}
    if not kept.keys() - {"labels"}:
        raise InputError(
            f"The model takes {listed(list(accepted))}, and the batch has {listed(list(inputs))}. "
            "Name the spec's features as the model's arguments, such as `input_ids`."
        )
    return kept


def _inputs_after(
    transform: Callable[[Any], Any] | None, accepted: Collection[str] | None, steps: Sequence[Step], batch: Batch
) -> dict[str, Any]:
    result = batch if transform is None else transform(batch)
    if not isinstance(result, Mapping):
        raise InputError(f"For a Trainer, `transform` must return a dict, not {type(result).__name__}.")
    inputs = batch.holding(model_inputs(result, accepted))
    for step in steps:
        inputs = inputs.holding(step(inputs))
    return inputs
