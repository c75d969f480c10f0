"""What a feature type implements. The pipeline and `Dataset.transform` know features only through this."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PrivateAttr, model_validator

from etl.errors import suggest
from etl.features.ledger import Ledger
from etl.options import OptionError, Options
from etl.spelling.typed import read_as
from etl.storage.arrays import offsets_of
from etl.storage.columns import Column, describe
from etl.version import REVISION
from etl.vocabulary.ids import Vocabulary
from etl.vocabulary.rule import VocabularyRule

# What an encoder has learned from some training rows: flat arrays of numbers by name, so that it stores as Arrow.
Summary = dict[str, np.ndarray]
Assets = Mapping[str, bytes]


@dataclass(frozen=True)
class Fitted:
    """What `finish` needs: the encoder's own state, and the number of ids in each of its vocabularies."""

    state: dict[str, Any] = field(default_factory=dict)
    cardinalities: tuple[int, ...] = ()

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """A state of numbers as float64: an array for a list, and a list of arrays for a list of lists."""
        return {
            key: [np.array(own, np.float64) for own in values]
            if isinstance(values, list) and values and isinstance(values[0], list)
            else np.array(values, np.float64)
            for key, values in self.state.items()
        }


class Feature(Options, ABC):
    """A feature type's options, as written in the spec."""

    type: str
    _revision: int = PrivateAttr(REVISION)

    @property
    def state_revision(self) -> int:
        """Below `REVISION` where these options come from a fitted state that an earlier release stored."""
        return self._revision

    def at_revision(self, revision: int) -> Self:
        options = self.model_copy()
        options._revision = revision
        return options

    @abstractmethod
    def inputs(self, available: Sequence[str]) -> list[str]:
        """The source columns that it reads, out of those available. Raises OptionError."""

    def assets(self, folder: str) -> dict[str, bytes]:
        """Files that it needs, such as a tokenizer, by name. Relative paths in the options start at `folder`.

        They are fetched once, while planning, and saved with the dataset. A change in one is a change of input.
        """
        return {}

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        """These options as `pack` needs them: unless it `cuts` rows, none may pass `length`. Raises OptionError."""
        raise OptionError("type", f"rows of type {self.type} cannot be packed.")

    @abstractmethod
    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> "Encoder":
        """The encoder for inputs of these types. Raises OptionError if they do not suit it."""


