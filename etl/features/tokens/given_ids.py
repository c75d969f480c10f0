"""`text` for a column that holds token ids already."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.base import Fitted
from etl.features.ledger import Ledger
from etl.features.tokens.documents import TextEncoder
from etl.storage.arrays import to_numpy, validity
from etl.storage.columns import UNTRAINED
from etl.text.sequences import Sequences, ranges
from etl.text.tokenizer import Tokenizer
from etl.text.whisper import START

if TYPE_CHECKING:
    from etl.features.tokens.text import Text


class IdsEncoder(TextEncoder):
    """Takes token ids from the source. A special token is added only if it is asked for and absent."""

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer | None) -> None:
        super().__init__(name, inputs, options, tokenizer)
        self.masked, self._adds_once = options.labels_column is not None, True

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        return (), ()

    def has_eos(self) -> bool:
        return False

    def notes(self, fitted: Fitted) -> list[str]:
        return []

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        documents, limit = _numbers(rows.column(0)), self.size or 1 << 32
        ids, lengths, trained = documents.ids, documents.lengths, None
        self.reject_missing(rows, 0, ledger)
        self.reject_empty(lengths, self.options.column, ledger)
        outside = documents.counts((ids < 0) | (ids >= limit)) > 0
        ledger.reject(outside, "token id out of range", f"ids must be from 0 to {limit - 1}, and not null")
        if self.options.labels_column:
            labels = _numbers(rows.column(-1))
            uneven = labels.lengths != lengths
            ledger.reject(uneven, "labels do not match", lambda row: f"{labels.lengths[row]} for {lengths[row]} ids")
            given = np.full(len(ids), UNTRAINED)
            even = np.where(uneven, 0, lengths)
            given[ranges(documents.starts, even)] = labels.ids[ranges(labels.starts, even)]
            trained = given != UNTRAINED
            differing = documents.counts(trained & (given != ids)) > 0
            ledger.reject(differing, "labels do not match", "a label is neither -100 nor the id at its place")
        documents = Sequences(ids, lengths, trained)
        start = self.tokenizer.token_id(START) if self.tokenizer and self.is_target else None
        return documents if start is None else documents.without(start, front=True)


def holds_ids(kind: pa.DataType) -> bool:
    return (pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)) and pa.types.is_integer(kind.value_type)


def _numbers(lists: pa.Array) -> Sequences:
    """Read lists of integers, with -1 for a null item."""
    items = lists.flatten()
    lengths = to_numpy(pc.list_value_length(lists)).astype(np.int64) * validity(lists)
    return Sequences(np.where(validity(items), to_numpy(items).astype(np.int64), -1), lengths)
