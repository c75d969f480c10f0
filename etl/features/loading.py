"""Encoders for which a small source value, such as a path, loads megabytes of data."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from etl.features.base import Encoder
from etl.features.ledger import Ledger
from etl.storage.codecs import FILE
from etl.storage.links import Link, Links


class Sized(Protocol):
    @property
    def size_bytes(self) -> int: ...


class RowFile(NamedTuple):
    """The file that a row holds or names, or its array of samples with their rate."""

    content: Link | pa.Buffer | tuple[pa.Array, int] | None
    part: tuple[object, ...] = ()
    """Tells apart the rows that take different parts of one file."""


T = TypeVar("T", bound=Sized)


class LoadingEncoder(Encoder, Generic[T]):
    """Splits `prepare` into `load` and `assemble`, so that a build can end a chunk once the loaded data fills it."""

    @property
    def file_inputs(self) -> list[str]:
        """The column of the files, and then any that choose a part of one."""
        return self.inputs.names[:1]

    @abstractmethod
    def files(self, columns: Mapping[str, pa.Array], links: Links) -> Iterator[RowFile]:
        """Each row's file, undecoded, from the columns of `file_inputs`."""

    @abstractmethod
    def load(self, rows: pa.RecordBatch, links: Links, *, filters: bool) -> Iterator[T]:
        """Lazily yield an item for each row. Files that rows name are opened through `links`."""

    @abstractmethod
    def assemble(self, items: Sequence[T], ledger: Ledger) -> pa.Array:
        """Build the prepared array from the items of consecutive rows."""

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        items = ledger.loaded.get(self.name)
        return self.assemble(list(self.load(rows, Links(), filters=ledger.filters)) if items is None else items, ledger)


def holds_files(kind: pa.DataType) -> bool:
    """Whether a column of this type holds paths, files' bytes, or Hugging Face's struct of both."""
    if not pa.types.is_struct(kind):
        return kind in (pa.string(), pa.binary(), pa.null())
    known = [field for field in kind if field.name in FILE.names]
    return bool(known) and all(field.type in (FILE.field(field.name).type, pa.null()) for field in known)


def file_fields(values: pa.Array) -> dict[str, pa.Array]:
    """A column of files as the fields of a struct, such as `path` and `bytes`."""
    if pa.types.is_struct(values.type):
        return dict(zip(values.type.names, values.flatten(), strict=True))
    return {"path" if values.type == pa.string() else "bytes": values}


def loaded_slices(
    encoders: Sequence[Encoder], rows: pa.RecordBatch, links: Links
) -> Iterator[tuple[int, int, Mapping[str, Sequence[Sized]]]]:
    """Yield the start, stop and loaded items by feature of each slice of `rows`. Slices depend only on the rows."""
    streams = {
        encoder.name: encoder.load(rows.select(encoder.inputs.names), links, filters=True)
        for encoder in encoders
        if isinstance(encoder, LoadingEncoder)
    }
    if not streams or not rows.num_rows:
        yield 0, rows.num_rows, {}
        return
    max_bytes = min(encoder.needs.chunk_bytes for encoder in encoders)
    stop = 0
    while (start := stop) < rows.num_rows:
        loaded: dict[str, list[Sized]] = {name: [] for name in streams}
        size_bytes = 0
        while stop < rows.num_rows and size_bytes < max_bytes:
            for name, stream in streams.items():
                loaded[name].append(item := next(stream))
                size_bytes += item.size_bytes
            stop += 1
        yield start, stop, loaded
