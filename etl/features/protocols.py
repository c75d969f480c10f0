"""An encoder's optional methods. It opts in to a protocol by defining its methods, or inherits `Coerces`."""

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
        """Tell the reader how to turn a stored column into a batch entry, where its type does not."""


@runtime_checkable
class Packs(Protocol):
    def describe_packed(self, column: Column) -> Column:
        """Return the description of the feature's column once rows are packed."""


@runtime_checkable
class ReservesNames(Protocol):
    def reserved_names(self, *, packed: bool) -> list[str]:
        """Return the extra columns and batch keys that the feature makes. No feature may have one of these names."""


@runtime_checkable
class VariableLength(Protocol):
    def lengths(self, prepared: pa.Array) -> np.ndarray | None:
        """Return each row's length after `finish`, or None if all rows will have the same length."""


@runtime_checkable
class CountsIds(Protocol):
    """An encoder whose input column `id_column` holds ids already. A step supplies their vocabulary."""

    id_column: str

    def count_ids(self, summary: Summary, size: int) -> np.ndarray:
        """Count how often each of `size` ids occurs in the summarized rows, as int64."""


@runtime_checkable
class Measures(Protocol):
    def measures(self, summary: Summary) -> dict[str, dict[str, Any]]:
        """Return the `count`, `mean` and `std` of each input column, for the drift check."""


@runtime_checkable
class Reports(Protocol):
    def notes(self, fitted: Fitted) -> list[str]:
        """Return the notes on the fit for the build's summary."""


class Coerces:
    """A base class for an encoder that converts the values given to `transform`. Other encoders get these defaults.

    `kind` is the type that the column had in the build.
    """

    # Whether 250.1 and 250.10 are the same value, so that a float may stand for a column of codes.
    reads_numbers = False

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        """Convert Python values that Arrow's conversion would change. None leaves them to Arrow."""
        return None

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        """Convert `values` to a type that `prepare` accepts."""
        return read_as(values, kind) if values.type == pa.string() else values.cast(kind)

    def cannot_hold(self, values: pa.Array, kind: pa.DataType) -> list[int]:
        """Return the rows whose value is valid but unknown, because it does not fit the type `kind`."""
        return []


@runtime_checkable
class EncodesOne(Protocol):
    def encode_one(
        self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary], /
    ) -> dict[str, Any] | None:
        """Encode one row, with one value for each input, without Arrow. None falls back to the general path."""


@runtime_checkable
class Inverts(Protocol):
    def invert(self, values: np.ndarray, column: int, fitted: Fitted) -> np.ndarray | None:
        """Map finished values back to the raw values of one input column. None if they cannot be recovered."""


@runtime_checkable
class Decodes(Protocol):
    def decode(self, ids: list[int], vocabulary: Sequence[Any] | None) -> str | None:
        """Return the text of these ids, or None if there is no way to decode. `vocabulary` is the fitted one."""

    def given_vocabulary(self) -> list[Any] | None:
        """Return the values, indexed by id, of a vocabulary that came with the options and was not fitted."""


def plain_column(encoder: Encoder, column: pa.Field) -> Column:
    """Describe a stored column from its type alone."""
    return describe(column.name, encoder.name, column.type)


def row_lengths(encoder: Encoder, prepared: pa.Array) -> np.ndarray | None:
    if isinstance(encoder, VariableLength):
        return encoder.lengths(prepared)
    return np.diff(offsets_of(prepared)) if pa.types.is_list(prepared.type) else None
