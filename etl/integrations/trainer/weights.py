"""Giving each row its due weight: none for a stand-in, and the same in an evaluation on any number of ranks."""

import math
from typing import Any

import torch
import transformers
from accelerate.utils import recursively_apply

from etl.integrations.gather import gather_rows
from etl.integrations.shards import WholeBatches
from etl.integrations.trainer.inputs import is_ctc, rows_of
from etl.storage.columns import UNTRAINED
from etl.torch import Loader


class Weighting(transformers.Trainer):
    """A rank with a stand-in must still run the step, so that collectives match."""

    _in_filler = False
    # In an evaluation of `Shards`: each batch's loss, and the number of things that it is the mean of.
    _eval_losses: list[tuple[torch.Tensor, int]] | None = None
    _eval_rows = 0

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        counted = [
            {"labels": torch.full_like(batch["labels"], UNTRAINED)} if is_filler(batch) and "labels" in batch else batch
            for batch in batch_samples
        ]
        items = super()._get_num_items_in_batch(counted, device)
        if not torch.is_tensor(items):
            return items
        if self._eval_losses is not None and self.args.n_gpu <= 1:
            # Some models divide by this number and some by their own count, so the two must agree.
            return items.new_tensor(max(1, self._targets(batch_samples[0])))
        return items.clamp(min=1) if any(map(is_filler, batch_samples)) else items

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._in_filler = is_filler(inputs)
        try:
            return super().training_step(model, _with_a_loss(inputs), *args, **kwargs)
        finally:
            self._in_filler = False

    def compute_loss(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if not self._in_filler:
            return loss
        return (loss[0].nan_to_num() * 0, *loss[1:]) if isinstance(loss, tuple) else loss.nan_to_num() * 0

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, Loader | WholeBatches):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        averaged, self.gather_function = self.args.average_tokens_across_devices, self._gather_rows
        # Each rank's loss is then that of its own batch.
        self.args.average_tokens_across_devices = False
        losses = self._eval_losses = []
        try:
            output = super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.average_tokens_across_devices, self._eval_losses = averaged, None
        prefix = kwargs.get("metric_key_prefix", args[3] if len(args) > 3 else "eval")
        if losses:
            output.metrics[f"{prefix}_loss"] = self._mean(losses)
        return output

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._eval_losses is None:
            return super().prediction_step(model, inputs, *args, **kwargs)
        self._eval_rows, targets = (0, 0) if is_filler(inputs) else (inputs.real_rows, self._targets(inputs))
        loss, *rest = super().prediction_step(model, _with_a_loss(inputs), *args, **kwargs)
        if loss is not None:
            summed = is_ctc(self.model) and self.model.config.ctc_loss_reduction == "sum"
            self._eval_losses.append((loss / max(1, targets) if summed else loss, targets))
        return loss, *rest

    def _targets(self, batch: Any) -> int:
        """What a batch's loss is the mean of: its trained tokens if it has a label for each, or else its rows."""
        labels, model = batch.get("labels"), self.model
        if not torch.is_tensor(labels) or labels.is_floating_point() or is_ctc(self.model):
            return int(getattr(batch, "real_rows", 0) or rows_of(batch, model))
        generates = hasattr(model, "can_generate") and model.can_generate()
        if labels.ndim > 1 and generates and not model.config.is_encoder_decoder:
            labels = labels[..., 1:]
        return int((labels != UNTRAINED).sum())

    def _mean(self, losses: list[tuple[torch.Tensor, int]]) -> float:
        own = torch.stack([torch.stack([loss.float(), loss.float().new_tensor(count)]) for loss, count in losses])
        values, counts = self.accelerator.gather(own).cpu().double().unbind(1)
        kept = (counts > 0) & (values.isfinite() | (not self.args.logging_nan_inf_filter))
        return float((values * counts)[kept].sum() / counts[kept].sum()) if kept.any() else math.nan

    def _gather_rows(self, data: Any) -> Any:
        """All ranks' real rows. A loss comes repeated to the nominal batch size, and leaves with one entry a row."""

        def own(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[torch.arange(self._eval_rows) % len(tensor)] if tensor.ndim else tensor

        return gather_rows(recursively_apply(own, data), real=self._eval_rows > 0)


def is_filler(batch: Any) -> bool:
    return bool(getattr(batch, "filler", False))


def _with_a_loss(batch: Any) -> Any:
    """A stand-in has no target, and a mean over none is NaN, whose gradient no weight turns into zero."""
    labels = batch.get("labels") if is_filler(batch) else None
    if not torch.is_tensor(labels) or (labels != UNTRAINED).any():
        return batch
    labels = labels.clone()
    labels[..., -1:] = 0
    return batch.holding(batch | {"labels": labels})
