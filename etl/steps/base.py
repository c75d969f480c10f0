"""What a step implements. The pipeline knows steps only through this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

import pyarrow as pa

from etl.accounting import RowAudit
from etl.shuffle.context import RunTasks
from etl.sources.base import Format
from etl.sources.units import Unit
from etl.storage.filesystems import Options
from etl.storage.records import FileRef
from etl.storage.store import Store


@dataclass(frozen=True)
class Rows:
    """Units, with the format that reads them and the columns to read."""

    format: Format
    """Every task is sent a copy, so it holds references and no data."""
    schema: pa.Schema
    units: list[Unit]


class EarlierIds(NamedTuple):
    store: Store
    file: FileRef
    """An Arrow file whose column `value` lists the values by id."""
    values: int


@dataclass(frozen=True)
class StepContext:
    """What a step's tasks are told. It is also the `TaskContext` of an exchange."""

    staging: Store
    """Every worker reaches it, and it is emptied when the build ends."""
    pending: Store
    """For files that the commit moves into the dataset, such as lists of rejected records."""
    task_bytes: int
    seed: int = 0
    storage_options: Options = field(default_factory=dict)
    """Of the source."""
    ahead_bytes: int = 0
    """The part of `task_bytes` that is for reading ahead."""
    rows: int = 0
    """About how many rows an exchange will sort, or 0 if that is unknown."""
    earlier_state: tuple[Store, FileRef] | None = None
    """The dataset, and the `state` that the step left in its newest version."""
    follows_version: bool = False
    """The dataset has a version already."""
    earlier_ids: Mapping[str, EarlierIds] = field(default_factory=dict)
    """For the step's `id_columns` whose values must keep their ids."""


@dataclass(frozen=True)
class StepResult:
    """Only its staged paths may vary with the workers or the memory."""

    rows: Rows
    """Each unit knows its number of rows."""
    audit: RowAudit
    """What became of the records that the step read."""
    stored_bytes: int
    """About how large the rows are."""
    vocabularies: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)
    """For each of the step's `id_columns`, staged Arrow files whose column `value` lists the values by id."""
    mapped_bytes: int = 0
    """Memory that the workers of a machine share while they read the rows."""
    task_bytes: int = 0
    """Memory that each task needs beyond the usual while it reads them."""
    release: Callable[[], None] | None = None
    """Called in every process once the rows are read, or the build has failed."""
    notes: Sequence[str] = ()
    state: FileRef | None = None
    """A pending file that the version keeps for the step's next run."""


class Step(ABC):
    """Takes units and gives new ones. A step sees all rows together, so any change of the source rebuilds all."""

    # Output columns of ids from 0, for which the step supplies a vocabulary.
    id_columns: ClassVar[tuple[str, ...]] = ()
    # What the output rows are called in messages.
    row_unit: str = "rows"
    # The splits beside `train` that the step puts rows in.
    splits: tuple[str, ...] = ()

    @classmethod
    @abstractmethod
    def for_source(cls, source: Format) -> Self | None:
        """The step, if these options of `source` ask for it."""

    @abstractmethod
    def schema(self, inputs: pa.Schema) -> pa.Schema:
        """The columns that the step gives for these."""

    @abstractmethod
    def run(self, rows: Rows, context: StepContext, run_tasks: RunTasks) -> StepResult:
        """Called on the driver. The rows themselves must stay in tasks and in staged files."""
