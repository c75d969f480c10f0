"""The stored list of a segment's source files, and telling from it whether a file has changed.

A program can write new content and keep a local file's size and modification time, as `cp -p`, `rsync -t` and `tar`
do. It cannot keep the ctime. That also changes with a copy or a `chmod`, so a checksum of the content then decides.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from io import FileIO
from itertools import chain
from typing import Any

import xxhash

from etl.errors import InputError
from etl.pipeline.cluster.executor import Executor
from etl.progress import Progress
from etl.shuffle.grouping import group_by_size
from etl.sources.source_file import SourceFile, printable_uri, with_sidecars
from etl.storage.ahead import read_soon
from etl.storage.store import checksum

FileEntry = dict[str, Any]
Checksums = Mapping[str, str]
"""By URI."""

# A large file is hashed in ranges, so that all workers take part. Stored checksums depend on this size.
_RANGE_BYTES = 64 << 20
_BUFFER_BYTES, _TASK_FILES = 1 << 20, 2048
# A disk serves small files several times as fast when it is asked for many at once.
_OPEN_FILES = 32


def describe_files(files: Sequence[SourceFile]) -> list[FileEntry]:
    """The entries that a version's fingerprint covers."""
    return [
        {"uri": str(file), "name": file.name, "split": file.split, "size_bytes": file.size_bytes, "stamp": file.stamp}
        | ({"companions": describe_files(file.sidecars)} if file.sidecars else {})
        | ({"source": file.source, "recipe": file.recipe} if file.source else {})
        for file in files
    ]


def inputs_data(files: Sequence[SourceFile], checksums: Checksums) -> bytes:
    described = describe_files(files)
    for entry, file in zip(with_sidecar_entries(described), with_sidecars(files), strict=True):
        details = {"ctime_ns": file.ctime_ns, "checksum": checksums.get(file.uri)}
        entry |= {key: value for key, value in details.items() if value}
    return json.dumps(described).encode()


def with_sidecar_entries(entries: Sequence[FileEntry]) -> Iterator[FileEntry]:
    return (member for entry in entries for member in (entry, *entry.get("companions", ())))


def content_checksums(executor: Executor, progress: Progress, files: Sequence[SourceFile]) -> dict[str, str]:
    """The local files' checksums, by URI. An object in a bucket gets a new stamp whenever it is written."""
    local = {file.uri: file for file in files if file.ctime_ns}.values()
    ranges = [
        (file.uri, start, min(file.size_bytes - start, _RANGE_BYTES))
        for file in local
        for start in range(0, max(file.size_bytes, 1), _RANGE_BYTES)
    ]
    sizes = [size_bytes for _, _, size_bytes in ranges]
    if sum(sizes) <= _RANGE_BYTES:
        results = [_range_checksums(ranges)]
    else:
        batches = group_by_size(ranges, sizes, max_size=_RANGE_BYTES, max_items=_TASK_FILES)
        tasks = [partial(_range_checksums, batch) for batch in batches]
        results = executor.run("checksum the source", tasks, progress, list(map(len, batches)))
    parts: dict[str, str] = {}
    for (uri, _, _), result in zip(ranges, chain.from_iterable(results), strict=True):
        parts[uri] = parts.get(uri, "") + result
    return {uri: checksum(joined.encode()) for uri, joined in parts.items()}


def _range_checksums(ranges: Sequence[tuple[str, int, int]]) -> list[str]:
    """Each range is a path, a start and a size."""
    found, buffer = [], memoryview(bytearray(_BUFFER_BYTES))
    for first in range(0, len(ranges), _OPEN_FILES):
        with ExitStack() as stack:
            opened = []
            try:
                for path, start, size_bytes in ranges[first : first + _OPEN_FILES]:
                    stream = stack.enter_context(open(path, "rb", buffering=0))  # noqa: PTH123
                    read_soon(stream, start, size_bytes)
                    opened.append((path, stream, start, size_bytes))
                for path, stream, start, size_bytes in opened:  # noqa: B007
                    found.append(_hashed(stream, start, size_bytes, buffer))
            except OSError as error:
                raise InputError(f"{printable_uri(path)}: cannot be read: {error.strerror}.") from None
    return found


def _hashed(stream: FileIO, start: int, left: int, buffer: memoryview) -> str:
    content = xxhash.xxh3_64()
    stream.seek(start)
    while left and (count := stream.readinto(buffer[:left])):
        content.update(buffer[:count])
        left -= count
    return content.hexdigest()
