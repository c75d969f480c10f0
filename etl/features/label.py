"""Class labels."""

from typing import Literal

import pyarrow as pa

from etl.features.base import Assets, ColumnFeature, Encoder, Fitted
from etl.features.category import CategoryEncoder, value_type
from etl.features.ledger import Ledger
from etl.storage.arrays import validity
from etl.vocabulary.rule import REFUSED, VocabularyRule


class Label(ColumnFeature):
    """Number classes from 0 in sorted order. A row whose label is missing, or unseen in training, is rejected."""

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
            remedy="A continuous target wants `type: copy` or `type: number`.",
        )
        return LabelEncoder(name, inputs, (rule,), flat=True)


class LabelEncoder(CategoryEncoder):
    optional = True
    reads_dictionaries = False

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        prepared = super().prepare(rows, ledger)
        ledger.reject(~validity(prepared.field(0)), "missing label", f"column `{rows.schema.names[0]}` has no value")
        return prepared

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared.flatten().cast(pa.int64())}
