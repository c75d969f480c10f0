"""Scan byte ranges of text files in parallel, while planning."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from etl.sources.base import Probing
from etl.sources.listing import SourceFile

T = TypeVar("T")

_RANGE_BYTES = 32 << 20
# Reading this much in the driver is quicker than starting a cluster.
_IN_PROCESS_BYTES = 8 << 20


class ByteRange(NamedTuple):
    file: SourceFile
    start: int
    stop: int


def ranges_of(file: SourceFile, can_be_cut: bool) -> list[ByteRange]:
    size = file.size_bytes
    step = _RANGE_BYTES if can_be_cut else max(size, 1)
    return [ByteRange(file, start, min(start + step, size)) for start in range(0, size, step)]


def is_scanned_here(ranges: Sequence[ByteRange]) -> bool:
    return sum(stop - start for _, start, stop in ranges) <= _IN_PROCESS_BYTES


def scan_ranges(step: str, scans: Sequence[tuple[ByteRange, Callable[[ByteRange], T]]], probing: Probing) -> list[T]:
    """The result of each function on its range, in order. Small ranges share a task."""
    batches: dict[int, list[Callable[[], T]]] = {}
    total_bytes = 0
    for byte_range, scan in scans:
        batches.setdefault(total_bytes // _RANGE_BYTES, []).append(partial(scan, byte_range))
        total_bytes += byte_range.stop - byte_range.start
    tasks = [partial(_call_all, batch) for batch in batches.values()]
    results = (
        [task() for task in tasks]
        if is_scanned_here([byte_range for byte_range, _ in scans])
        else probing.run(step, tasks)
    )
    return [result for batch in results for result in batch]


def _call_all(calls: list[Callable[[], T]]) -> list[T]:
    return [call() for call in calls]
