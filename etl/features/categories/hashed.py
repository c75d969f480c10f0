"""Values as the ids of their hashes. Nothing is fitted, so any number of values fits in memory."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.features.base import Assets, Encoder, Summary, Traits
from etl.features.categories.base import ValueEncoder, value_type
from etl.features.ids import FIRST_ID, id_columns
from etl.features.ledger import Ledger
from etl.features.lists import ListsFeature
from etl.options import Count, Whole
from etl.storage.arrays import as_lists, validity
from etl.vocabulary.hashing import hash_buckets
from etl.vocabulary.values import canonical, composed

Buckets = Annotated[Count, Field(le=2**31 - 1 - FIRST_ID)]


class Hash(ListsFeature):
    """Hash the values of columns: 0 padding, 1 missing, then 2 plus MurmurHash3 of the text, modulo `buckets`."""

    traits = Traits(categorical=True, reserved_ids=FIRST_ID)
    type: Literal["hash"]
    buckets: Buckets
    """How many ids the values are spread over."""
    seed: Annotated[Whole, Field(ge=0, lt=2**32)] = 0
    """The seed of the hash function."""
    encoding: Literal["id", "one_hot", "multi_hot"] = "id"
    """The id, or a vector with a 1 in its place. `multi_hot` is `one_hot` for lists."""

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        items = self.item_field(inputs)
        for field in inputs if items is None else [items]:
            value_type(self.input_key, field)
        return HashEncoder(name, inputs, self, reads_lists=items is not None)


class HashEncoder(ValueEncoder):
    as_text = True

    def __init__(self, name: str, inputs: pa.Schema, options: Hash, *, reads_lists: bool) -> None:
        super().__init__(name, inputs)
        self.options, self._reads_lists = options, reads_lists
        self.one_hot = options.encoding != "id"
        self.needs = replace(self.needs, dictionaries=not reads_lists)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        if not self._reads_lists:
            return self._hashed(rows.columns, flat=self.options.column is not None)
        items, lengths = self.options.listed_items(rows.column(0), ledger)
        return as_lists(self._hashed([items], flat=True), lengths)

    def _hashed(self, columns: list[pa.Array], *, flat: bool) -> pa.Array:
        if self.options.state_revision > 1:
            columns = [composed(canonical(column)) for column in columns]
        return hashed(columns, self.options.buckets, self.options.seed, flat=flat)

    def fit(self, summary: Summary) -> dict[str, Any]:
        return {"cardinalities": [FIRST_ID + self.options.buckets] * len(self.inputs)}


def hashed(columns: list[pa.Array], buckets: int, seed: int, *, flat: bool) -> pa.Array:
    values = [canonical(column) for column in columns]
    ids = np.stack([hash_buckets(column, buckets, seed) for column in values], axis=1)
    return id_columns(ids, np.stack([validity(column) for column in values], axis=1), flat=flat)
