"""The base classes of a feature type. The pipeline and `Dataset.transform` know features only through these."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, PrivateAttr, model_validator

from etl.errors import suggest
from etl.features.ledger import Ledger
from etl.implicit import explicit
from etl.options import OptionError, Options
from etl.version import REVISION
from etl.vocabulary.rule import VocabularyRule

# An encoder's statistics of some training rows: flat arrays of numbers by name, so that they can be stored as Arrow.
Summary = dict[str, np.ndarray]
Assets = Mapping[str, bytes]
Kind = Literal["input", "label", "target", "copy", "text", "chat", "audio", "image"]


@dataclass(frozen=True)
class Fitted:
    """The input of `Encoder.finish`: the state from `fit`, and the number of ids in each vocabulary."""

    state: dict[str, Any] = field(default_factory=dict)
    cardinalities: tuple[int, ...] = ()

    @cached_property
    def arrays(self) -> dict[str, Any]:
        """`state` as float64: an array for a list, and a list of arrays for a list of lists."""
        return {
            key: [np.array(column, np.float64) for column in values]
            if isinstance(values, list) and values and isinstance(values[0], list)
            else np.array(values, np.float64)
            for key, values in self.state.items()
        }


@dataclass(frozen=True)
class Traits:
    """What a feature type declares about itself, so that no caller needs to know the type by name."""

    kind: Kind = "input"
    """The feature's part in training. Trainers, exports and reports choose features by it."""
    categorical: bool = False
    """Input values are names, so a source keeps codes such as `250.10` as text."""
    numeric: Literal["values", "items"] | None = None
    """Text is parsed as numbers: each value as one number, or as a list of items."""
    default_columns: tuple[str, ...] = ()
    """The columns that the feature looks for when its options name none."""
    reserved_ids: int = 0
    """How many of the lowest ids stand for padding and missing values, where there is no vocabulary."""
    ordered_ids: bool = False
    """The order of the ids has a meaning, as that of bins has."""
    identity: bool = False
    """What a row gets depends on its identity, as its fold does."""
    takes_files: bool = False
    """A value of its `column` is a file: a path, bytes, or a struct with `path` and `bytes`."""


class Feature(Options, ABC):
    """A feature type's options, as written in the spec."""

    traits: ClassVar[Traits] = Traits()
    type: str
    _revision: int = PrivateAttr(REVISION)

    @property
    def state_revision(self) -> int:
        """The revision whose behaviour applies. It is below `REVISION` for a state that an earlier release stored."""
        return self._revision

    def at_revision(self, revision: int) -> Self:
        options = self.model_copy()
        options._revision = revision
        return options

    @abstractmethod
    def inputs(self, available: Sequence[str]) -> list[str]:
        """Return the `available` source columns that the feature reads. Raises OptionError."""

    def named_columns(self) -> list[str]:
        """The column names and patterns in the options whose key contains `column` or starts with `field_`."""
        values = [value for key, value in self.model_dump().items() if "column" in key or key.startswith("field_")]
        groups = [value if isinstance(value, list | tuple) else [value] for value in values]
        return [name for group in groups for name in group if isinstance(name, str)]

    def untrimmed_columns(self) -> list[str]:
        """The columns whose texts are joined to one another, so that a source must keep the spaces around them."""
        return []

    def id_names(self, position: int) -> Sequence[str]:
        """For the report: what the ids at a position stand for, after the reserved ones, if no vocabulary says."""
        return ()

    def outputs(self, columns: Sequence[str]) -> list[tuple[str, ...]]:
        """Name each position of a `[B, n]` batch entry: its input column, then any parts, as in `("day", "hour")`.

        Positions are numbered instead unless there are exactly n names.
        """
        return [(column,) for column in columns] if getattr(self, "columns", None) else []

    def assets(self, folder: str) -> dict[str, bytes]:
        """Return the files that the feature needs, such as a tokenizer, by name.

        Relative paths start at `folder`. Assets are fetched once, while planning, and saved with the dataset.
        A changed asset counts as changed input.
        """
        return {}

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        """Adapt the options to `pack`. Unless packing `cuts` rows, no row may exceed `length`. Raises OptionError."""
        raise OptionError("type", f"rows of type {self.type} cannot be packed.")

    @abstractmethod
    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> "Encoder":
        """Return the encoder for these input types. Raises OptionError if the types are unsuitable."""


