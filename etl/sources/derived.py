"""Sources whose rows are not in their files, but are derived from them after a set-up job, as walks are from edges."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from etl.sources.base import BadRecord, Format
from etl.sources.units import Unit
from etl.storage.filesystems import Options
from etl.storage.manifest import Accounts
from etl.storage.records import FileRef
from etl.storage.site import Site


@dataclass(frozen=True)
class Derived:
    """What a set-up job hands to the build. Nothing in it but the staged paths may depend on the cluster."""

    format: Format
    """Reads the units. Every task is sent a copy, so it holds references and no data."""
    units: list[Unit]
    """With the number of rows in each."""
    accounts: Accounts
    """What became of the files' records, but for those in `bad`."""
    stored_bytes: int
    """About how large the rows are."""
    records: Mapping[int, int] = field(default_factory=dict)
    """By the number of a file: its records, but for those in `bad`."""
    bad: Sequence[Callable[[], Iterable[tuple[int, Sequence[BadRecord]]]]] = ()
    """Each runs as a task, and gives records that could not be used, with the number of their file."""
    vocabularies: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)
    """For each of the format's `id_columns`, staged Arrow files whose column `value` lists the values by id."""
    mapped_bytes: int = 0
    """Memory that the workers of a machine share while they read."""
    task_bytes: int = 0
    """Memory that each task needs beyond the usual."""
    release: Callable[[], None] | None = None
    """Called in every process once the rows are read, or the build has failed."""
    notes: Sequence[str] = ()


class DerivingFormat(Format, ABC):
    """`probe` gives the schema of the derived rows and the parts of the file. `read` gets the derived units."""

    # Columns of ids from 0, for which the set-up job supplies a vocabulary.
    id_columns: ClassVar[tuple[str, ...]] = ()
    # What the derived rows are called, in messages.
    row_unit: ClassVar[str] = "rows"

    @abstractmethod
    def set_up(self, units: list[Unit], seed: int, storage_options: Options, site: Site) -> Derived:
        """Runs on the driver, after the plan has found work to do. `units` cover the source's files."""
