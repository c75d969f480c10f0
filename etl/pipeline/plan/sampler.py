"""Sample ranges from across the source, for `--limit` and for the segments of `--stream`.

Like units, the ranges follow from the input and the spec alone.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from dataclasses import replace
from itertools import islice

from etl.features.base import Encoder
from etl.sources.base import Format, Request
from etl.sources.chunks import read_unit
from etl.sources.units import UNIT_FILES, UNIT_ROWS, FileRange, Unit, unshared
from etl.spec.split import TRAIN

# How many places in the source a sample or a segment draws on at least, where the source has so many.
_PLACES = 8
# Segments double in size, between these numbers of units. The first is larger if anything is fitted on it.
_FIRST_SEGMENT_UNITS, _FIRST_FITTED_SEGMENT_UNITS, _LARGEST_SEGMENT_UNITS = 1 / 32, 1 / 4, 1024
_FEWEST_RECORDS = 1000
_UNITS_A_SEGMENT = 4
_GOLDEN = (5**0.5 - 1) / 2


class InputSampler:
    """Orders the source's ranges so that any prefix samples the whole source."""

    def __init__(self, source: Format, units: Sequence[Unit], request: Request, encoders: Sequence[Encoder]) -> None:
        self._source, self._request = source, request
        by_split: dict[tuple[str, str], list[FileRange]] = {(unit.ranges[0].file.source, TRAIN): [] for unit in units}
        spans = [file_range for unit in unshared(units) for file_range in unit.ranges]
        # The files that a filter rules out are counted in a stream's first segment, and are no part of a sample.
        self._skipped = [span for span in spans if span.skipped]
        for file_range in (span for span in spans if not span.skipped):
            by_split.setdefault((file_range.file.source, file_range.file.split), []).extend(
                replace(file_range, parts=[part]) for part in file_range.parts
            )
        ranked = [
            (turn / len(ranges), ranges[place])
            for ranges in by_split.values()
            for turn, place in enumerate(sorted(range(len(ranges)), key=lambda place: place * _GOLDEN % 1))
        ]
        self._ranges = [file_range for _, file_range in sorted(ranked, key=lambda pair: pair[0])]
        self._record_bytes = self._measure_record() if self._ranges else 1.0
        unit_bytes = min(encoder.needs.unit_bytes for encoder in encoders)
        caps = [encoder.needs.unit_rows or UNIT_ROWS for encoder in encoders]
        self._unit_records = max(1, min(*caps, int(unit_bytes / self._record_bytes)))

    def limit(self, records: int) -> None:
        """Keep only so many records: the first few of several parts."""
        if not self._ranges:
            return
        self._skipped = []
        sources = len({file_range.file.source for file_range in self._ranges})
        share = -(-records // min(max(_PLACES, 2 * sources), len(self._ranges)))
        while True:
            chosen, left = [], records
            counts = self._counted(share)
            while left and (entry := next(counts, None)):
                chosen.append(replace(entry[0], take=min(entry[1], left)))
                left -= min(entry[1], left)
            # Some parts were short. Unless all were, the others make up for them.
            if not left or not (full := sum(file_range.take == share for file_range in chosen)):
                self._ranges = [file_range for file_range in chosen if file_range.take]
                return
            # A large step would leave the last source nothing.
            share += -(-left // full) if sources > 1 else max(left, share // 4)

    def of(self, source: str) -> "InputSampler":
        """The ranges of one source."""
        own = copy(self)
        own._ranges = [file_range for file_range in self._ranges if file_range.file.source == source]
        own._skipped = [file_range for file_range in self._skipped if file_range.file.source == source]
        return own

    def whole(self) -> list[Unit]:
        return self._units(self._ranges) + ([Unit(self._skipped)] if self._skipped else [])

    def segments(self, *, fitted: bool) -> list[list[Unit]]:
        """The units of each segment. Small segments come first, so that training starts soon."""
        waiting, segments = deque(self._ranges), []
        first = _FIRST_FITTED_SEGMENT_UNITS if fitted else _FIRST_SEGMENT_UNITS
        size = max(min(_FEWEST_RECORDS, self._unit_records // 4), int(first * self._unit_records), _PLACES)
        while waiting:
            share, left, chosen = -(-size // min(_PLACES, len(waiting))), size, []
            for _ in range(len(waiting)):
                file_range = waiting.popleft()
                if self._records(file_range) > 2 * share:
                    rest = None if file_range.take is None else file_range.take - share
                    waiting.append(replace(file_range, skip=file_range.skip + share, take=rest))
                    file_range = replace(file_range, take=share)
                chosen.append(file_range)
                if (left := left - self._records(file_range)) <= 0:
                    break
            segments.append(self._units(chosen))
            size = min(2 * size, _LARGEST_SEGMENT_UNITS * self._unit_records)
        if not segments:
            return [self.whole()]
        return [[*segments[0], Unit(self._skipped)], *segments[1:]] if self._skipped else segments

    def _records(self, file_range: FileRange) -> int:
        """A range's records: exact where the format or a count tells, and otherwise a guess that sizes the work."""
        if file_range.take is not None:
            return file_range.take
        [part] = file_range.parts
        return max(1, (part.rows or int(part.size_bytes / self._record_bytes)) - file_range.skip)

    def _units(self, ranges: Sequence[FileRange]) -> list[Unit]:
        most = min(self._unit_records, -(-sum(map(self._records, ranges)) // _UNITS_A_SEGMENT))
        units: list[Unit] = []
        for file_range in sorted(ranges, key=lambda file_range: (file_range.number, file_range.parts[0].start)):
            records = self._records(file_range)
            if not units or units[-1].rows + records > most or len(units[-1].ranges) == UNIT_FILES:
                units.append(Unit())
            units[-1].ranges.append(file_range)
            units[-1].rows += records
        counted = all(file_range.parts[0].rows for file_range in ranges)
        return units if counted else [replace(unit, rows=0) for unit in units]

    def _counted(self, most: int) -> Iterator[tuple[FileRange, int]]:
        """Each range with its records, counted up to `most`. Where the format does not tell, they are read."""

        def count(file_range: FileRange) -> int:
            if (rows := file_range.parts[0].rows) is not None:
                return min(rows, most)
            chunks = read_unit(self._source, Unit([replace(file_range, take=most)]), self._request)
            return sum(chunk.records for chunk in chunks)

        ranges = iter(self._ranges)
        with ThreadPoolExecutor(_PLACES) as pool:
            while batch := list(islice(ranges, _PLACES)):
                yield from zip(batch, pool.map(count, batch), strict=True)

    def _measure_record(self) -> float:
        """A record's bytes in the source, from the parts' sizes if they are counted and else from the first few."""
        parts = [file_range.parts[0] for file_range in self._ranges]
        if all(part.rows for part in parts):
            return max(1.0, sum(part.size_bytes for part in parts) / sum(part.rows or 0 for part in parts))
        chunks = list(read_unit(self._source, Unit([replace(self._ranges[0], take=256)]), self._request))
        return max(16.0, sum(chunk.rows.nbytes for chunk in chunks) / max(1, sum(len(chunk.rows) for chunk in chunks)))
