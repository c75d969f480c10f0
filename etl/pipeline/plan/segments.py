"""Divide the files that a build reads into segments, and those into units."""

import heapq
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from etl.features.base import Encoder
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.file_groups import FileGroup, SegmentPlan
from etl.sources.base import Probe
from etl.sources.listing import SourceFile
from etl.sources.units import Unit, cut_units

# Curation goes through every word, so a unit of text takes about as long as a larger one of a table.
# The driver holds every unit, so in a large segment they grow rather than pass this number.
_CURATED_UNIT_BYTES, _MOST_CURATED_UNITS = 16 << 20, 1 << 13


@dataclass(frozen=True)
class SegmentCutter:
    found: Comparison
    probes: dict[str, Probe]
    """By the files' keys."""
    encoders: Sequence[Encoder]
    identity_schemas: Mapping[str, pa.Schema]
    """By source."""

    @property
    def most_bytes(self) -> int | None:
        """The most source bytes in a segment. None for a sample, a stream or a step, which draw on the whole source."""
        found = self.found
        return None if found.limit is not None or found.stream or found.steps else found.spec.segment_size

    def size_bytes(self, files: Sequence[SourceFile]) -> int:
        return sum(part.size_bytes for file in files for part in self.probes[file.key].parts)

    def units(self, files: Sequence[SourceFile]) -> list[Unit]:
        needs = [encoder.needs for encoder in self.encoders]
        unit_rows = min((need.unit_rows for need in needs if need.unit_rows), default=None)
        unit_bytes, spec = min(need.unit_bytes for need in needs), self.found.spec
        if spec.quality or spec.decontaminate or any(rule.near for rule in spec.dedup):
            unit_bytes = min(unit_bytes, max(_CURATED_UNIT_BYTES, self.size_bytes(files) // _MOST_CURATED_UNITS))
        together = bool(files) and self.found.snapshot.format.format_of(files[0].source).reads_together
        return cut_units(files, [self.probes[file.key] for file in files], unit_bytes, unit_rows, together=together)

    def segment(self, group: FileGroup, files: list[SourceFile]) -> SegmentPlan:
        """A segment of some of the group's files."""
        strata = (
            group.strata if group.strata and self.found.previous and self.found.previous.has([group.strata]) else None
        )
        return SegmentPlan(files, self.units(files), strata, self.identity_schemas[group.source], group.again)

    def segments(self, group: FileGroup, files: list[SourceFile]) -> list[SegmentPlan]:
        """Divide the files into segments. Each draws from across the list, and so is a fair sample of it."""
        sizes, most_bytes = [self.size_bytes([file]) for file in files], self.most_bytes
        count = min(len(files), -(-sum(sizes) // most_bytes) or 1 if most_bytes else 1)
        sets: list[list[SourceFile]] = [[] for _ in range(count)]
        loads = [(0, number) for number in range(count)]
        for file, size in zip(files, sizes, strict=True):
            load, number = loads[0]
            sets[number].append(file)
            heapq.heapreplace(loads, (load + size, number))
        return [self.segment(group, chosen) for chosen in sets]
