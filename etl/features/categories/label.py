"""Class labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from etl.features.base import Assets, ColumnFeature, Encoder, Fitted, Traits
from etl.features.categories.base import value_type
from etl.features.categories.category import CategoryEncoder
from etl.features.ledger import Ledger
from etl.storage.arrays import to_arrow, to_numpy, validity
from etl.vocabulary.ids import Vocabulary
from etl.vocabulary.rule import REFUSED, VocabularyRule


class Label(ColumnFeature):
    """Number classes from 0 in sorted order. A row whose label is missing, or unseen in training, is rejected."""

    traits = Traits(kind="label", categorical=True)
    type: Literal["label"]

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        rule = VocabularyRule(
            self.column,
            value_type("column", inputs.field(0)),
            first_id=0,
            missing_id=REFUSED,
            unknown_id=REFUSED,
            order="value",
            refusal="unseen label",
            remedy="A continuous target wants `type: target`.",
        )
        return LabelEncoder(name, inputs, (rule,), self, flat=True)


class LabelEncoder(CategoryEncoder):
    needs = replace(CategoryEncoder.needs, optional=True, dictionaries=False)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        prepared = super().prepare(rows, ledger)
        ledger.reject(~validity(prepared.field(0)), "missing label", f"column `{rows.schema.names[0]}` has no value")
        return prepared

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: to_arrow(to_numpy(prepared)[:, 0].astype(np.int64))}

    def encode_one(self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary]) -> dict[str, Any] | None:
        found = super().encode_one(values, fitted, known)
        return found and {self.name: found[self.name].astype(np.int64)}
