"""An `Accelerator` that prepares a Loader as it does a DataLoader. docs/trainers.md is the manual."""

from collections.abc import Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, recursively_apply, send_to_device

from etl.errors import InputError
from etl.integrations.gather import gather_rows
from etl.torch import Loader

__all__ = ["ShardsAccelerator"]


class _PreparedLoader:
    """A Loader that moves its batches to the device, and tells accelerate where in the epoch it is."""

    # accelerate cuts this many repeated rows off an epoch's last batch. Ours has none.
    remainder = 0

    def __init__(self, loader: Loader, accelerator: Accelerator) -> None:
        self.loader, self._accelerator = loader, accelerator
        self.end_of_dataloader = self.filler = False
        # Of the current batch: all its rows, if its shape is fixed, and the real ones.
        self.rows: tuple[int | None, int] = None, 0

    def __getattr__(self, name: str) -> Any:
        if name == "loader":
            raise AttributeError(name)
        return getattr(self.loader, name)

    def __len__(self) -> int:
        return len(self.loader)

    def real_part(self, values: Any) -> Any:
        """Of a value for each row of the current batch, those for its real rows."""
        total, real = self.rows
        return values[:real] if getattr(values, "ndim", 1) and len(values) == total else values

    def __iter__(self) -> Iterator[Any]:
        loader, accelerator = self.loader, self._accelerator
        accelerator.gradient_state._add_dataloader(self)
        try:
            # A transform may give any object, so the real rows are counted by the loader.
            before = loader.stats.rows
            for batch in loader:
                real, before = loader.stats.rows - before, loader.stats.rows
                self.filler, self.end_of_dataloader = not real, loader.step == 0
                self.rows = loader.batch_sizes[batch.bucket] if getattr(batch, "fixed_shape", False) else None, real
                yield send_to_device(batch, accelerator.device) if accelerator.device_placement else batch
        finally:
            self.end_of_dataloader = self.filler = False
            accelerator.gradient_state._remove_dataloader(self)


class ShardsAccelerator(Accelerator):
    """Once it has prepared a Loader, a scheduler moves one step for each of the optimizer's, on any number of ranks.

    In a loop over that loader, `backward` and `gather_for_metrics` leave stand-ins out.
    """

    _has_loader = False

    def prepare(self, *args: Any, **options: Any) -> Any:
        prepared = super().prepare(*args, **options)
        results = [prepared] if len(args) == 1 else prepared
        results = [self._prepare_loader(item) if isinstance(item, Loader) else item for item in results]
        for scheduler in self._schedulers if self._has_loader else ():
            # Otherwise it moves once for each process, since a DataLoader's length counts the batches of them all.
            scheduler.split_batches = True
        return results[0] if len(args) == 1 else tuple(results)

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        loader = self.gradient_state.active_dataloader
        super().backward(loss * 0 if isinstance(loader, _PreparedLoader) and loader.filler else loss, **options)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        loader = self.gradient_state.active_dataloader
        if not isinstance(loader, _PreparedLoader):
            return super().gather_for_metrics(input_data, use_gather_object)
        if use_gather_object or not _only_tensors(input_data):
            return gather_object([] if loader.filler else loader.real_part(input_data))
        return gather_rows(recursively_apply(loader.real_part, input_data), real=not loader.filler)

    def _prepare_loader(self, loader: Loader) -> _PreparedLoader:
        if loader.world_size > self.num_processes:
            raise InputError(
                f"The loader is one of {loader.world_size} ranks, and accelerate counts {self.num_processes}, so they "
                "would not share gradients. Without GPUs, pass `cpu=True`."
            )
        self._has_loader = True
        return _PreparedLoader(loader, self)


def _only_tensors(data: Any) -> bool:
    try:
        recursively_apply(lambda tensor: tensor, data, error_on_other_type=True)
    except TypeError:
        return False
    return True
