"""Keeping the documents of a packed row apart, and finding out whether a model does."""

from typing import Any

import torch
import transformers

from etl.errors import InputError
from etl.reader.tokens import attention_arguments, document_bounds

_PROBE_TOKENS = 8
# Of the largest logit. Rows of one batch are computed alike, so these are far above any rounding.
_TOLERANCE, _HALF_PRECISION_TOLERANCE = 1e-4, 2e-2


def document_numbers(position_ids: torch.Tensor) -> torch.Tensor:
    """`seq_idx`, by which the kernels of convolution and recurrent layers start afresh with each document."""
    return ((position_ids.flatten() == 0).cumsum(0) - 1).int().view_as(position_ids)


class Packing(transformers.Trainer):
    """Tries the model on a small pack before its first real one.

    Whether documents stay apart depends on the layers, the attention function and the kernels that are installed, so
    no list of models could say.
    """

    _untried_pack: str | None = None

    def training_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_apart(model, inputs)
        return super().training_step(model, inputs, *args, **kwargs)

    def prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        self._check_apart(model, inputs)
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _check_apart(self, model: Any, inputs: Any) -> None:
        if self._untried_pack is None or "position_ids" not in inputs:
            return
        config = getattr(self.model, "config", None)
        kinds = getattr(config.get_text_config(), "layer_types", None) if config is not None else None
        stateful = sorted({kind for kind in kinds or () if "attention" not in kind or "linear" in kind})
        half = self.args.bf16 or self.args.fp16 or next(self.model.parameters()).element_size() < 4
        cause = f"Its {' and '.join(stateful)} layers carry state from one to the next. " if stateful else ""
        refusal = (
            f"{self._untried_pack} is packed, and {type(self.model).__name__} cannot keep the documents of a row "
            f"apart. {cause}Build with `bucket` in place of `pack`."
        )
        try:
            leak = self._leak(model, inputs)
        except ValueError as error:  # some layers say themselves that they lack a kernel for packs
            raise InputError(f"{refusal}\nThe model says: {error}") from error
        # What a layer with state lets through can be small, and must not pass for rounding.
        if leak > (_HALF_PRECISION_TOLERANCE if half and not stateful else _TOLERANCE):
            raise InputError(refusal)
        self._untried_pack = None

    def _leak(self, model: Any, inputs: Any) -> float:
        """How far a document's logits move when only the document before it changes."""
        generator = torch.Generator().manual_seed(0)
        most = max(int(inputs["input_ids"].max()), 2)
        ids = torch.randint(1, most + 1, (2, 2 * _PROBE_TOKENS), generator=generator)
        ids[1, _PROBE_TOKENS:] = ids[0, _PROBE_TOKENS:]
        positions = torch.arange(_PROBE_TOKENS).repeat(2, 2)
        if len(inputs["input_ids"]) == 1:
            ids, positions = ids.view(1, -1), positions.view(1, -1)
        probe: dict[str, Any] = {"input_ids": ids, "position_ids": positions, "seq_idx": document_numbers(positions)}
        for name, value in attention_arguments(document_bounds(positions.numpy())).items():
            probe[name] = value if isinstance(value, int) else torch.from_numpy(value)
        training = {module: module.training for module in model.modules()}
        try:
            with torch.no_grad(), self.compute_loss_context_manager():
                outputs = model.eval()(**self._prepare_input({key: probe[key] for key in probe if key in inputs}))
        finally:
            for module, mode in training.items():
                module.training = mode
        logits = outputs["logits"] if isinstance(outputs, dict) else outputs[0]
        first, second = logits.float().reshape(2, 2 * _PROBE_TOKENS, -1)[:, _PROBE_TOKENS:]
        return float((first - second).abs().max() / first.abs().max())
