"""What a dataset says of each of its features."""

from dataclasses import dataclass, field
from typing import Any

from etl.features.base import Kind, Traits
from etl.features.registry import FEATURES, traits_of


@dataclass(frozen=True)
class FeatureInfo:
    """The shape and sizes of a feature, from which a model can size its layers."""

    name: str
    type: str
    columns: list[str]
    """The source columns, in the order of the batch's second axis."""
    layout: str
    dtype: str | None
    shape: tuple[int, ...]
    """The shape of one row or, for a feature whose length varies, of one item."""
    cardinalities: list[int]
    """The number of ids in each column of ids, reserved ones included."""
    statistics: dict[str, Any] = field(repr=False)
    """The fitted state. For numbers: `mean`, `std`, `min`, `max` and others, each a list by column."""
    options: dict[str, Any] = field(repr=False)

    @property
    def traits(self) -> Traits:
        return traits_of(self.type)

    @property
    def kind(self) -> Kind:
        """`label`, `target`, `copy`, `text`, `chat`, `audio` or `image`, and `input` for any other feature."""
        return self.traits.kind

    @property
    def outputs(self) -> list[tuple[str, ...]]:
        """The names that `Feature.outputs` gives to the positions of the batch entry."""
        if (feature_class := FEATURES.get(self.type)) is None:
            return [(column,) for column in self.columns] if self.options.get("columns") else []
        # Not validated, so that a dataset with the options of a later release can still be read.
        return feature_class.model_construct(**self.options).outputs(self.columns)

    @property
    def embedding_sizes(self) -> list[int]:
        """A starting width for each column of ids, by fastai's rule: 1.6 times its cardinality to the power 0.56."""
        return [min(600, round(1.6 * count**0.56)) for count in self.cardinalities]
