"""Lists of numbers that all have one length, such as embeddings."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from etl.compiled import read_only
from etl.features.base import Assets, ColumnFeature, Encoder, Fitted, Needs, Summary, Traits
from etl.features.ledger import Ledger
from etl.features.lists import is_list, items_of, split_texts
from etl.features.numbers import moments
from etl.features.numbers.base import check_numbers
from etl.features.protocols import Coerces
from etl.options import Count, OptionError
from etl.parsing.amounts import NumberFormat
from etl.parsing.numbers import read_floats
from etl.storage.arrays import as_lists, to_arrow, to_numpy, validity

# What Python and NumPy print around the numbers: `np.float32(0.5)`, `array([0.5], dtype=float32)` and `(0.5, 1)`.
_WRAPPERS = (
    r"np\.\w+\(([^()]*)\)",
    r"(?s)^\s*array\((\[.*\])[^\]]*\)\s*$",
    r"^\s*[({]([^(){}]*,[^(){}]*)[)}]\s*$",
)


class Vector(ColumnFeature):
    """float32 `[B, size]`, from lists of numbers or from text such as `[0.5, 1]` or `0.5 1`."""

    traits = Traits(numeric="items")
    type: Literal["vector"]
    size: Annotated[Count, Field(le=1 << 20)] | None = None
    """The vectors' length, unless the column's type fixes it. A row with another is rejected."""
    missing: Literal["reject", "zeros"] = "reject"
    """What becomes of a row without a vector. The zeros are on the final scale."""
    scale: Literal["none", "unit", "standard"] = "none"
    """`unit` gives each vector the length 1, and `standard` each position the mean 0 and the deviation 1."""

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        kind = inputs.field(0).type
        if is_list(kind) and not NumberFormat.of(inputs.field(0)):
            check_numbers("column", pa.schema([(self.column, kind.value_type)]))
        elif not is_list(kind) and kind not in (pa.string(), pa.null()):
            raise OptionError("column", f"column `{self.column}` holds {kind}, not lists of numbers.")
        fixed = kind.list_size if pa.types.is_fixed_size_list(kind) else None
        if not (size := self.size or fixed) or fixed not in (None, size):
            raise OptionError("size", f"the vectors have {fixed} items." if size else "give the vectors' `size`.")
        return (StandardVectors if self.scale == "standard" else VectorEncoder)(name, inputs, self, size)


class VectorEncoder(Encoder, Coerces):
    needs = Needs(statistics=False, stores_input_types=False, nested=True)

    def __init__(self, name: str, inputs: pa.Schema, options: Vector, size: int) -> None:
        super().__init__(name, inputs)
        self.options, self._size, self._format = options, size, NumberFormat.of(inputs.field(0))

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        """Return the vectors as float32. A missing vector is all NaN."""
        items, lengths = _numbers(rows.column(0), self._format)
        size, column = self._size, self.options.column
        if self.options.missing == "reject":
            ledger.reject(lengths == 0, "missing vector", f"column `{column}` has no value")
        wrong = (lengths != size) & (lengths > 0)
        ledger.reject(wrong, "wrong vector size", lambda row: f"`{column}` has {lengths[row]} items, not {size}")
        vectors = np.full((len(lengths), size), np.nan, np.float32)
        with np.errstate(all="ignore"):
            complete = np.where(validity(items), to_numpy(items), np.nan)[np.repeat(lengths == size, lengths)]
            complete = complete.reshape(-1, size)
            if self.options.scale == "unit":
                norms = np.sqrt(np.square(complete).sum(axis=1, keepdims=True))
                complete = complete / np.where(norms == 0, 1, norms)
            vectors[lengths == size] = complete
        invalid = (lengths == size) & ~np.isfinite(vectors).all(axis=1)
        ledger.reject(invalid, "invalid vector", f"an item of `{column}` is missing or no finite number")
        return to_arrow(vectors)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        vectors, state = to_numpy(prepared), fitted.arrays
        if state:
            vectors = ((vectors - state["mean"]) / np.where(state["std"] == 0, 1, state["std"])).astype(np.float32)
        return {self.name: to_arrow(np.where(vectors == vectors, vectors, np.float32(0)))}

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if values.type == pa.string():
            return values
        if not (is_list(values.type) or pa.types.is_null(values.type)):
            raise pa.ArrowInvalid("not a list")
        items, lengths = items_of(values)
        if self._format and items.type == pa.string():
            items = self._format.read(items)[0]
        narrow = is_list(kind) and pa.types.is_floating(kind.value_type)
        return as_lists(items.cast(kind.value_type if narrow else pa.float64(), safe=False), lengths)


class StandardVectors(VectorEncoder):
    needs = replace(VectorEncoder.needs, statistics=True)
    merge = staticmethod(moments.merge)

    def summarize(self, prepared: pa.Array) -> Summary:
        return moments.measure(read_only(to_numpy(prepared).astype(np.float64)))

    def fit(self, summary: Summary) -> dict[str, Any]:
        measured = [moments.of_column(summary, j) for j in range(self._size)]
        return {key: [position[key] for position in measured] for key in ("mean", "std")}


def _numbers(values: pa.Array, number_format: NumberFormat | None) -> tuple[pa.Array, np.ndarray]:
    """Return the items as float64, and each row's item count."""
    items, lengths = vector_items(values)
    if items.type != pa.string():
        return items.cast(pa.float64(), safe=False), lengths
    if number_format:
        return number_format.read(items)[0], lengths
    return read_floats(pc.if_else(pc.match_substring(items, ","), "", items)), lengths


def vector_items(vectors: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Return the items of lists, or of vectors that are written as text, and each row's item count."""
    if vectors.type != pa.string():
        return items_of(vectors)
    if pc.match_substring_regex(vectors, r"^\s*(?:[({]|array\(|\[np\.)").true_count:
        for printed in _WRAPPERS:
            vectors = pc.replace_substring_regex(vectors, printed, r"\1")
    # Do not split at every comma, so that `0,5 1,5` is refused and not read as four numbers.
    spaced = pc.replace_substring_regex(vectors, r",\s|[;|]", " ")
    commas = pc.replace_substring(spaced, ",", " ")
    items, rows = split_texts(pc.if_else(pc.match_substring(spaced, " "), spaced, commas), " ")
    return items, np.bincount(rows, minlength=len(vectors))
