"""Lists of numbers, such as a history of amounts, with each item encoded as a single value would be."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.base import Encoder, Fitted, Summary
from etl.features.ledger import Ledger
from etl.features.lists import ListsFeature, is_list, items_of
from etl.features.numbers.base import NumericEncoder, check_numbers
from etl.features.protocols import Coerces, Describes, Inverts, Reports, ReservesNames, plain_column
from etl.parsing.numbers import read_floats
from etl.parsing.words import MISSING, without
from etl.storage.arrays import as_lists, offsets_of, validity
from etl.storage.columns import Column


def numeric_encoder(options: ListsFeature, inputs: pa.Schema, make: Callable[[pa.Schema], NumericEncoder]) -> Encoder:
    """Return the encoder that `make` gives for the columns, or for the items where the column holds lists."""
    items = options.item_field(inputs)
    if items is None:
        check_numbers(options.input_key, inputs)
        return make(inputs)
    values = pa.schema([items.with_type(pa.float64()) if items.type == pa.string() else items])
    check_numbers(options.input_key, values)
    return ItemsEncoder(inputs, options, make(values))


class ItemsEncoder(Encoder, Coerces):
    """Statistics are taken over the items of the training rows, after `max_length`."""

    def __init__(self, inputs: pa.Schema, options: ListsFeature, items: NumericEncoder) -> None:
        super().__init__(items.name, inputs)
        self.options, self._items = options, items
        self.needs = items.needs

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        items, lengths = self.options.listed_items(rows.column(0), ledger)
        parents = np.repeat(np.arange(len(lengths)), lengths)
        if items.type == pa.string():
            items = self._numbers(items, parents, ledger)
        by_item = Ledger(len(items))
        prepared = self._items.prepare(pa.RecordBatch.from_arrays([items], self.inputs.names), by_item)
        # The whole row goes, since a list without the item would no longer line up with the row's other lists.
        for reason in by_item.filtered:
            ledger.filter(parents[~by_item.kept], reason)
        return as_lists(prepared, lengths)

    def summarize(self, prepared: pa.Array) -> Summary:
        return self._items.summarize(prepared.flatten())

    def merge(self, first: Summary, second: Summary) -> Summary:
        return self._items.merge(first, second)

    def measures(self, summary: Summary) -> dict[str, dict[str, Any]]:
        return self._items.measures(summary)

    def fit(self, summary: Summary) -> dict[str, Any]:
        return self._items.fit(summary)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        lengths = np.diff(offsets_of(prepared))
        finished = self._items.finish(prepared.flatten(), fitted)
        return {name: as_lists(items, lengths) for name, items in finished.items()}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        items = self._items
        described = items.describe(column, fitted) if isinstance(items, Describes) else plain_column(self, column)
        # The feature's other columns share its lengths.
        return described if column.name == self.name else described.model_copy(update={"keys": {}})

    def reserved_names(self, *, packed: bool) -> list[str]:
        return self._items.reserved_names(packed=packed) if isinstance(self._items, ReservesNames) else []

    def invert(self, values: np.ndarray, column: int, fitted: Fitted) -> np.ndarray | None:
        return self._items.invert(values, column, fitted) if isinstance(self._items, Inverts) else None

    def notes(self, fitted: Fitted) -> list[str]:
        return self._items.notes(fitted) if isinstance(self._items, Reports) else []

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if not is_list(kind) and not is_list(values.type):
            return values.cast(pa.string())
        if not (is_list(values.type) or pa.types.is_null(values.type)):
            raise pa.ArrowInvalid("not a list")
        items, lengths = items_of(values)
        return as_lists(self._items.conform(items, kind.value_type if is_list(kind) else pa.string()), lengths)

    def _numbers(self, texts: pa.Array, parents: np.ndarray, ledger: Ledger) -> pa.Array:
        texts = without(pc.utf8_trim_whitespace(texts), MISSING)
        numbers = read_floats(pc.if_else(pc.match_substring(texts, ","), "", texts))
        invalid = np.flatnonzero(validity(texts) & ~validity(numbers))[::-1]
        first = dict(zip(parents[invalid].tolist(), invalid.tolist(), strict=True))

        def detail(row: int) -> str:
            return f"`{texts[first[row]].as_py()[:80]}` in `{self.options.column}` is no plain number, as `1234.5` is"

        ledger.reject(parents[invalid], "invalid list item", detail)
        return numbers
