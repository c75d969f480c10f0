"""What each of TRL's trainers takes in a batch, and which of its settings the build has made void."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from etl.dataset import Dataset
from etl.errors import InputError
from etl.integrations.shards import Shards, column_giving, longest_row

_PREFERENCE = ("input_ids", "attention_mask", "completion_mask")
# By the name of the trainer's class. A `label` arrives as `labels`.
ENTRIES = {
    "SFTTrainer": ("input_ids", "attention_mask", "position_ids", "labels"),
    "DPOTrainer": _PREFERENCE,
    "KTOTrainer": (*_PREFERENCE, "labels"),
    "RewardTrainer": ("input_ids", "attention_mask", "margin"),
}
_REFUSED = {
    "packing": "Use `pack` in the spec.",
    "eval_packing": "Use `pack` in the spec.",
    "padding_free": "Use `pack` or `bucket` in the spec.",
    "assistant_only_loss": "A `chat` feature trains only the replies already. Leave it out.",
    "chat_template_path": "Give the template to the spec's feature.",
    "formatting_func": "Use `derive` or `function` in the spec.",
    "precompute_ref_log_probs": "It needs all rows in a `datasets` table. Leave it out.",
}


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse, all at once, the settings with which TRL would prepare the rows."""
    problems = [f"`{key}`: {remedy}" for key, remedy in _REFUSED.items() if settings.get(key)]
    if settings.get("completion_only_loss") is not None:
        problems.append("`completion_only_loss`: The spec's feature decides which tokens are trained. Leave it out.")
    if problems:
        raise InputError("\n  ".join(["The build has prepared the rows, so TRL would ignore these.", *problems]))


def check_rows(trainer: str, shards: Shards, data: Dataset, max_length: int | None) -> None:
    """Refuse rows of another task, and rows that TRL would have cut or dropped."""
    column = column_giving(data, "input_ids")
    scored = column is not None and column is column_giving(data, "completion_mask")
    if trainer == "SFTTrainer":
        fits, wanted = not scored, "a `text` or `chat` feature named `input_ids`"
    elif trainer == "KTOTrainer":
        fits, wanted = scored, "a `preference` feature"
    else:
        fits, wanted = scored and bool(column and column.below), "a `preference` feature of chosen and rejected replies"
    if column is None or not fits:
        raise InputError(f"{trainer} needs {wanted}, and {shards} has none.")
    if max_length is not None and (longest := longest_row(data, shards.split, column)) > max_length:
        raise InputError(
            f"{shards} has a row of {longest:,} tokens, and the trainer's `max_length` is {max_length:,}. "
            "Set that to None, or lower `max_length` or the pack's `length` in the spec."
        )


def kto_inputs(inputs: dict[str, Any], *, paired: bool, with_kl: bool) -> dict[str, Any]:
    """KTO's batch. A pair is a good and a bad row, as when TRL takes pairs apart.

    KTO estimates its KL term from each prompt with the completion of the row before it.
    """
    ids, label = inputs["input_ids"], inputs.pop("labels", None)
    inputs["label"] = torch.arange(len(ids)) < len(ids) // 2 if paired else label.bool()
    if not with_kl:
        return inputs
    scored = inputs["completion_mask"].bool()
    asked = inputs["attention_mask"].bool() & ~scored
    prompts, completions = ([row[kept] for row, kept in zip(ids, mask, strict=True)] for mask in (asked, scored))
    rows = [torch.cat([prompt, completions[number - 1]]) for number, prompt in enumerate(prompts)]
    mismatched = pad_sequence(rows, batch_first=True)
    positions = torch.arange(mismatched.shape[1])
    present = positions < torch.tensor([len(row) for row in rows])[:, None]
    return inputs | {
        "KL_input_ids": mismatched,
        "KL_attention_mask": present.long(),
        "KL_completion_mask": (present & (positions >= asked.sum(1, keepdim=True))).long(),
    }
