"""Categories: an exact id for each frequent enough value."""

import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import listed
from etl.features.base import Assets, Encoder, Feature, Fitted, Summary, Traits
from etl.features.categories.base import ValueEncoder, value_type
from etl.features.ledger import Ledger
from etl.features.lists import ListsFeature
from etl.options import Count, OptionError, Options
from etl.storage.arrays import as_lists, to_arrow, to_numpy
from etl.vocabulary.ids import Vocabulary
from etl.vocabulary.rule import VocabularyRule
from etl.vocabulary.values import canonical, canonical_text, composed

# Marks a missing value among counts, which come as the bits of a float32.
_MISSING_COUNT = -2


class VocabularyOptions(Options):
    """The options that decide which values get an id."""

    min_count: Count = 1
    """A value needs this many training rows to get an id."""
    max_size: Count | None = None
    """At most this many values of a column get an id: the most frequent."""
    oov_buckets: Annotated[Count, Field(le=1 << 30)] = 1
    """Values without an id are hashed over this many ids from 2, and the others follow those."""

    def rule(self, name: str, kind: pa.DataType) -> VocabularyRule:
        limits = {"first_id": 2 + self.oov_buckets, "unknown_ids": self.oov_buckets, "min_count": self.min_count}
        return VocabularyRule(name, kind, max_size=self.max_size, **limits)  # type: ignore[arg-type]


class Category(VocabularyOptions, ListsFeature):
    """Number the values of columns: 0 padding, 1 missing, 2 unknown or too rare, then from 3 by falling count."""

    traits = Traits(categorical=True)
    type: Literal["category"]
    encoding: Literal["id", "one_hot", "multi_hot", "frequency"] = "id"
    """`multi_hot` is `one_hot` for lists. `frequency` gives the value's share of the training rows."""
    shared: str | None = Field(None, min_length=1)
    """A name for one vocabulary over all columns of the features that give this name. Its values are text."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.encoding == "frequency" and (self.shared or self.oov_buckets > 1):
            raise OptionError("encoding", "`frequency` gives no ids, so it takes neither `shared` nor `oov_buckets`.")
        return self

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        items = self.item_field(inputs)
        if items is not None and self.encoding == "frequency":
            raise OptionError("encoding", f"`frequency` is for single values, and `{items.name}` gives lists.")
        rules = []
        for field in inputs if items is None else [items]:
            rule = self.rule(field.name, value_type(self.input_key, field))
            if self.shared:
                rule = replace(rule, shared=self.shared, value_type=pa.string())
            if self.encoding == "frequency":
                rule = replace(rule, gives_counts=True, missing_id=_MISSING_COUNT, unknown_id=0)
            rules.append(replace(rule, grows=self.encoding != "frequency"))
        if items is not None:
            return ListEncoder(name, inputs, tuple(rules), self)
        kind = FrequencyEncoder if self.encoding == "frequency" else CategoryEncoder
        one_hot = self.encoding.endswith("hot")
        return kind(name, inputs, tuple(rules), self, flat=self.column is not None, one_hot=one_hot)


class CategoryEncoder(ValueEncoder):
    needs = replace(ValueEncoder.needs, dictionaries=True)

    def __init__(
        self,
        name: str,
        inputs: pa.Schema,
        rules: tuple[VocabularyRule, ...],
        options: Feature,
        *,
        flat: bool,
        one_hot: bool = False,
    ) -> None:
        super().__init__(name, inputs)
        self.vocabularies = rules
        self.as_text = rules[0].shared is not None
        self._flat, self.one_hot = flat, one_hot
        self._composes = options.state_revision > 1
        self._python_types = [
            str if kind == pa.string() else int if pa.types.is_signed_integer(kind) and not self.as_text else None
            for kind in inputs.types
        ]

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return pa.StructArray.from_arrays([self.canonical(column) for column in rows.columns], rows.schema.names)

    def canonical(self, values: pa.Array) -> pa.Array:
        if self.as_text and not pa.types.is_dictionary(values.type):
            values = canonical_text(values).cast(pa.string())
        return composed(canonical(values)) if self._composes else canonical(values)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared.flatten() if self._flat else prepared}

    def encode_one(self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary]) -> dict[str, Any] | None:
        if self.one_hot or self.vocabularies[0].gives_counts:
            return None
        if any(type(value) is str and not unicodedata.is_normalized("NFC", value) for value in values):
            return None
        ids = [
            vocabulary.id_of(value) if value is None or type(value) is python_type else None
            for value, python_type, vocabulary in zip(values, self._python_types, known, strict=True)
        ]
        if any(number is None or number < 0 for number in ids):
            return None
        return {self.name: np.array(ids if self._flat else [ids], np.int32)}

    def notes(self, fitted: Fitted) -> list[str]:
        pairs = zip(self.vocabularies, fitted.cardinalities, strict=True)
        empty = [rule.name for rule, cardinality in pairs if cardinality == rule.first_id]
        return [f"Feature `{self.name}`: no value earned an id in {listed(empty)}."] if empty else []


class ListEncoder(CategoryEncoder):
    needs = replace(CategoryEncoder.needs, dictionaries=False)

    def __init__(self, name: str, inputs: pa.Schema, rules: tuple[VocabularyRule, ...], options: Category) -> None:
        super().__init__(name, inputs, rules, options, flat=False, one_hot=options.encoding != "id")
        self.options = options

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        items, lengths = self.options.listed_items(rows.column(0), ledger)
        return as_lists(self.canonical(items), lengths)

    def encode_one(self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary]) -> None:
        return None


class FrequencyEncoder(CategoryEncoder):
    needs = replace(CategoryEncoder.needs, statistics=True, refit="always")

    def summarize(self, prepared: pa.Array) -> Summary:
        missing = [column.null_count for column in prepared.flatten()]
        return {"rows": np.array([len(prepared)], np.int64), "missing": np.array(missing, np.int64)}

    def merge(self, first: Summary, second: Summary) -> Summary:
        return {key: counts + second[key] for key, counts in first.items()}

    def fit(self, summary: Summary) -> dict[str, Any]:
        return {"rows": int(summary["rows"][0]), "missing": summary["missing"].tolist()}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        bits = to_numpy(prepared)
        counts = np.where(bits == _MISSING_COUNT, fitted.state["missing"], np.maximum(bits, 0).view(np.float32))
        shares = (counts / fitted.state["rows"]).astype(np.float32)
        return {self.name: to_arrow(shares[:, 0] if self._flat else shares)}
