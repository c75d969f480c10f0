"""What is refused before training, because a model would otherwise train wrongly and say nothing."""

from contextlib import suppress
from typing import Any

import transformers

from etl.dataset import Dataset
from etl.errors import InputError
from etl.integrations.shards import Shards, column_giving
from etl.storage.columns import UNTRAINED

_PADDERS = (
    transformers.DefaultDataCollator,
    transformers.DataCollatorWithPadding,
    transformers.DataCollatorForSeq2Seq,
    transformers.DataCollatorForTokenClassification,
    transformers.DataCollatorForLanguageModeling,
)


def check_collator(collator: Any, data: Dataset) -> None:
    """Batches come whole and no collator runs, so only one that would give the same batches is accepted."""
    if difference := _difference(collator, data):
        name = getattr(collator, "__name__", type(collator).__name__)
        raise InputError(
            f"`Shards` come in whole batches, so the `data_collator` ({name}) would never run. {difference}"
        )


def _difference(collator: Any, data: Dataset) -> str | None:
    if collator is transformers.default_data_collator:
        return None
    if type(collator) not in _PADDERS or getattr(collator, "mlm", False):
        return "Do its work in `Shards(..., transform=...)`."
    if getattr(collator, "label_pad_token_id", UNTRAINED) != UNTRAINED:
        return f"It pads labels with {collator.label_pad_token_id}, and the batches have {UNTRAINED}. Leave it out."
    if getattr(collator, "padding", None) == "max_length":
        return "It pads to one length: give `Shards` that length as `pad_to_multiple_of`, and leave the collator out."
    if type(collator) is transformers.DataCollatorForLanguageModeling:
        labels = column_giving(data, "labels")
        if labels is None or labels.mask or labels is not column_giving(data, "input_ids"):
            return "It trains every token, and the dataset does not. Leave it out, or change the spec."
    return None


def check_labels(shards: Shards, data: Dataset) -> None:
    """Refuse a list of labels whose padding a loss would count."""
    column = column_giving(data, "labels")
    if column is None or column is column_giving(data, "input_ids") or shards.options.get("transform"):
        return
    if column.layout == "ragged" and "int" in (column.dtype or "") and column.pad != UNTRAINED:
        raise InputError(
            f"{shards} pads `labels` with {column.pad}, which the model would be trained to predict. "
            "Build it again, with the labels as the `target` or the `tags` of a `text` feature."
        )


def check_tokens(shards: Shards, data: Dataset, processor: Any) -> None:
    """Refuse ids that mean other tokens to the trainer. A speech model has tokens only in its labels."""
    tokenizer = getattr(processor, "tokenizer", processor)
    column = column_giving(data, "input_ids") or column_giving(data, "labels")
    if column is None or not hasattr(tokenizer, "get_vocab") or data.features[column.feature].kind == "label":
        return
    tokens = []
    with suppress(InputError):  # the ids came without a tokenizer
        tokens = data.vocabulary(column.feature)
    trainer_tokens = {number: token for token, number in tokenizer.get_vocab().items()}
    reserved = set(tokenizer.all_special_ids) if column is not column_giving(data, "input_ids") else set()
    for number, token in enumerate(tokens):
        theirs = trainer_tokens.get(number)
        # Vocabularies of characters name their padding, unknown and space in many ways.
        if token is not None and theirs != token and number not in reserved and (token, theirs) != (" ", "|"):
            raise InputError(
                f"{shards} was built with another tokenizer: its id {number} is {token!r}, and the trainer's is "
                f"{theirs!r}. Build it with the model's tokenizer."
            )
