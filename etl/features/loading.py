"""Features for which a few source bytes, such as a path, load megabytes."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

import pyarrow as pa

from etl.features.base import Encoder
from etl.features.ledger import Ledger
from etl.storage.links import Links


class Sized(Protocol):
    @property
    def size_bytes(self) -> int: ...


T = TypeVar("T", bound=Sized)


class LoadingEncoder(Encoder, Generic[T]):
    """Its `prepare` comes in two halves, so that a build can end a chunk as soon as what was loaded fills one."""

    @abstractmethod
    def load(self, rows: pa.RecordBatch, links: Links, *, filters: bool) -> Iterator[T]:
        """An item for each row, made only when it is asked for. Files that rows name are found through `links`."""

    @abstractmethod
    def assemble(self, items: Sequence[T], ledger: Ledger) -> pa.Array:
        """The prepared array of consecutive rows, from their items."""

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        items = ledger.loaded.get(self.name)
        return self.assemble(list(self.load(rows, Links(), filters=ledger.filters)) if items is None else items, ledger)


def loaded_slices(
    encoders: Sequence[Encoder], rows: pa.RecordBatch, links: Links
) -> Iterator[tuple[int, int, Mapping[str, Sequence[Sized]]]]:
    """The start and stop of each slice of the rows, with its items by feature. The cuts depend on the rows alone."""
    streams = {
        encoder.name: encoder.load(rows.select(encoder.inputs.names), links, filters=True)
        for encoder in encoders
        if isinstance(encoder, LoadingEncoder)
    }
    if not streams or not rows.num_rows:
        yield 0, rows.num_rows, {}
        return
    most_bytes = min(encoder.needs.chunk_bytes for encoder in encoders)
    stop = 0
    while (start := stop) < rows.num_rows:
        loaded: dict[str, list[Sized]] = {name: [] for name in streams}
        size_bytes = 0
        while stop < rows.num_rows and size_bytes < most_bytes:
            for name, stream in streams.items():
                loaded[name].append(item := next(stream))
                size_bytes += item.size_bytes
            stop += 1
        yield start, stop, loaded
