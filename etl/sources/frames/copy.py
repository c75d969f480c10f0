"""Copy a frame, or take a sample of it. Dask's workers each write the partitions that they compute."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from etl.errors import InputError
from etl.sources.copied.content import Digest
from etl.sources.copied.format import Copied
from etl.sources.copied.pieces import FOLDER, thinned, write_pieces
from etl.sources.frames.batches import batches_of, library_of
from etl.sources.schema import becomes_text, widen
from etl.storage.copies import CopiedRows, Piece
from etl.storage.records import schema_to_text
from etl.storage.store import Store


class _Partition(NamedTuple):
    schema: pa.Schema
    digest: Digest
    pieces: Sequence[Piece]
    sample: Sequence[pa.RecordBatch]


def copy_frame(frame: Any, name: str, store: Store | None, scheduler: Callable[[], Any] = lambda: None) -> Copied:
    """Without a `store`, only a sample is kept. `scheduler` gives the one that computes a Dask frame."""
    partitions = _computed(frame, store, scheduler) if library_of(frame) == "dask" else (_copied(frame, store, 1),)
    digest, pieces = Digest(), tuple(piece for partition in partitions for piece in partition.pieces)
    for partition in partitions:
        digest.add(partition.digest)
    if store and not {piece.path for piece in pieces} <= set(store.files(FOLDER)):
        raise InputError("the frame's workers do not share the output folder. Give a bucket, or a shared folder.")
    schemas = [part.schema for part in partitions if part.digest.rows] or [partitions[0].schema]
    columns = schema_to_text(_unified(schemas))
    rows = CopiedRows(
        name=name, rows=digest.rows, digest=digest.value, size_bytes=digest.size_bytes, columns=columns, pieces=pieces
    )
    return Copied(rows, None if store else [batch for partition in partitions for batch in partition.sample])


def _computed(frame: Any, store: Store | None, scheduler: Callable[[], Any]) -> Sequence[_Partition]:
    import dask

    settings = {
        "scheduler": scheduler() or dask.config.get("scheduler", None),
        # Unless a client is the default one, Dask would shuffle through a disk that other machines do not see.
        "dataframe.shuffle.method": dask.config.get("dataframe.shuffle.method", None) or "tasks",
    }
    with dask.config.set(settings):
        copied = dask.delayed(_copied, pure=False)
        return dask.compute(*(copied(part, store, 1 / frame.npartitions) for part in frame.to_delayed()))


def _copied(frame: Any, store: Store | None, share: float) -> _Partition:
    digest = Digest()
    batches = digest.passed(batches_of(frame))
    if (first := next(batches, None)) is None:
        raise InputError("the frame has no rows.")
    rest = chain([first], batches)
    pieces, sample = (write_pieces(rest, store), []) if store else ((), thinned(rest, share))
    return _Partition(first.schema, digest, pieces, sample)


def _unified(schemas: Sequence[pa.Schema]) -> pa.Schema:
    types: dict[str, pa.DataType] = {}
    for field in (field for schema in dict.fromkeys(schemas) for field in schema):
        before, now = types.get(field.name, field.type), field.type
        is_text = becomes_text(before, now) or becomes_text(now, before)
        if (wider := pa.string() if is_text else now if now == before else widen(before, now)) is None:
            raise InputError(f"column `{field.name}` holds {before} in one partition and {now} in another.")
        types[field.name] = wider
    return pa.schema(types)
