"""Load the files that rows name, and list their versions (`stamp`), so that the next build notices a change."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from etl.errors import StoreError
from etl.features.loading import LoadingEncoder, RowFile, loaded_slices
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.progress import Progress
from etl.rows.transforms import Columns
from etl.sources.linked import SourceLinks, one_of_each_place, with_versions
from etl.sources.source_file import SourceFile
from etl.sources.units import POSITION_BITS, Chunk, Unit
from etl.spec.model import Source, Spec
from etl.storage.arrays import from_values, to_arrow
from etl.storage.filesystems import protocol_of, without_secrets
from etl.storage.links import Links
from etl.storage.records import FileRef, get, put
from etl.storage.store import Store

# The driver checks up to this many lists itself, which is quicker than waiting for a cluster.
_LISTS_PER_TASK = 64
# The memory that a worker has for the chunk that is being decoded, beside a task's budget.
_CHUNK_BYTES = 64 << 20


class LinkedFiles:
    """Loads the files that one unit's rows name."""

    def __init__(self, context: BuildContext, unit: Unit) -> None:
        self._context, self._block = context, context.spec.block_of(unit.ranges[0].file.source)
        self._folders = {file_range.number: file_range.file.folder for file_range in unit.ranges}
        self._files = with_versions(file_range.file for file_range in unit.ranges)
        self._stamps: dict[str, str] = {}

    def slices(self, chunk: Chunk) -> Iterator[tuple[Chunk, Mapping[str, Sequence[object]]]]:
        """Yield parts of `chunk` with their loaded files, cut so that each part fits in memory."""
        links = self._links_from(chunk.origins)
        # Staged rows take up to half of a task's memory.
        links.decoding_bytes = self._context.task_bytes // 2 + _CHUNK_BYTES
        for start, stop, loaded in loaded_slices(self._context.encoders, chunk.rows, links):
            bad = [] if start else chunk.bad
            yield Chunk(chunk.rows.slice(start, stop - start), chunk.origins[start:stop], bad), loaded
        self._stamps |= links.stamps

    def compared(self, origins: np.ndarray, columns: Columns) -> Iterator[tuple[str, Iterator[RowFile]]]:
        """Each column whose files `dedup` compares, with those of these rows."""
        links, inputs = self._links_from(origins), dict(self._context.curation.files)
        for encoder in self._context.encoders:
            if isinstance(encoder, LoadingEncoder) and (names := inputs.get(encoder.name)):
                yield names[0], encoder.files({name: columns[name] for name in names}, links)
        self._stamps |= links.stamps

    def note_dropped(self, origins: np.ndarray, columns: Columns, kept: np.ndarray) -> None:
        """List the compared files of the rows that are not kept, since a change in one changes the duplicates."""
        names = {name for _, names in self._context.curation.files for name in names}
        for _, files in self.compared(origins[~kept], {name: columns[name].filter(to_arrow(~kept)) for name in names}):
            deque(files, maxlen=0)

    def _links_from(self, origins: np.ndarray) -> Links:
        return _links(self._block, self._files, lambda row: self._folders[int(origins[row]) >> POSITION_BITS])

    def close(self) -> tuple[FileRef, ...]:
        if not self._stamps:
            return ()
        # Bytes, since a file's name need not be UTF-8.
        uris = from_values([uri.encode(errors="surrogateescape") for uri in self._stamps], pa.binary())
        stamps = from_values(list(self._stamps.values()), pa.string())
        sink = pa.BufferOutputStream()
        pq.write_table(pa.Table.from_arrays([uris, stamps], ["uri", "stamp"]), sink, compression="zstd")
        return (put(self._context.pending, "inputs/linked", ".parquet", sink.getvalue(), durable=False),)


def links_unchanged(
    spec: Spec,
    store: Store,
    executor: Executor,
    progress: Progress,
    files: Sequence[SourceFile],
    source: str,
    refs: Sequence[FileRef],
) -> bool:
    near = one_of_each_place(file for file in files if file.source == source) if refs else []
    if len(refs) <= _LISTS_PER_TASK:
        return lists_unchanged(spec, source, store, refs, near)
    starts = range(0, len(refs), _LISTS_PER_TASK)
    tasks = [
        partial(lists_unchanged, spec, source, store, refs[start : start + _LISTS_PER_TASK], near) for start in starts
    ]
    return all(executor.run("plan: linked files", tasks, progress))


def lists_unchanged(spec: Spec, source: str, store: Store, refs: Sequence[FileRef], near: Sequence[SourceFile]) -> bool:
    """Whether every file in these lists is as it was, or still absent."""
    # The lists hold no secrets, so a server's login is taken from the spec, where it may be a new one.
    logins = {without_secrets(url): url for url in re.findall(r'https?://[^/"]+@[^/"]+', spec.model_dump_json())}

    def with_login(uri: str) -> str:
        server = "/".join(uri.split("/", 3)[:3])
        return logins.get(server, server) + uri[len(server) :]

    for ref in refs:
        listed = pq.ParquetFile(pa.BufferReader(get(store, ref))).read().to_pydict()
        uris = (with_login(uri.decode(errors="surrogateescape")) for uri in listed["uri"])
        try:
            pairs = zip(_links(spec.block_of(source), near).follow(uris, heads=False), listed["stamp"], strict=True)
            if any(link is None or not link.has_stamp(stamp) for link, stamp in pairs):
                return False
        except StoreError:
            # A signed address is listed without its signature. If the store itself fails, the build reports it.
            return False
    return True


def _links(block: Source, near: Sequence[SourceFile], folder_of: Callable[[int], str] | None = None) -> Links:
    protocols = (protocol_of(path) for paths in block.path.values() for path in paths)
    protocol = next((name for name in protocols if name != "file"), "file")
    return SourceLinks(folder_of, block.storage_options, protocol, near)
