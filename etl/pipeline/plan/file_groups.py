"""What a plan decides about the source files: which are in kept segments, in new ones, or too old to read."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from etl.features.numbers.quantiles import Sketch
from etl.pipeline.plan.inputs import Checksums
from etl.sources.source_file import SourceFile
from etl.sources.units import Unit, unshared
from etl.storage.manifest import Segment
from etl.storage.records import FileRef
from etl.storage.splits import TimeRanges


@dataclass(frozen=True)
class SegmentPlan:
    """A segment to build."""

    files: list[SourceFile]
    units: list[Unit]
    strata: FileRef | None = None
    """How the stratified split of format 1 divided these files."""
    identity_schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """The columns that are read for the rows' identity alone."""
    again: bool = False
    """The files have not changed, and their rows have passed the checks before."""
    times: TimeRanges = field(default_factory=dict)
    sketch: Sketch | None = None
    """A sketch of its rows' times, for cut-offs by fractions."""

    @property
    def skipped_files(self) -> list[SourceFile]:
        """Those of its files that a filter rules out."""
        return [span.file for unit in unshared(self.units) for span in unit.ranges if span.skipped]

    @property
    def read_files(self) -> list[SourceFile]:
        skipped = {file.key for file in self.skipped_files}
        return [file for file in self.files if file.key not in skipped]

    @property
    def source(self) -> str:
        return self.files[0].source


class ExpiredFile(NamedTuple):
    """A source file whose rows are all older than `retain` allows."""

    file: SourceFile
    latest: float
    """An upper bound of its rows' times."""


@dataclass(frozen=True)
class FileGroup:
    """Source files, and whether the segments that hold them are kept, rebuilt or dropped."""

    files: list[SourceFile]
    stored: tuple[Segment, ...] = ()
    """The segment that holds the files, or all segments of a stream, or none if the files are new."""
    numbers: tuple[int, ...] = ()
    """The stored segments' places in their version, from 1."""
    reason: str | None = None
    """Why the files must be built. None if the stored segments are kept."""
    new: tuple[SegmentPlan, ...] = ()
    """The segments to build in their place."""
    checksums: Checksums | None = None
    """The files' checksums, if the segments are kept and their list of files has outdated ctimes."""
    again: bool = False
    """The files have not changed, but a boundary in time, a joined table or the fitted state has."""
    lost_files: bool = False

    @property
    def source(self) -> str:
        """Under `sources`: the name of the source that the files belong to."""
        return self.files[0].source if self.files else next((segment.source or "" for segment in self.stored), "")

    @property
    def strata(self) -> FileRef | None:
        """How the stratified split of format 1 divided these files, if in one way."""
        found = {segment.strata for segment in self.stored}
        return found.pop() if len(found) == 1 else None
