"""Checkpoints: finished work saves its result in the staging folder, so that a rerun can skip it.

A checkpoint's name is a digest of all that the work depends on. One from an earlier attempt is used only if the files
that it names are intact.
"""

import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

import xxhash
from pydantic import BaseModel, TypeAdapter

from etl.pipeline.context import BuildContext
from etl.sources.source_file import SourceFile, with_sidecars
from etl.sources.units import Unit
from etl.storage.records import FileRef
from etl.storage.store import checksum

T = TypeVar("T")

FOLDER = "checkpoints"
_READ_BYTES = 4 << 20


def digest(*parts: Any) -> str:
    return checksum(json.dumps(parts, default=str).encode())


def stamp_of(file: SourceFile) -> str:
    """A digest that changes whenever the file does."""
    parts = [(str(part), part.size_bytes, part.stamp, part.ctime_ns) for part in with_sidecars([file])]
    return digest(parts, file.recipe) if file.recipe else digest(parts)


def unit_digest(unit: Unit) -> str:
    ranges = [
        [
            [
                (str(file), file.name, file.split, file.size_bytes, file.stamp + file.recipe, file.ctime_ns)
                for file in (file_range.file, *file_range.file.sidecars)
            ],
            [
                file_range.number,
                file_range.skip,
                file_range.take,
                *((part.start, part.stop) for part in file_range.parts),
            ],
        ]
        for file_range in unit.ranges
    ]
    return digest(ranges, unit.share, unit.shares)


def units_digest(units: Sequence[Unit]) -> str:
    return digest(*map(unit_digest, units))


def save(context: BuildContext, name: str, kind: type[T], value: T) -> T:
    data = context.attempt.encode() + b"\n" + _adapter(kind).dump_json(value)  # type: ignore[arg-type]
    context.staging.write(f"{FOLDER}/{name}", data, durable=False)
    return value


def load(context: BuildContext, name: str, kind: type[T]) -> T | None:
    try:
        attempt, _, data = context.staging.read(f"{FOLDER}/{name}").partition(b"\n")
        value = _adapter(kind).validate_json(data)  # type: ignore[arg-type]
    except (FileNotFoundError, ValueError):  # a power cut can leave half a checkpoint
        return None
    if attempt == context.attempt.encode():
        return value
    with ThreadPoolExecutor(2 if context.store.is_local else 16) as pool:
        return value if all(pool.map(lambda ref: _is_intact(context, ref), list(files_in(value)))) else None


def computed(context: BuildContext, name: str, kind: type[T], compute: Callable[[], T]) -> T:
    """The result of `compute`, or that which an earlier attempt saved under this name."""
    known = load(context, name, kind) if context.resumed else None
    return save(context, name, kind, compute()) if known is None else known


def files_in(value: Any) -> Iterator[FileRef]:
    if isinstance(value, FileRef):
        yield value
    elif isinstance(value, BaseModel) or dataclasses.is_dataclass(value):
        yield from files_in(vars(value))
    elif isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from files_in(inner)


@cache
def _adapter(kind: type[T]) -> TypeAdapter[T]:
    return TypeAdapter(kind)


def _is_intact(context: BuildContext, ref: FileRef) -> bool:
    """An object in a bucket is whole. Staged files on a disk are not synced, so a power cut can leave holes in them."""
    store, content = context.store_for(ref.path), xxhash.xxh3_64()
    try:
        if store.size(ref.path) != ref.size_bytes:
            return False
        for start in range(0, ref.size_bytes * store.is_local, _READ_BYTES):
            content.update(store.read(ref.path, start, start + _READ_BYTES))
    except FileNotFoundError:
        return False
    return not store.is_local or content.hexdigest() == ref.checksum
