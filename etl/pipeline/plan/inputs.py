"""The stored list of a segment's source files, and telling from it whether a file has changed.

A program can write new content and keep a local file's size and modification time, as `cp -p`, `rsync -t` and `tar`
do. It cannot keep the ctime. That also changes with a copy or a `chmod`, so a checksum of the content then decides.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import xxhash

from etl.errors import InputError
from etl.pipeline.cluster.executor import Executor
from etl.progress import Progress
from etl.sources.source_file import SourceFile, with_sidecars
from etl.storage.store import checksum

FileEntry = dict[str, Any]
Checksums = Mapping[str, str]
"""By URI."""

# A large file is hashed in ranges, so that all workers take part. Stored checksums depend on this size.
_RANGE_BYTES = 64 << 20
_BUFFER_BYTES = 1 << 20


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
    ranges = [(file, start) for file in local for start in range(0, max(file.size_bytes, 1), _RANGE_BYTES)]
    tasks = [partial(_range_checksum, file, start) for file, start in ranges]
    sizes = [min(file.size_bytes - start, _RANGE_BYTES) for file, start in ranges]
    if sum(sizes) <= _RANGE_BYTES:
        results = [task() for task in tasks]
    else:
        results = executor.run_batched("checksum the source", tasks, sizes, progress)
    parts: dict[str, str] = {}
    for (file, _), result in zip(ranges, results, strict=True):
        parts[file.uri] = parts.get(file.uri, "") + result
    return {uri: checksum(joined.encode()) for uri, joined in parts.items()}


def _range_checksum(file: SourceFile, start: int) -> str:
    content, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(file.size_bytes, _BUFFER_BYTES)))
    try:
        with open(file.uri, "rb", buffering=0) as stream:  # noqa: PTH123
            left = min(file.size_bytes - stream.seek(start), _RANGE_BYTES)
            while left and (count := stream.readinto(buffer[:left])):
                content.update(buffer[:count])
                left -= count
    except OSError as error:
        raise InputError(f"{file}: cannot be read: {error.strerror}.") from None
    return content.hexdigest()
