"""The base of `text` and `chat`: a tokenizer, limits on length, and how tokens are stored and batched."""

from abc import ABC
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import InputError
from etl.features.base import Encoder, Feature, Fitted, Needs
from etl.features.ledger import Ledger
from etl.options import Count, OptionError, Whole
from etl.storage.arrays import as_lists, offsets_of, to_arrow
from etl.storage.columns import Column, describe
from etl.text.sequences import Sequences, id_dtype
from etl.text.tokenizer import Tokenizer

# A feature of this name gives the batch keys that Hugging Face models take.
INPUT_IDS = "input_ids"
# A feature of this name is what such a model predicts.
LABELS = "labels"


class TokenFeature(Feature, ABC):
    revision: str | None = None
    """The branch, tag or commit of a tokenizer on the Hub."""
    tokenizer_as_saved: bool = False
    """Use tokenizer.json exactly as saved, without the changes that transformers makes in loading it."""
    special_tokens: dict[Literal["bos_token", "eos_token", "pad_token", "unk_token"], str] = Field(default_factory=dict)
    """Tokens of the vocabulary to use in place of those that the tokenizer names."""
    min_length: Annotated[Whole, Field(ge=0)] | None = None
    """Records with fewer tokens are filtered out. Empty texts are rejected unless this is 0."""
    max_length: Count | None = None
    """The most tokens in a row. With best-fit packing, by default the pack's length."""
    too_long: Literal["reject", "filter", "truncate", "split"] | None = None
    """What becomes of a record above `max_length`. By default it is rejected."""

    @model_validator(mode="after")
    def _ordered_lengths(self) -> Self:
        if self.min_length and self.max_length and self.min_length > self.max_length:
            raise OptionError("min_length", f"`min_length` is above `max_length`, which is {self.max_length}.")
        return self

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        if self.min_length == 0:
            raise OptionError("min_length", "empty rows cannot be packed. Remove `min_length: 0`.")
        if cuts:
            return self
        for key in ("max_length", "min_length"):
            if (getattr(self, key) or 0) > length:
                raise OptionError(key, f"`{key}` is above the length of a pack, which is {length}.")
        return self.model_copy(update={"max_length": self.max_length or length})


class TokenEncoder(Encoder, ABC):
    """Prepares a list of ids for each row or, where only some tokens are trained, a struct of `ids` and `trained`."""

    # Whether only some tokens are trained.
    masked = False
    # A transcript is a label, and absent at inference. Tokenizing takes many times the memory and time of reading.
    needs = Needs(statistics=False, optional=True, stores_input_types=False, unit_bytes=16 << 20, chunk_bytes=1 << 20)

    def __init__(
        self, name: str, inputs: pa.Schema, options: TokenFeature, tokenizer: Tokenizer | None, size: int | None
    ) -> None:
        super().__init__(name, inputs)
        if options.too_long and not options.max_length:
            raise OptionError("too_long", "`too_long` needs a `max_length`.")
        self.options = options
        self.tokenizer = tokenizer
        self.size = size
        self._mask_column = f"{name}_trained"
        self.needs = replace(self.needs, splits_records=options.too_long == "split")

    def apply_limits(self, lengths: np.ndarray, ledger: Ledger) -> None:
        """Drop the records that are too short, and those that are too long unless they are truncated or split."""
        limits = self.options
        if limits.min_length:
            ledger.filter(lengths < limits.min_length, f"`{self.name}` under {limits.min_length} tokens")
        if limits.max_length and limits.too_long == "filter":
            ledger.filter(lengths > limits.max_length, f"`{self.name}` over {limits.max_length} tokens")
        elif limits.max_length and limits.too_long in (None, "reject"):
            ledger.reject(
                lengths > limits.max_length,
                "too long",
                lambda row: f"{lengths[row]} tokens, and `{self.name}` takes {limits.max_length}; see its `too_long`",
            )

    def python_values(self, values: pa.Array, ledger: Ledger, convert: Callable[[pa.Array], list[Any]]) -> list[Any]:
        """Apply `convert`. A string that is not UTF-8, as Parquet and Arrow can hold, is rejected and gives None."""
        try:
            return convert(values)
        except UnicodeDecodeError:
            converted = []
            for row in range(len(values)):
                try:
                    converted += convert(values.slice(row, 1))
                except UnicodeDecodeError as error:
                    ledger.reject(np.array([row]), "not UTF-8", error.reason)
                    converted.append(None)
            return converted

    def as_arrow(self, rows: Sequences) -> pa.Array:
        ids = as_lists(to_arrow(rows.ids.astype(id_dtype(self.size or 1 << 32))), rows.lengths)
        if rows.trained is None:
            return ids
        return pa.StructArray.from_arrays([ids, as_lists(to_arrow(rows.trained), rows.lengths)], ["ids", "trained"])

    def lengths(self, prepared: pa.Array) -> np.ndarray:
        return np.diff(offsets_of(prepared.field(0) if pa.types.is_struct(prepared.type) else prepared))

    def fit(self, summary: Any) -> dict[str, Any]:
        return {"cardinalities": [self.size]} if self.size else {}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        if pa.types.is_struct(prepared.type):
            return {self.name: prepared.field(0), self._mask_column: prepared.field(1)}
        return {self.name: prepared}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        plain = describe(column.name, self.name, column.type)
        if column.name != self.name:
            return plain
        keys = self._keys("length", "labels") if self.masked else None
        if self.name == INPUT_IDS:
            keys = self._keys("attention_mask", "labels")
        mask = self._mask_column if self.masked else None
        return plain.model_copy(update={"dtype": "int64", "pad": self._pad_id(), "keys": keys, "mask": mask})

    def describe_packed(self, column: Column) -> Column:
        length = () if self.name == INPUT_IDS else ("length",)
        return column.model_copy(update={"keys": self._keys(*length, "position_ids", "labels"), "pad": self._pad_id()})

    def reserved_names(self, *, packed: bool) -> list[str]:
        kinds = ["labels", "position_ids"] if packed else ["labels"] if self.masked else []
        return [*self._keys(*kinds).values(), *([self._mask_column] if self.masked else [])]

    def given_vocabulary(self) -> list[Any] | None:
        return list(self.tokenizer.tokens) if self.tokenizer else None

    def decode(self, ids: list[int], vocabulary: Sequence[Any] | None) -> str | None:
        size = len(vocabulary) if vocabulary else self.size
        if size and max(ids, default=0) >= size:
            raise InputError(f"Feature `{self.name}` has {size} ids, and {max(ids)} is outside that range.")
        if vocabulary:
            return "".join(vocabulary[number] or ("\ufffd" if number else "") for number in ids)
        return self.tokenizer.decode(ids) if self.tokenizer else None

    def _keys(self, *kinds: str) -> dict[str, str]:
        return {kind: kind if self.name == INPUT_IDS else f"{self.name}_{kind}" for kind in kinds}

    def _pad_id(self) -> int:
        ids = [self.tokenizer.special_id(name) for name in ("pad_token", "eos_token")] if self.tokenizer else []
        return next((number for number in ids if number is not None), 0)
