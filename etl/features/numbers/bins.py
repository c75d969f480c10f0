"""Numbers as the ids of the intervals that they fall in."""

from contextlib import suppress
from decimal import Decimal
from functools import partial
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.features.base import Assets, Encoder, Fitted, Summary, Traits
from etl.features.ids import FIRST_ID, IdEncoder, id_columns
from etl.features.ledger import Ledger
from etl.features.lists import ListsFeature
from etl.features.numbers.base import NumericEncoder, finite_rows, sketch_of
from etl.features.numbers.items import numeric_encoder
from etl.options import Count, OptionError, Real
from etl.parsing.floats import EXACT_INTEGERS, nearest
from etl.storage.arrays import to_arrow, to_numpy

_DEFAULT_COUNT = 10


class Bins(ListsFeature):
    """Cut numbers into bins: 0 padding, 1 missing, then from 2 in rising order. An edge belongs to the bin above it."""

    traits = Traits(numeric="values", reserved_ids=FIRST_ID, ordered_ids=True)
    type: Literal["bins"]
    count: Annotated[Count, Field(ge=2, le=10_000)] | None = None
    """The most bins to fit, 10 by default. Equal edges become one."""
    strategy: Literal["quantile", "uniform"] | None = None
    """Whether fitted bins hold equally many training rows, the default, or are equally wide."""
    edges: tuple[Real, ...] | None = Field(None, min_length=1)
    """Fixed edges between the bins, in place of fitted ones."""
    encoding: Literal["id", "one_hot", "multi_hot"] = "id"
    """The bin's id, or a vector with a 1 in its place. `multi_hot` is `one_hot` for lists."""

    @model_validator(mode="after")
    def _fixed_or_fitted(self) -> Self:
        if self.edges and (self.count or self.strategy):
            raise OptionError("edges", "fixed `edges` need neither `count` nor `strategy`. Remove one or the other.")
        if any(low >= high for low, high in pairwise(self.edges or ())):
            raise OptionError("edges", "each edge must be above the one before.")
        return self

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        return numeric_encoder(self, inputs, partial(BinsEncoder, name, options=self))


class BinsEncoder(NumericEncoder, IdEncoder):
    def __init__(self, name: str, inputs: pa.Schema, options: Bins) -> None:
        super().__init__(name, inputs, sketched=not options.edges and options.strategy != "uniform")
        self.options, self.one_hot = options, options.encoding != "id"

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        return to_arrow(finite_rows(self.columns_of(rows)))

    def fit(self, summary: Summary) -> dict[str, Any]:
        levels = np.linspace(0, 1, (self.options.count or _DEFAULT_COUNT) + 1)
        edges, errors = [], []
        for j, measured in enumerate(self.measures(summary).values()):
            even = measured["min"] * (1 - levels) + measured["max"] * levels
            bounds, error = sketch_of(summary, j).quantiles(levels) if self._sketched else (even, 0.0)
            inner = np.unique(bounds[1:-1])
            # An edge at the lowest value would leave the first bin empty.
            fitted = inner[inner > measured["min"]].tolist()
            fixed = [_lowest_equal(edge, self.inputs.field(j).type) for edge in self.options.edges or ()]
            edges.append(fixed or fitted)
            errors.append(error)
        cardinalities = [FIRST_ID + len(column) + 1 for column in edges]
        return {"edges": edges, "quantile_error": errors, "cardinalities": cardinalities}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        values = to_numpy(prepared)
        bins = [edges.searchsorted(values[:, j], "right") for j, edges in enumerate(fitted.arrays["edges"])]
        return {self.name: id_columns(np.stack(bins, axis=1), values == values, flat=self.options.column is not None)}


def _lowest_equal(edge: float, kind: pa.DataType) -> float:
    """Lower a fixed edge to the float64 that the same value becomes when cast from a narrow float or decimal."""
    if pa.types.is_decimal(kind):
        with suppress(pa.ArrowInvalid):  # if the type cannot hold the edge, no value equals it
            return min(edge, pa.array([Decimal(str(edge))], kind).cast(pa.float64())[0].as_py())
    # An integer is taken exactly, as in rules.
    return edge if edge == int(edge) and abs(edge) < EXACT_INTEGERS else min(edge, nearest(edge, kind))