@dataclass(frozen=True)
class Needs:
    """What an encoder asks of the pipeline."""

    statistics: bool = True
    """Call `summarize` on the training rows. An encoder that has no `fit` can turn this off."""
    refit: Literal["on_drift", "always", "never"] = "on_drift"
    """When `update: extend` fits the state again, which encodes all rows again if it then differs.

    `on_drift` compares the moments in the summary, if it has those of `numbers.moments`, with those of the last fit.
    """
    optional: bool = False
    """`transform` leaves the feature out when its columns are absent, as labels are at inference."""
    splits_records: bool = False
    """`prepare` returns a list for each record, and each item becomes a row."""
    dictionaries: bool = False
    """`prepare` accepts dictionary arrays in place of strings, which a source may find cheaper to give."""
    nested: bool = False
    """`prepare` accepts an object or a list as JSON text, where the source has no other type for it."""
    stores_input_types: bool = True
    """The stored columns change when an input is widened, as from int32 to int64, so all segments are then rebuilt."""
    unit_bytes: int = 128 << 20
    """The decoded source bytes in a unit. Lower this and `chunk_bytes` where a byte is costly."""
    chunk_bytes: int = 16 << 20
    """The decoded source bytes in one call of `prepare`."""
    unit_rows: int | None = None
    """About the most rows in a unit, where a row is costly however few its bytes, as one that names a file is."""
    large_values: bool = False
    """A prepared row holds tens of kilobytes or more, as bytes or a list of numbers, and no null.

    On a disk, such values are kept out of the sort.
    """


class Encoder(ABC):
    """Encodes one feature. Rows pass through `prepare` before the fit and through `finish` after it.

    Both must accept zero rows, give the same Arrow type every time, and treat a row alike whatever its neighbours.
    `etl.features.protocols` lists the optional methods.
    """

    needs = Needs()
    # With vocabularies, `prepare` returns canonical values: a struct with a field for each vocabulary, or a list of
    # values of a single one. The pipeline counts and numbers them, and `finish` gets int32 ids: a fixed-size list
    # for a struct, a list for a list.
    vocabularies: tuple[VocabularyRule, ...] = ()

    def __init__(self, name: str, inputs: pa.Schema) -> None:
        self.name = name
        self.inputs = inputs

    @abstractmethod
    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        """Do the work that needs no statistics. Return an entry for every row, and reject bad rows in `ledger`."""

    def summarize(self, prepared: pa.Array) -> Summary:
        """Return the statistics of these training rows."""
        return {}

    def merge(self, first: Summary, second: Summary) -> Summary:
        """Combine the statistics of two sets of rows."""
        return {}

    def fit(self, summary: Summary) -> dict[str, Any]:
        """Return the state that `finish` encodes with, as JSON data."""
        return {}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        """Return the columns to store. One of them has the feature's name."""
        return {self.name: prepared}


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
    def _column_or_columns(self) -> Self:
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
    """Return the columns that match `pattern`. A struct's fields match only if the pattern has their dots."""
    known = set(available)
    return [
        name
        for name in explicit(available)
        if fnmatchcase(name, pattern)
        and (name.count(".") <= pattern.count(".") or name.rpartition(".")[0] not in known)
    ]


def existing_column(key: str, name: str, available: Sequence[str]) -> str:
    if name not in available:
        raise OptionError(key, _no_column(name, available))
    return name


def _no_column(name: str, available: Sequence[str]) -> str:
    return f"the source has no column `{name}`. {suggest(name, available)}"
