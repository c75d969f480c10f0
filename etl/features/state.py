"""The fitted state on disk: all that is needed to encode a row, and nothing that runs."""

from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import field_serializer

from etl.errors import DatasetError
from etl.features.base import Encoder, Fitted
from etl.features.registry import FEATURES
from etl.options import OptionError
from etl.storage.arrays import to_numpy
from etl.storage.credentials import masked_options, masked_spec
from etl.storage.records import FileRef, Record, get, schema_from_text, table_from_bytes, validated
from etl.storage.store import Store
from etl.vocabulary.ids import Vocabulary, widened
from etl.vocabulary.rule import VocabularyRule


class VocabularyFile(FileRef):
    """An Arrow file with the columns `value` and `count`, whose row n has the id `first_id + n`."""

    name: str
    first_id: int
    values: int
    # Its number of ids, from each version on in which that changed.
    sizes: dict[int, int] = {}  # noqa: RUF012

    @property
    def cardinality(self) -> int:
        return self.first_id + self.values

    def read(self, store: Store) -> pa.Array:
        return table_from_bytes(get(store, self)).column("value").combine_chunks()

    def vocabulary(self, rule: VocabularyRule, store: Store) -> Vocabulary:
        table = table_from_bytes(get(store, self))
        values, counts = (table.column(name).combine_chunks() for name in ("value", "count"))
        return Vocabulary(rule, widened(values, rule), to_numpy(counts))

    def counts(self, store: Store) -> np.ndarray:
        """By id, with 0 at the reserved ones."""
        counts = to_numpy(table_from_bytes(get(store, self)).column("count").combine_chunks())
        return np.concatenate([np.zeros(self.first_id, np.int64), counts])


class FeatureState(Record):
    options: dict[str, Any]
    # The source columns that it reads, as a base64 Arrow schema.
    inputs: str
    assets: dict[str, FileRef] = {}  # noqa: RUF012
    state: dict[str, Any] = {}  # noqa: RUF012
    vocabularies: tuple[VocabularyFile, ...] = ()
    revision: int = 1

    @field_serializer("options")
    def _without_secrets(self, options: dict[str, Any]) -> dict[str, Any]:
        """Only what is written is masked: a build's encoders may need the password of an address."""
        return masked_options(options)

    @property
    def fitted(self) -> Fitted:
        return Fitted(self.state, tuple(vocabulary.cardinality for vocabulary in self.vocabularies))

    def encoder(self, name: str, store: Store) -> Encoder:
        kind = FEATURES.get(str(self.options.get("type")))
        if kind is None:
            raise DatasetError(
                f"{store}: feature `{name}` has the type `{self.options.get('type')}`, which is not installed here. "
                "Install the package that provides it."
            )
        assets = {key: get(store, ref) for key, ref in self.assets.items()}
        options = validated(kind, self.options, f"{store}: feature `{name}`")
        try:
            return options.at_revision(self.revision).encoder(name, schema_from_text(self.inputs), assets)
        except OptionError as error:
            raise DatasetError(f"{store}: feature `{name}`: {error.message}") from None


class FittedState(Record):
    features: dict[str, FeatureState]
    # The spec's `map`, `function` and `derive`, and the source columns that they read, as a base64 Arrow schema.
    rules: dict[str, Any] = {}  # noqa: RUF012
    rule_inputs: str | None = None
    # By source column: the texts that were read as a missing value.
    missing: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    # By source column that was read from delimited text: how it was spelled.
    habits: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    revision: int = 1
    # Source columns that are not read, and whose names `transform` would otherwise take for typos.
    similar_columns: tuple[str, ...] = ()

    @field_serializer("rules")
    def _without_secrets(self, rules: dict[str, Any]) -> dict[str, Any]:
        return masked_spec(rules)

    def files(self) -> list[FileRef]:
        return [ref for feature in self.features.values() for ref in (*feature.assets.values(), *feature.vocabularies)]
