"""What an encoder may do beyond its five methods. It opts in by having a protocol's method.

The functions here give the default for an encoder that has not opted in.
"""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pyarrow as pa

from etl.features.base import Encoder, Fitted, Summary
from etl.parsing.typed import read_as
from etl.storage.arrays import offsets_of
from etl.storage.columns import Column, describe
from etl.vocabulary.ids import Vocabulary


@runtime_checkable
class Describes(Protocol):
    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        """How the reader turns a stored column into a batch entry, where the column's type does not tell."""


@runtime_checkable
class Packs(Protocol):
    def describe_packed(self, column: Column) -> Column:
        """The description of the feature's column once rows are packed."""


@runtime_checkable
class ReservesNames(Protocol):
    def reserved_names(self, *, packed: bool) -> list[str]:
        """The further columns and batch keys that the feature makes. No feature may have one of these names."""


@runtime_checkable
class VariableLength(Protocol):
    def lengths(self, prepared: pa.Array) -> np.ndarray | None:
        """The length that each row will have once finished, or None if all will have the same."""


@runtime_checkable
class CountsIds(Protocol):
    """For a feature whose input column `id_column` holds ids already. A step supplies their vocabulary."""

    id_column: str

    def count_ids(self, summary: Summary, size: int) -> np.ndarray:
        """How often each of `size` ids occurs in the summarized rows, as int64."""


@runtime_checkable
class Measures(Protocol):
    def measures(self, summary: Summary) -> dict[str, dict[str, Any]]:
        """By input column: the `count`, `mean` and `std` of the summarized rows, by which drift is judged."""


@runtime_checkable
class Reports(Protocol):
    def notes(self, fitted: Fitted) -> list[str]:
        """What the build's summary should say about the fit."""


@runtime_checkable
class ReadsPython(Protocol):
    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        """Python values given to `transform` as an array, where Arrow's conversion would change them."""


@runtime_checkable
class Conforms(Protocol):
    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        """Values given to `transform`, as `prepare` takes them. `kind` is the column's type in the build."""


@runtime_checkable
class HasUnknowns(Protocol):
    def cannot_hold(self, values: pa.Array, kind: pa.DataType) -> list[int]:
        """The rows given to `transform` whose value is valid but unknown, since no column of type `kind` holds it."""


@runtime_checkable
class EncodesOne(Protocol):
    def encode_one(
        self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary], /
    ) -> dict[str, Any] | None:
        """One row's batch entries from one value for each input, without Arrow. None takes the general path."""


@runtime_checkable
class Inverts(Protocol):
    def invert(self, values: np.ndarray, column: int, fitted: Fitted) -> np.ndarray | None:
        """The raw values of one input column for these finished ones, if they can be recovered."""


@runtime_checkable
class Decodes(Protocol):
    def decode(self, ids: list[int], vocabulary: Sequence[Any] | None) -> str | None:
        """The text that these ids stand for, if any. `vocabulary` is the fitted one."""

    def given_vocabulary(self) -> list[Any] | None:
        """By id, the values of a vocabulary that came with the options and was not fitted."""


def plain_column(encoder: Encoder, column: pa.Field) -> Column:
    """The description that a stored column gets from its type alone."""
    return describe(column.name, encoder.name, column.type)


def row_lengths(encoder: Encoder, prepared: pa.Array) -> np.ndarray | None:
    if isinstance(encoder, VariableLength):
        return encoder.lengths(prepared)
    return np.diff(offsets_of(prepared)) if pa.types.is_list(prepared.type) else None


def conformed(encoder: Encoder, values: pa.Array, kind: pa.DataType) -> pa.Array:
    if isinstance(encoder, Conforms):
        return encoder.conform(values, kind)
    return read_as(values, kind) if values.type == pa.string() else values.cast(kind)
