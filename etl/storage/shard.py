"""A shard file: an Arrow IPC file whose footer lists each block's range and checksum."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from etl.errors import DatasetError
from etl.storage.codecs import lengths_of
from etl.storage.draft import Draft
from etl.storage.manifest import Lengths, Shard, Span
from etl.storage.store import Store, checksum

INDEX_KEY = "etl.blocks"
# Room for `[offset,size,"checksum"],` with 13 digits for each number.
_INDEX_ENTRY_BYTES = 50
_REQUEST_BYTES = 8 << 20


def write_shard(
    store: Store,
    blocks: Iterable[pa.RecordBatch],
    *,
    schema: pa.Schema,
    split: str,
    bucket: int,
    number: int,
    rows: int,
    block_rows: int,
    ragged: Sequence[str] = (),
    buffer_bytes: int = 4 << 20,
) -> Shard:
    """Stream `rows` rows, given in blocks of `block_rows`, into one shard. `ragged` names the columns to measure."""
    # pyarrow wants the footer's metadata before the first block, so it gets a placeholder that is overwritten below.
    placeholder = b"#" * (2 + _INDEX_ENTRY_BYTES * -(-rows // block_rows))
    spans = []
    lengths: dict[str, list[np.ndarray]] = {name: [] for name in ragged}
    written = 0
    with store.draft(f"shards/{split}", buffer_bytes) as draft:
        sink = _Sink(draft)
        with pa.ipc.new_file(pa.PythonFile(sink, "w"), schema, metadata={INDEX_KEY: placeholder}) as writer:
            # The magic and the schema go out with the first block.
            sink.skip_bytes = 8 + schema.serialize().size
            for block in blocks:
                if block.num_rows != min(block_rows, rows - written):
                    raise RuntimeError(f"a block of {block.num_rows} rows after {written} of {rows}")
                start = draft.size_bytes + sink.skip_bytes
                sink.block_hash.reset()
                writer.write_batch(block)
                spans.append([start, draft.size_bytes - start, sink.block_hash.hexdigest()])
                written += block.num_rows
                for name, parts in lengths.items():
                    parts.append(lengths_of(block.column(name)))
            sink.held = bytearray()
        if written != rows:
            raise RuntimeError(f"a shard of {rows} rows got {written}")
        footer, sink.held = sink.held, None
        index = json.dumps(spans, separators=(",", ":")).encode().ljust(len(placeholder))
        at = footer.index(placeholder)
        footer[at : at + len(index)] = index
        span = Span(offset=draft.size_bytes + at, size_bytes=len(index), checksum=checksum(index))
        sink.write(footer)
        digest = draft.checksum
        path = f"shards/{split}/{bucket:03}-{number:06}-{digest}.arrow"
        draft.publish(path)
    return Shard(
        path=path,
        size_bytes=draft.size_bytes,
        checksum=digest,
        split=split,
        bucket=bucket,
        rows=rows,
        block_rows=block_rows,
        index=span,
        lengths={name: _measure(np.concatenate(parts)) for name, parts in lengths.items()},
    )


def read_blocks(
    store: Store,
    shard: Shard,
    schema: pa.Schema,
    numbers: Iterable[int] | None = None,
    request_bytes: int = _REQUEST_BYTES,
) -> Iterator[pa.RecordBatch]:
    """Yield the blocks with the given `numbers`, in that order. A missing or damaged file is a `DatasetError`.

    Without `numbers`, yield every block, and then check the whole file against the manifest's checksum.
    """
    place, index = store.place(shard.path), shard.index
    whole = numbers is None
    digest, position = xxhash.xxh3_64(), 0
    try:
        # One request serves the footer and the blocks of a small file.
        content = memoryview(store.read(shard.path)) if whole and shard.size_bytes <= _REQUEST_BYTES else None

        def read(start: int, end: int) -> memoryview:
            return memoryview(store.read(shard.path, start, end)) if content is None else content[start:end]

        spans = parse_index(read(index.offset, index.offset + index.size_bytes), shard, place)
        for request in _requests(spans, range(len(spans)) if numbers is None else numbers, request_bytes):
            start = position if whole else spans[request[0]].offset
            position = spans[request[-1]].offset + spans[request[-1]].size_bytes
            data = read(start, position)
            if whole:
                digest.update(data)
            for number in request:
                span = spans[number]
                yield parse_block(data[span.offset - start :][: span.size_bytes], shard, number, span, schema, place)
        if whole:
            digest.update(read(position, shard.size_bytes))
            if digest.hexdigest() != shard.checksum:
                raise DatasetError(f"{place}: the file is damaged (its checksum differs from the manifest's).")
    except FileNotFoundError:
        raise DatasetError(f"{place}: the file is missing.") from None


def _requests(spans: Sequence[Span], numbers: Iterable[int], request_bytes: int) -> Iterator[list[int]]:
    """Group consecutive block numbers, up to `request_bytes` a group."""
    request: list[int] = []
    for number in numbers:
        end = spans[number].offset + spans[number].size_bytes
        if request and (number != request[-1] + 1 or end - spans[request[0]].offset > request_bytes):
            yield request
            request = []
        request.append(number)
    if request:
        yield request


def parse_index(data: Any, shard: Shard, place: str) -> list[Span]:
    """Verify the bytes at `shard.index`, and return the range of each block."""
    if checksum(data) != shard.index.checksum:
        raise DatasetError(f"{place}: the footer is damaged or cut off (its checksum differs from the manifest's).")
    entries = json.loads(bytes(data))
    if len(entries) != shard.blocks:
        raise DatasetError(f"{place}: the footer lists {len(entries)} blocks and the manifest {shard.blocks}.")
    return [Span(offset=offset, size_bytes=size, checksum=digest) for offset, size, digest in entries]


def parse_block(data: Any, shard: Shard, number: int, span: Span, schema: pa.Schema, place: str) -> pa.RecordBatch:
    """Verify the bytes at `span`, and return block `number` as a view of them."""
    if checksum(data) != span.checksum:
        raise DatasetError(f"{place}: block {number} is damaged or cut off (its checksum differs from the footer's).")
    return view_block(pa.py_buffer(data), shard, number, schema, place)


def view_block(data: pa.Buffer, shard: Shard, number: int, schema: pa.Schema, place: str) -> pa.RecordBatch:
    """Return block `number` as a view of bytes that are verified already."""
    block = pa.ipc.read_record_batch(data, schema)
    expected = min(shard.block_rows, shard.rows - number * shard.block_rows)
    if block.num_rows != expected:
        raise DatasetError(f"{place}: block {number} has {block.num_rows} rows and the manifest says {expected}.")
    return block


class _Sink:
    """Hashes what pyarrow writes on its way to the draft, or holds it back while `held` is set."""

    closed = False

    def __init__(self, draft: Draft) -> None:
        self.block_hash = xxhash.xxh3_64()
        self.skip_bytes = 0
        self.held: bytearray | None = None
        self._draft = draft

    def write(self, data: Any) -> None:
        view = memoryview(data)
        if self.held is not None:
            self.held += view
            return
        self.block_hash.update(view[self.skip_bytes :])
        self.skip_bytes = max(0, self.skip_bytes - len(view))
        self._draft.write(view)


def _measure(lengths: np.ndarray) -> Lengths:
    return Lengths(min=int(lengths.min()), max=int(lengths.max()), total=int(lengths.sum(dtype=np.int64)))