class Encoder(ABC):
    """A feature at work. Rows pass through `prepare` before the fit and through `finish` after it.

    Both must accept zero rows, give the same Arrow type every time, and treat a row alike whatever its neighbours.
    """

    # With vocabularies, `prepare` returns canonical values: a struct with a field for each vocabulary, or a list of
    # values of a single one. The pipeline counts and numbers them, and `finish` gets int32 ids: a fixed-size list
    # for a struct, a list for a list.
    vocabularies: tuple[VocabularyRule, ...] = ()
    # An input column that holds ids already. The source supplies their vocabulary, and `count_ids` its counts.
    id_column: str | None = None
    # `prepare` returns a list a record, and each item becomes a row of its own.
    splits_records = False
    # `transform` leaves the feature out when its columns are absent, as labels are at inference.
    optional = False
    # `prepare` accepts dictionary arrays in place of strings, which a source may find cheaper to give.
    reads_dictionaries = False
    # `prepare` accepts an object or a list as JSON text, where the source has no other type for it.
    reads_nested = False
    # The stored columns may change when an input is widened, as from int32 to int64. All segments are then rebuilt.
    stores_input_types = True
    # Decoded source bytes in a unit, and in a chunk handed to `prepare`. Lower them where a byte is costly.
    unit_bytes = 128 << 20
    chunk_bytes = 16 << 20
    # About the most rows in a unit, where a row is costly however few its bytes, as one that names a file is.
    unit_rows: int | None = None

    def __init__(self, name: str, inputs: pa.Schema) -> None:
        self.name = name
        self.inputs = inputs

    @abstractmethod
    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        """All the work that needs no statistics. Gives an entry for every row; bad rows are noted in the ledger."""

    @property
    def summarizes(self) -> bool:
        return type(self).summarize is not Encoder.summarize

    def summarize(self, prepared: pa.Array) -> Summary:
        """A summary of these training rows."""
        return {}

    def merge(self, first: Summary, second: Summary) -> Summary:
        """The summary of both sets of rows."""
        return {}

    def fit(self, summary: Summary) -> dict[str, Any]:
        """The state to encode with, as JSON data."""
        return {}

    def measures(self, summary: Summary) -> dict[str, dict[str, Any]]:
        """By column of numbers: the `count`, `mean` and `std` of the summarized rows, by which drift is judged."""
        return {}

    def count_ids(self, summary: Summary, size: int) -> np.ndarray:
        """With an `id_column`: how often each of its `size` ids occurs in the summarized rows, as int64."""
        raise NotImplementedError

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        """The columns to store. One has the feature's name."""
        return {self.name: prepared}

    def encode_one(
        self, values: Sequence[Any], fitted: Fitted, known: Sequence[Vocabulary], /
    ) -> dict[str, Any] | None:
        """A short cut for `transform`: one row's batch entries from a value an input. None takes the long way."""
        return None

    def invert(self, values: np.ndarray, column: int, fitted: Fitted) -> np.ndarray | None:
        """One input column's raw values for these finished ones, if they can be had."""
        return None

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        """How the reader turns a stored column into a batch entry."""
        return describe(column.name, self.name, column.type)

    def describe_packed(self, column: Column) -> Column:
        """The description of its own column once rows are packed."""
        return column

    def reserved_names(self, *, packed: bool) -> list[str]:
        """Its further columns and batch keys, which no feature may be named."""
        return []

    def given_vocabulary(self) -> list[Any] | None:
        """By id, the values of a vocabulary that came with the options and was not fitted."""
        return None

    def decode(self, ids: list[int], vocabulary: Sequence[Any] | None) -> str | None:
        """The text that these ids stand for, if any. `vocabulary` is the fitted one."""
        return None

    def notes(self, fitted: Fitted) -> list[str]:
        """What the user should hear about the fit, in the build's summary."""
        return []

    def lengths(self, prepared: pa.Array) -> np.ndarray | None:
        """The length that each row will have once finished, or None if the feature's length does not vary."""
        return np.diff(offsets_of(prepared)) if pa.types.is_list(prepared.type) else None

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        """Python values given to `transform` as an array, where Arrow's own conversion would change them."""
        return None

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        """Values given to `transform`, as `prepare` takes them. `kind` is the type that the column had in the build."""
        return read_as(values, kind) if values.type == pa.string() else values.cast(kind)

    def cannot_hold(self, values: pa.Array, kind: pa.DataType) -> list[int]:
        """Rows given to `transform` whose value is sound but unknown: no column of type `kind` could hold it."""
        return []


class ColumnFeature(Feature, ABC):
    """A feature that reads one column."""

    column: str
    """The source column."""

    def inputs(self, available: Sequence[str]) -> list[str]:
        return [existing_column("column", self.column, available)]


class ColumnsFeature(Feature, ABC):
    """A feature that reads one column, giving shape `[B]`, or several, giving `[B, n]`."""

    column: str | None = None
    """One source column."""
    columns: tuple[str, ...] | None = Field(None, min_length=1)
    """Source columns, by name or by pattern such as `I*`."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.column is None) == (self.columns is None):
            raise ValueError("give either `column: x` or `columns: [x, y]`")
        return self

    @property
    def input_key(self) -> str:
        return "column" if self.columns is None else "columns"

    def inputs(self, available: Sequence[str]) -> list[str]:
        if self.column is not None:
            return [existing_column("column", self.column, available)]
        known = set(available)
        chosen: list[str] = []
        problems = []
        for pattern in self.columns or ():
            # A real name wins, so that `price[usd]` is not read as a pattern.
            matches = [pattern] if pattern in known else matching(pattern, available)
            if not matches:
                problems.append(_no_column(pattern, available))
            chosen += matches
        if problems:
            raise OptionError("columns", " ".join(problems))
        return list(dict.fromkeys(chosen))


def matching(pattern: str, available: Sequence[str]) -> list[str]:
    """The columns that a pattern stands for. It reaches the fields of a struct only by dots of its own."""
    known = set(available)
    return [
        name
        for name in available
        if fnmatchcase(name, pattern)
        and (name.count(".") <= pattern.count(".") or name.rpartition(".")[0] not in known)
    ]


def existing_column(key: str, name: str, available: Sequence[str]) -> str:
    if name not in available:
        raise OptionError(key, _no_column(name, available))
    return name


def _no_column(name: str, available: Sequence[str]) -> str:
    return f"the source has no column `{name}`. {suggest(name, available)}"
