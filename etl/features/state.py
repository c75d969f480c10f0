"""The stored fitted state: the data that is needed to encode a row, and no code."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import field_serializer

from etl.errors import DatasetError
from etl.features.base import Encoder, Fitted
from etl.features.registry import FEATURES
from etl.options import OptionError
from etl.storage.arrays import to_arrow, to_numpy
from etl.storage.credentials import masked_options, masked_spec
from etl.storage.records import FileRef, Record, get, schema_from_text, table_from_bytes, validated
from etl.storage.store import Store
from etl.vocabulary.entries import versions_in
from etl.vocabulary.ids import Vocabulary, widened
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.values import to_python


class VocabularyFile(FileRef):
    """An Arrow file with the columns `value` and `count`, whose row n has the id `first_id + n`.

    `etl.vocabulary.entries` describes the columns that later versions add.
    """

    name: str
    first_id: int
    values: int
    # The number of ids, keyed by each dataset version in which it changed.
    sizes: dict[int, int] = {}  # noqa: RUF012
    # The last version in which an id was taken from one value and given to another, or 0.
    reassigned: int = 0

    @property
    def cardinality(self) -> int:
        return self.first_id + self.values

    def entries(self, store: Store) -> pa.Table:
        return table_from_bytes(get(store, self))

    def read(self, store: Store, column: str = "value") -> pa.Array:
        return self.entries(store).column(column).combine_chunks()

    def values_at(self, store: Store, version: int | None) -> pa.Array:
        """Return the values that the ids had in `version`, with a null where an id was reassigned twice since."""
        if version is None or version >= self.reassigned:
            return self.read(store)
        table = self.entries(store)
        retired = pc.if_else(to_arrow(versions_in(table, "retired_since") <= version), table["retired"], None)
        return pc.if_else(to_arrow(versions_in(table, "since") <= version), table["value"], retired).combine_chunks()

    def retired_after(self, store: Store, version: int) -> dict[int, Any]:
        """Return the ids that were reassigned after `version`, each with the last value to give it up."""
        if version >= self.reassigned:
            return {}
        table = self.entries(store)
        rows = np.flatnonzero(versions_in(table, "since") > version)
        values = to_python(table["retired"].combine_chunks().take(to_arrow(rows)))
        return dict(zip((self.first_id + rows).tolist(), values, strict=True))

    def vocabulary(self, rule: VocabularyRule, store: Store) -> Vocabulary:
        table = self.entries(store)
        values, counts = (table.column(name).combine_chunks() for name in ("value", "count"))
        return Vocabulary(rule, widened(values, rule), to_numpy(counts), versions_in(table, "unused_since") > 0)

    def counts(self, store: Store, version: int | None = None) -> np.ndarray:
        """Return the training counts indexed by id, with 0 at reserved ids and at those reassigned after `version`."""
        table = self.entries(store)
        counts = to_numpy(table["count"].combine_chunks())
        counts = counts if version is None else counts * (versions_in(table, "since") <= version)
        return np.concatenate([np.zeros(self.first_id, np.int64), counts])


class Measured(Record):
    """The mean and deviation of each column in the rows that a state was fitted on. None if it had no values."""

    mean: tuple[float | None, ...]
    std: tuple[float | None, ...]


class FeatureState(Record):
    options: dict[str, Any]
    # The source columns that the feature reads, as a base64 Arrow schema.
    inputs: str
    assets: dict[str, FileRef] = {}  # noqa: RUF012
    state: dict[str, Any] = {}  # noqa: RUF012
    vocabularies: tuple[VocabularyFile, ...] = ()
    measured: Measured | None = None
    revision: int = 1

    @field_serializer("options")
    def _without_secrets(self, options: dict[str, Any]) -> dict[str, Any]:
        """Mask secrets only when serializing, since a build's encoders may need the password in a URL."""
        return masked_options(options)

    @property
    def fitted(self) -> Fitted:
        return Fitted(self.state, tuple(vocabulary.cardinality for vocabulary in self.vocabularies))

    def encoder(self, name: str, store: Store) -> Encoder:
        feature_class = FEATURES.get(str(self.options.get("type")))
        if feature_class is None:
            raise DatasetError(
                f"{store}: feature `{name}` has the type `{self.options.get('type')}`, which is not installed here. "
                "Install the package that provides it."
            )
        assets = {key: get(store, ref) for key, ref in self.assets.items()}
        options = validated(feature_class, self.options, f"{store}: feature `{name}`")
        try:
            return options.at_revision(self.revision).encoder(name, schema_from_text(self.inputs), assets)
        except OptionError as error:
            raise DatasetError(f"{store}: feature `{name}`: {error.message}") from None


class SourceState(Record):
    """How one of a spec's `sources` was read. The other keys mean what they do in `FittedState`."""

    # The columns of its files that were read, as a base64 Arrow schema.
    columns: str | None = None
    # The columns that the spec took from it, with the types that they had after its rules.
    gives: str | None = None
    rules: dict[str, Any] = {}  # noqa: RUF012
    rule_inputs: str | None = None
    missing: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    habits: dict[str, tuple[str, ...]] = {}  # noqa: RUF012

    @field_serializer("rules")
    def _without_secrets(self, rules: dict[str, Any]) -> dict[str, Any]:
        return masked_spec(rules)


class FittedState(Record):
    features: dict[str, FeatureState]
    # The spec's `map`, `function` and `derive`, and the source columns that they read, as a base64 Arrow schema.
    rules: dict[str, Any] = {}  # noqa: RUF012
    rule_inputs: str | None = None
    # By source column: the texts that were read as a missing value.
    missing: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    # By source column of a delimited file: its parse options, such as a decimal comma.
    habits: dict[str, tuple[str, ...]] = {}  # noqa: RUF012
    revision: int = 1
    # Source columns that are not read, and whose names `transform` would otherwise take for typos.
    similar_columns: tuple[str, ...] = ()
    # The joins, as `etl.joins.joiner.JoinState` writes them.
    joins: dict[str, Any] = {}  # noqa: RUF012
    sources: dict[str, SourceState] = {}  # noqa: RUF012

    @field_serializer("rules")
    def _without_secrets(self, rules: dict[str, Any]) -> dict[str, Any]:
        return masked_spec(rules)

    def files(self) -> list[FileRef]:
        return [ref for feature in self.features.values() for ref in (*feature.assets.values(), *feature.vocabularies)]
