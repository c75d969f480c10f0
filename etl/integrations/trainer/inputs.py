"""What is done to a batch for one model, on the reader's thread."""

import inspect
from typing import Any

import torch

from etl.integrations.trainer.packing import document_numbers
from etl.reader.batch import Batch
from etl.reader.tokens import ATTENTION_ARGUMENTS
from etl.storage.columns import UNTRAINED


def unwrapped(model: Any) -> Any:
    """The model itself, or the one inside PEFT's adapters."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_ctc(model: Any) -> bool:
    return any(kind.__name__.endswith("ForCTC") for kind in type(unwrapped(model)).__mro__)


def rows_of(inputs: Any, model: Any) -> int:
    main = inputs.get(getattr(model, "main_input_name", "input_ids"))
    return len(next(entry for entry in inputs.values() if torch.is_tensor(entry)) if main is None else main)


def without_stand_ins(inputs: Batch, *, model: Any, paired: bool, masks: bool) -> Batch:
    """Take the stand-ins that fill a batch up to its fixed shape out of the loss.

    Where the loss leaves out labels of -100, the shape stays. Any other loss would count them, so they are cut off.
    """
    total, real = rows_of(inputs, model), inputs.real_rows
    inputs.real_rows = real * (1 + paired)
    if inputs.filler or inputs.real_rows >= total:
        return inputs
    kept = torch.arange(total) % (total // (1 + paired)) < real
    labels = inputs.get("labels")
    if masks and labels is not None and labels.dtype == torch.int64 and not is_ctc(model):
        labels[~kept] = UNTRAINED
        return inputs
    by_row = [name for name, entry in inputs.items() if torch.is_tensor(entry) and entry.shape[:1] == (total,)]
    return inputs.holding(inputs | {name: inputs[name][kept] for name in by_row})


def collated(inputs: Batch, *, model: Any) -> Batch:
    """Do what the model's usual collator does beyond padding."""
    model = unwrapped(model)
    ids, mask, labels = (inputs.get(name) for name in ("input_ids", "attention_mask", "labels"))
    config: Any = getattr(model, "config", None)
    pad = getattr(config.get_text_config(), "pad_token_id", None) if hasattr(config, "get_text_config") else None
    if ids is not None and mask is not None and ids.shape == mask.shape and pad is not None and pad >= 0:
        # Classifiers and reward models find a row's last token by this id, and not by the mask.
        inputs["input_ids"] = ids.masked_fill(mask == 0, pad)
    if labels is not None and labels.ndim == 2 and hasattr(model, "prepare_decoder_input_ids_from_labels"):
        # With label smoothing, the model never sees the labels from which it would make these.
        inputs.setdefault("decoder_input_ids", model.prepare_decoder_input_ids_from_labels(labels=labels))
    if "cu_seq_lens_q" in inputs:
        parameters = inspect.signature(model.forward).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            inputs["seq_idx"] = document_numbers(inputs["position_ids"])
        else:
            for name in set(ATTENTION_ARGUMENTS) - parameters.keys():
                del inputs[name]
    return inputs
