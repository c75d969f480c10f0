"""The hooks that keep Lightning in step with a Loader. They serve both of its packages, and import neither."""

import math
import sys
from functools import partial
from typing import Any


class LoaderHooks:
    """Does nothing in a loop over any other loader."""

    def __init__(self) -> None:
        # By loader: the rows that it had delivered when last asked.
        self._rows_seen: dict[int, int] = {}
        self._in_filler = False
        # Without a length, Lightning reads one batch ahead. These are the loaders' states before and after that batch.
        self._trained: list[Any] = []
        self._ahead: tuple[list[Any], int] | None = None

    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._trained = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self._ahead = None
        if (loader := _training_loader(trainer)) is None:
            return
        fetcher = trainer.fit_loop._data_fetcher
        if getattr(fetcher, "batches", None):
            self._ahead = [loader.state_dict()], loader.stats.rows
        else:
            self._rows_seen[id(loader)] = loader.stats.rows
        if trainer.fit_loop.restarting and math.isfinite(trainer.num_training_batches):
            _align(trainer, loader)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, batch_idx: int) -> None:
        self._in_filler = False
        if (loader := _training_loader(trainer)) is None:
            return
        delivered = loader.stats.rows
        if self._ahead is not None:
            still_ahead = ([loader.state_dict()], delivered) if trainer.fit_loop._data_fetcher.batches else None
            (self._trained, delivered), self._ahead = self._ahead, still_ahead
        self._in_filler = not self._weigh(trainer, loader, delivered)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        if self._in_filler and loss.requires_grad:
            loss.register_hook(lambda gradient: gradient * 0)

    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self._ahead is not None:
            checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"] = self._trained

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        for loader in filter(_is_ours, trainer._active_loop._combined_loader.flattened):
            self._rows_seen[id(loader)] = loader.stats.rows

    def on_validation_batch_start(
        self, trainer: Any, module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if _is_ours(loader := trainer._active_loop._combined_loader.flattened[dataloader_idx]):
            self._weigh(trainer, loader, loader.stats.rows)

    on_test_start, on_test_batch_start = on_validation_start, on_validation_batch_start

    def _weigh(self, trainer: Any, loader: Any, delivered: int) -> int:
        """Make the batch's real rows its weight in what `log` averages, and return their number."""
        rows, self._rows_seen[id(loader)] = delivered - self._rows_seen.get(id(loader), 0), delivered
        results = trainer._results
        results.batch_size, results.update_metrics = float(rows), partial(_update_metric, results)
        return rows


def _update_metric(results: Any, key: str, value: Any, weight: Any) -> None:
    """Add a logged value to its epoch's total. That of a stand-in adds nothing, even if it is NaN or has a weight."""
    # Lightning's own `batch_size` is an integer or None, so a float marks a batch of ours.
    if isinstance(rows := results.batch_size, float):
        # Lightning averages the ranks' weights, and would round the average of integers down.
        weight, metric = float(weight) if rows else 0.0, results[key]
        if not rows and metric.is_tensor:
            if metric.meta.is_mean_reduction:
                value = value.nan_to_num()
            else:
                value = value.new_zeros(()) if metric.meta.is_sum_reduction else metric.value.clone()
    type(results).update_metrics(results, key, value, weight)


def _is_ours(loader: Any) -> bool:
    # Every Trainer gets these hooks, and one that has no Loader should not pay for importing the reader.
    module = sys.modules.get("etl.torch")
    return module is not None and isinstance(loader, module.Loader)


def _training_loader(trainer: Any) -> Any:
    loaders = trainer.fit_loop._combined_loader.flattened
    return loaders[0] if len(loaders) == 1 and _is_ours(loaders[0]) else None


def _align(trainer: Any, loader: Any) -> None:
    """Lightning ends an epoch when its count of batches reaches the loader's length. After a resume with another batch
    size or on other ranks, the count is of batches of the old size, so it is set by what the loader has left.
    """
    whole, progress = len(loader), trainer.fit_loop.epoch_loop.batch_progress
    if trainer.num_training_batches != whole:  # `limit_train_batches` counts steps, whatever their size
        return
    waiting = len(getattr(trainer.fit_loop._data_fetcher, "batches", ()))
    left = waiting + (0 if loader.state_dict()["between_epochs"] else loader.steps_left)
    if not (current := progress.current).ready:
        return
    shift = whole - left - current.ready
    for counter in ("ready", "started", "processed", "completed"):
        setattr(current, counter, getattr(current, counter) + shift)
