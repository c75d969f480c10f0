"""`etl verify`: read every byte of a version, and check it against the manifest."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import xxhash

from etl.dataset import Dataset
from etl.errors import DatasetError
from etl.progress import Progress
from etl.storage.copies import copy_lists, pieces_of
from etl.storage.inventory import named_files
from etl.storage.manifest import Shard, shards_of
from etl.storage.records import FileRef, Record
from etl.storage.shard import read_blocks
from etl.storage.store import Store

_READ_BYTES = 8 << 20
_THREADS = 8


class Verdict(Record):
    uri: str
    version: int
    ok: bool
    files: int
    rows: int
    size_bytes: int
    problems: list[str]


def verify(data: Dataset, progress: Progress | None = None) -> Verdict:
    """Check every file of the version, and report all problems, not only the first."""
    store, manifest = data.store, data.manifest
    problems: list[str] = []
    refs = list(named_files(manifest))
    lists: list[Callable[[], Sequence[FileRef]]] = [partial(shards_of, store, segment) for segment in manifest.segments]
    lists += [partial(pieces_of, store, ref) for ref in copy_lists(manifest)]
    lists += [partial(manifest.duplicates.listed_files, store)] if manifest.duplicates else []
    for listing in [*lists, lambda: data.fitted_state.files()]:
        try:
            refs += listing()
        except DatasetError as error:
            problems.append(str(error))
    files = list({ref.path: ref for ref in refs}.values())
    size_bytes, done = sum(ref.size_bytes for ref in files), 0
    schema = manifest.shard_schema
    progress = progress or Progress()
    progress.begin("verify", size_bytes, "bytes")
    with ThreadPoolExecutor(_THREADS) as pool:
        for ref, problem in zip(files, pool.map(lambda ref: _problem(store, ref, schema), files), strict=True):
            # A list that could not be read has been reported already.
            if problem and not any(known.startswith(store.place(ref.path)) for known in problems):
                problems.append(problem)
            done += ref.size_bytes
            progress.advance(done)
    progress.end()

    rows = sum(ref.rows for ref in refs if isinstance(ref, Shard))
    accounts = manifest.accounts
    if not accounts.balanced:
        problems.append(f"{store}: the manifest's records read are not those kept, filtered and rejected.")
    if not problems and rows != accounts.stored:
        problems.append(f"{store}: the manifest's shards hold {rows:,} rows, but its accounts say {accounts.stored:,}.")
    return Verdict(
        uri=str(store),
        version=data.version,
        ok=not problems,
        files=len(files),
        rows=rows,
        size_bytes=size_bytes,
        problems=problems,
    )


def _problem(store: Store, ref: FileRef, schema: pa.Schema) -> str | None:
    place = store.place(ref.path)
    try:
        if (size_bytes := store.size(ref.path)) != ref.size_bytes:
            return f"{place}: the file has {size_bytes:,} bytes, and the manifest says {ref.size_bytes:,}."
        if isinstance(ref, Shard):
            for block in read_blocks(store, ref, schema):
                block.validate()
            return None
        digest = xxhash.xxh3_64()
        for start in range(0, size_bytes, _READ_BYTES):
            digest.update(store.read(ref.path, start, min(start + _READ_BYTES, size_bytes)))
    except FileNotFoundError:
        return f"{place}: the file is missing."
    except DatasetError as error:
        return str(error)
    except pa.ArrowException as error:
        return f"{place}: a block does not have the manifest's schema ({error})."
    if digest.hexdigest() != ref.checksum:
        return f"{place}: the file is damaged (its checksum differs from the manifest's)."
    return None
