"""`text` with two `columns`: a pair of texts in one row, with the type of each token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.features.base import Fitted
from etl.features.ledger import Ledger
from etl.features.tokens.documents import TextEncoder
from etl.options import OptionError
from etl.storage.arrays import as_lists, to_arrow
from etl.storage.columns import Column
from etl.text.sequences import Sequences
from etl.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from etl.features.tokens.text import Text


class PairEncoder(TextEncoder):
    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        super().__init__(name, inputs, options, tokenizer)
        if (pair := tokenizer.pair_format) is None:
            raise OptionError("columns", "a pair needs a tokenizer.json, which says how its two texts are joined.")
        self._pair, self._added = pair, len(pair.types) - 2
        if options.max_length and options.max_length < len(pair.types):
            raise OptionError("max_length", "the special tokens leave no room for two texts.")
        # Types are for models such as BERT. A tokenizer that adds no tokens gives them too, but its model takes none.
        typed = pair.prefix and pair.middle and any(pair.types)
        self._types_column = self._keys("token_type_ids")["token_type_ids"] if typed else None

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        first, second = (self.documents(rows.select([column]), ledger) for column in (0, 1))
        lengths = first.lengths + second.lengths + self._added
        self.apply_limits(lengths, ledger)
        if self.options.too_long == "truncate" and (limit := self.options.max_length):
            ledger.count("truncated tokens", np.maximum(lengths - limit, 0))
            kept = _longest_first(first.lengths, second.lengths, limit - self._added)
            first, second = first.cut(first.starts, kept[0]), second.cut(second.starts, kept[1])
        pair = self._pair
        joined = _framed(first, pair.prefix, pair.middle).followed_by(_framed(second, (), pair.suffix))
        ledger.count("tokens", joined.lengths)
        if self._types_column is None:
            return self.as_arrow(joined)
        repeats = np.ones((rows.num_rows, len(pair.types)), np.int64)
        repeats[:, len(pair.prefix)], repeats[:, -1 - len(pair.suffix)] = first.lengths, second.lengths
        types = np.repeat(np.tile(np.array(pair.types, np.uint8), rows.num_rows), repeats.ravel())
        parts = [self.as_arrow(joined), as_lists(to_arrow(types), joined.lengths)]
        return pa.StructArray.from_arrays(parts, ["ids", "types"])

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        if self._types_column is None:
            return {self.name: prepared}
        return {self.name: prepared.field(0), self._types_column: prepared.field(1)}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        described = super().describe(column, fitted)
        if column.name == self._types_column:
            return described.model_copy(update={"dtype": "int64", "keys": {}})
        # A pair is classified or scored, so its own tokens are no labels.
        keys = described.keys and {kind: key for kind, key in described.keys.items() if kind != "labels"}
        return described.model_copy(update={"keys": keys})

    def reserved_names(self, *, packed: bool) -> list[str]:
        return [self._types_column] if self._types_column else []


def _framed(texts: Sequences, before: Sequence[int], after: Sequence[int]) -> Sequences:
    every = np.ones(len(texts.lengths), np.bool_)
    for token in reversed(before):
        texts = texts.framed(token, every, front=True)
    for token in after:
        texts = texts.framed(token, every, front=False)
    return texts


def _longest_first(first: np.ndarray, second: np.ndarray, room: int) -> tuple[np.ndarray, np.ndarray]:
    """The lengths that transformers keeps: the shorter text up to half the room, and the longer the rest."""
    shorter = np.minimum(np.minimum(first, second), room // 2)
    longer = np.minimum(np.maximum(first, second), room - shorter)
    return np.where(first > second, longer, shorter), np.where(first > second, shorter, longer)
