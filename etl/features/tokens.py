"""What `text` and `chat` share: a tokenizer, limits on length, and how tokens are stored and batched."""

from abc import ABC
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.features.base import Encoder, Feature, Fitted
from etl.features.ledger import Ledger
from etl.options import Count, OptionError, Whole
from etl.storage.arrays import offsets_of, to_arrow
from etl.storage.columns import Column, describe
from etl.text.sequences import Sequences, as_lists, id_dtype
from etl.text.tokenizer import Tokenizer

# A feature of this name gives the batch keys that Hugging Face models take.
INPUT_IDS = "input_ids"


class TokenFeature(Feature, ABC):
    revision: str | None = None
    """The branch, tag or commit of a tokenizer on the Hub."""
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


class TokenEncoder(Encoder, ABC):
    """Prepares a list of ids a row or, where only some are trained, a struct of `ids` and `trained`."""

    # A transcript is a label, and absent at inference.
    optional = True
    # Tokenizing takes many times the memory and time of reading.
    unit_bytes = 16 << 20
    chunk_bytes = 1 << 20

    def __init__(
        self, name: str, inputs: pa.Schema, options: TokenFeature, tokenizer: Tokenizer | None, size: int | None
    ) -> None:
        super().__init__(name, inputs)
        if options.too_long and not options.max_length:
            raise OptionError("too_long", "`too_long` needs a `max_length`.")
        self.limits = options
        self.tokenizer = tokenizer
        self.size = size
        self.splits_records = options.too_long == "split"

    def apply_limits(self, lengths: np.ndarray, ledger: Ledger) -> None:
        """Turn away the records that are too short, or too long and not to be cut."""
        limits = self.limits
        if limits.min_length:
            ledger.filter(lengths < limits.min_length, f"`{self.name}` under {limits.min_length} tokens")
        if limits.max_length and limits.too_long == "filter":
            ledger.filter(lengths > limits.max_length, f"`{self.name}` over {limits.max_length} tokens")
        elif limits.max_length and limits.too_long in (None, "reject"):
            ledger.reject(
                lengths > limits.max_length,
                "too long",
                lambda row: f"{lengths[row]} tokens, and `{self.name}` takes {limits.max_length}",
            )

    def python_values(self, values: pa.Array, ledger: Ledger) -> list[Any]:
        """Parquet and Arrow files can hold strings that are not UTF-8. Their rows are rejected, and None here."""
        try:
            return values.to_pylist()
        except UnicodeDecodeError:
            listed = []
            for row, value in enumerate(values):
                try:
                    listed.append(value.as_py())
                except UnicodeDecodeError as error:
                    ledger.reject(np.array([row]), "not UTF-8", error.reason)
                    listed.append(None)
            return listed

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
            return {self.name: prepared.field(0), f"{self.name}_trained": prepared.field(1)}
        return {self.name: prepared}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        plain = describe(column.name, self.name, column.type)
        if column.name != self.name:
            return plain
        return plain.model_copy(update={"dtype": "int64", "pad": self._pad_id()})

    def _pad_id(self) -> int:
        ids: Sequence[int | None] = ()
        if self.tokenizer:
            ids = [self.tokenizer.special_id(name) for name in ("pad_token", "eos_token")]
        return next((number for number in ids if number is not None), 0)
