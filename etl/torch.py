"""The reader for PyTorch: batches of tensors, on the CPU or copied to a device while the trainer computes."""

import os
from typing import TYPE_CHECKING, Any

import numpy as np

from etl.devices import CudaTransfer, checked_device, map_tensors
from etl.errors import InputError, require
from etl.reader.batch import Batch, Hooks
from etl.reader.batches import Batches
from etl.reader.fetch import Fetch

if TYPE_CHECKING:
    import torch

    from etl.dataset import Dataset
else:
    torch = require("torch", "torch")

__all__ = ["Fetch", "Loader", "TensorBatch"]

_THREADS = "It reads and collates on threads of its own; `fetch=Fetch(concurrency=...)` sets the requests in flight."
_ORDER = "It orders rows and shares them among ranks itself: see `shuffle`, `seed`, `rank` and `world_size`."
_PINNED = '`device="cuda"` pins each batch and copies it while the trainer computes.'
# What takes the place of each argument of torch's DataLoader.
_INSTEAD = {
    **dict.fromkeys(("num_workers", "persistent_workers", "worker_init_fn", "multiprocessing_context"), _THREADS),
    **dict.fromkeys(("sampler", "generator", "in_order"), _ORDER),
    **dict.fromkeys(("pin_memory", "pin_memory_device"), _PINNED),
    "batch_sampler": "Use `max_tokens` or `max_seconds`, with `bucket` in the spec.",
    "collate_fn": "Batches come padded and stacked; `transform` can change each.",
    "drop_last": "Rows are spread evenly over the steps, so the last batch is never small.",
    "prefetch_factor": "Use `fetch=Fetch(ahead_bytes=...)`.",
    "timeout": "Use `fetch=Fetch(timeout_s=...)`.",
}


class DataLoaderArgumentError(InputError, TypeError):
    """An argument of torch's DataLoader was given. This is also a TypeError, as for any unknown argument."""


class TensorBatch(Batch):
    """Tensors by name. Strings and other objects stay lists, and times stay NumPy arrays."""

    def to(self, device: "torch.device | str | int", non_blocking: bool = False) -> Batch:
        """A copy on another device. Lightning and accelerate call this, so `filler` survives their transfers."""
        return map_tensors(self, lambda tensor: tensor.to(device, non_blocking=non_blocking))


class Loader(Batches):
    """`Batches` of tensors, with the same options and methods. `transform` gets them on the CPU.

    It is not a `DataLoader`, because accelerate would shard one a second time.
    """

    # Lightning reads this from whatever has a `sampler`.
    batch_sampler = None

    def __init__(
        self,
        uri: "str | os.PathLike[str] | Dataset",
        split: str = "train",
        *,
        device: "torch.device | str | int | None" = None,
        attention_arguments: bool = True,
        **options: Any,
    ) -> None:
        if unsupported := [f"`{name}`: {_INSTEAD[name]}" for name in options if name in _INSTEAD]:
            raise DataLoaderArgumentError(
                "\n  ".join(["A Loader is not a DataLoader, so leave these out.", *unsupported])
            )
        self.device = checked_device(device)
        if not isinstance(uri, str | os.PathLike):
            if not hasattr(uri, "uri"):
                raise InputError(f"A Loader reads a dataset's path or URI, or an `etl.Dataset`, not {uri!r}.")
            for name in ("version", "vocabulary_version", "storage_options"):
                if options.get(name) is None:
                    options[name] = getattr(uri, name, None)
            uri = uri.uri
        super().__init__(uri, split, attention_arguments=attention_arguments, **options)

    @property
    def sampler(self) -> "Loader":
        """Lightning, and loops written for DistributedSampler, call `loader.sampler.set_epoch`."""
        return self

    def _hooks(self) -> Hooks:
        def on_host(batch: Batch) -> Any:
            tensors = TensorBatch({name: _tensor(entry) for name, entry in batch.items()})
            vars(tensors).update(vars(batch))
            return self._transformed(tensors)

        if self.device.type == "cuda":
            transfer = CudaTransfer(self.device, on_host, self.stats)
            return Hooks(transfer.start, transfer.receive)
        if self.device.type == "cpu":
            return Hooks(on_host)
        return Hooks(on_host, lambda batch: map_tensors(batch, lambda tensor: tensor.to(self.device)))


def _tensor(entry: Any) -> Any:
    return torch.from_numpy(entry) if isinstance(entry, np.ndarray) and entry.dtype.kind not in "mM" else entry
