"""An export's tasks. A task may run twice, and skips what an earlier attempt finished."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress

import pyarrow as pa

from etl.errors import DatasetError
from etl.exports.formats.base import Format
from etl.exports.parts import Part, read
from etl.pipeline.cluster.reporting import report
from etl.storage.manifest import Shard
from etl.storage.records import Record, load_json, validated
from etl.storage.store import Store

_COPY_BYTES = 8 << 20


class Written(Record):
    rows: int
    files: dict[str, int]
    """Each file's size in bytes."""


def write_part(exporter: Format, source: Store, schema: pa.Schema, staging: Store, part: Part) -> Written:
    paths = exporter.files(part)
    checkpoint = f"{paths[0]}.done"
    with suppress(FileNotFoundError, DatasetError):
        written = validated(Written, load_json(staging.read(checkpoint), checkpoint), checkpoint)
        if all(staging.size(path) == size for path, size in written.files.items()):
            return written
    with ExitStack() as stack:
        drafts = {path: stack.enter_context(staging.draft(path.rpartition("/")[0])) for path in paths}
        rows = exporter.write(part, _reported(read(source, schema, part.ranges)), list(drafts.values()))
        for path, draft in drafts.items():
            draft.publish(path)
    written = Written(rows=rows, files={path: draft.size_bytes for path, draft in drafts.items()})
    staging.write(checkpoint, written.model_dump_json().encode(), durable=False)
    return written


def join(staging: Store, path: str, sources: Sequence[tuple[str, int]]) -> int:
    """Concatenate `sources`, given with their sizes, into `path`. Returns its size."""
    with staging.draft(path.rpartition("/")[0]) as draft:
        for source, size_bytes in sources:
            for start in range(0, size_bytes, _COPY_BYTES):
                draft.write(staging.read(source, start, min(start + _COPY_BYTES, size_bytes)))
        draft.publish(path)
    return draft.size_bytes


def reaches_dataset(source: Store, shard: Shard) -> str | None:
    try:
        source.size(shard.path)
    except FileNotFoundError:
        return (
            f"does not find {source.place(shard.path)}. "
            "Keep the dataset in a bucket, or in a folder that is mounted at the same path everywhere."
        )
    return None


def _reported(blocks: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    for block in blocks:
        yield block
        report(len(block))
