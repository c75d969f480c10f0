"""NeMo's `val_loss` and `test_loss` as means over a whole split, whatever the batches and the ranks."""

from typing import Any

import torch
from lightning.pytorch import Callback


class SplitLosses(Callback):
    """NeMo gives every batch the same weight, a stand-in's too. So each batch's loss is replaced by the split's."""

    def __init__(self) -> None:
        # For each batch of the evaluation in progress: its rows, its real rows and their tokens.
        self.sizes: list[tuple[int, int, int]] = []

    def on_validation_start(self, trainer: Any, model: Any) -> None:
        self.sizes = []

    def on_test_start(self, trainer: Any, model: Any) -> None:
        self.sizes = []

    def on_validation_epoch_end(self, trainer: Any, model: Any) -> None:
        self._replace(trainer, model, getattr(model, "validation_step_outputs", []))

    def on_test_epoch_end(self, trainer: Any, model: Any) -> None:
        self._replace(trainer, model, getattr(model, "test_step_outputs", []))

    def _replace(self, trainer: Any, model: Any, outputs: list[dict[str, Any]]) -> None:
        if not self.sizes or len(outputs) != len(self.sizes):
            return
        rows, real, tokens = torch.tensor(self.sizes, device=model.device).unbind(1)
        # What NeMo divided each batch's sum by, and what the split's sum is divided by.
        by_reduction = {"mean_volume": (tokens, tokens), "sum": (torch.ones_like(rows), real)}
        divisors, counts = by_reduction.get(model.loss.config_reduction, (rows, real))
        for name in [name for name in outputs[0] if "loss" in name]:
            sums = torch.stack([output[name] for output in outputs]).float() * divisors
            own = torch.stack([sums[counts > 0].sum(), counts.sum()])
            total, count = trainer.strategy.reduce(own, reduce_op="sum")
            for output in outputs:
                output[name] = total / count
