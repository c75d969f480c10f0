"""Feature crosses: the values of several columns, combined into one category."""

from typing import Any, Literal, Self

import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from etl.features.base import Assets, ColumnsFeature, Encoder, Fitted, Summary, Traits
from etl.features.categories.base import ValueEncoder, value_type
from etl.features.categories.category import VocabularyOptions
from etl.features.categories.hashed import Buckets, hashed
from etl.features.ids import FIRST_ID
from etl.features.ledger import Ledger
from etl.options import OptionError
from etl.vocabulary.values import canonical_text, composed


class Cross(VocabularyOptions, ColumnsFeature):
    """One id for each combination of the columns' values, numbered as a category is, or hashed."""

    traits = Traits(categorical=True, reserved_ids=FIRST_ID)
    type: Literal["cross"]
    buckets: Buckets | None = None
    """Hash the combinations over so many ids, as `hash` does, and fit no vocabulary."""

    @model_validator(mode="after")
    def _numbered_or_hashed(self) -> Self:
        if self.buckets and (self.min_count, self.max_size, self.oov_buckets) != (1, None, 1):
            raise OptionError("buckets", "a hashed cross takes no `min_count`, `max_size` or `oov_buckets`.")
        return self

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        if len(inputs) < 2:
            raise OptionError(self.input_key, "a cross needs two or more `columns`.")
        for field in inputs:
            kind = value_type("columns", field)
            if pa.types.is_binary(kind) or pa.types.is_fixed_size_binary(kind):
                raise OptionError("columns", f"column `{field.name}` holds bytes, which cannot be crossed.")
        return CrossEncoder(name, inputs, self)


class CrossEncoder(ValueEncoder):
    as_text = True

    def __init__(self, name: str, inputs: pa.Schema, options: Cross) -> None:
        super().__init__(name, inputs)
        self._buckets, self._composes = options.buckets, options.state_revision > 1
        self.vocabularies = () if options.buckets else (options.rule(name, pa.string()),)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        """Write each combination as `["a","1",null]`, so that different combinations never give the same text."""
        parts = []
        for column in rows.columns:
            text = pc.replace_substring(pc.replace_substring(canonical_text(column), "\\", "\\\\"), '"', '\\"')
            parts.append(pc.binary_join_element_wise('"', text, '"', "").fill_null("null"))
        joined = pc.binary_join_element_wise("[", pc.binary_join_element_wise(*parts, ","), "]", "")
        joined = composed(joined) if self._composes else joined
        if self._buckets:
            return hashed([joined], self._buckets, 0, flat=True)
        return pa.StructArray.from_arrays([joined], [self.name])

    def fit(self, summary: Summary) -> dict[str, Any]:
        return {"cardinalities": [FIRST_ID + self._buckets]} if self._buckets else {}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared if self._buckets else prepared.flatten()}
