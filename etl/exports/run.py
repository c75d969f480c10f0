"""An export from start to end: check that the data fits, cut it into files, write them on Dask, and publish."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from etl.dataset import Dataset
from etl.errors import InputError
from etl.exports.destination import CLAIM, Destination
from etl.exports.formats.base import Format
from etl.exports.formats.nemo import Nemo
from etl.exports.formats.parquet import Parquet
from etl.exports.formats.webdataset import WebDataset
from etl.exports.options import ExportOptions
from etl.exports.parts import Part, Piece, cut, read
from etl.exports.result import ExportedSplit, ExportResult
from etl.exports.tasks import Written, join, reaches_dataset, write_part
from etl.options import parse_size
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.cluster.preflight import reaches_output
from etl.progress import Progress
from etl.storage.heartbeat import STAGING
from etl.storage.inventory import all_shards
from etl.storage.manifest import Shard
from etl.storage.store import Store, checksum

_FORMATS: dict[str, Callable[[Dataset, ExportOptions], Format]] = {
    "parquet": Parquet,
    "webdataset": WebDataset,
    "nemo": Nemo,
}
_SAMPLE_ROWS = 2048


def run_export(
    data: Dataset, store: Store, options: ExportOptions, cluster: Executor, progress: Progress
) -> ExportResult:
    if _resolved(store).startswith(_resolved(data.store)):
        raise InputError(f"{store}: this is within the dataset's own folder. Choose a destination outside it.")
    form, splits = _FORMATS[options.to](data, options), options.splits or ()
    shards = [shard for shard in all_shards(data.store, data.manifest) if shard.split in splits]
    fit = data.manifest.fit
    destination = Destination(
        store, _digest([options.fingerprint(), fit and fit.checksum, [own.path for own in shards]])
    )
    if finished := destination.finished():
        return finished.model_copy(update={"written": False, "destination": str(store)})

    parts = _parts(data, form, shards, options)
    joined, settings = form.joined(parts), form.settings(parts, store)
    texts = settings | form.descriptions(parts)
    staging = destination.claim(_digest([(part.folder, part.rows) for part in parts]))
    try:
        cluster.require(partial(reaches_dataset, data.store, shards[0]))
        cluster.require(partial(reaches_output, destination.work, CLAIM, STAGING))
        tasks = [partial(write_part, form, data.store, data.manifest.shard_schema, staging, part) for part in parts]
        written = cluster.run("export", tasks, progress, [part.rows for part in parts], "rows")
        files = {path: size for own in written for path, size in own.files.items()}
        joins = [partial(join, staging, path, [(own, files[own]) for own in joined[path]]) for path in joined]
        files |= zip(joined, cluster.run("export: manifests", joins, progress), strict=True)
        for path, text in texts.items():
            staging.write(path, text.encode())
            files[path] = len(text.encode())
        result = ExportResult(
            destination=str(store),
            to=options.to,
            uri=str(data.store),
            version=data.version,
            written=True,
            splits={split: _totals(split, parts, written, files) for split in splits},
            settings=next(iter(settings.values()), None),
            notes=tuple(form.notes),
        )
        destination.publish(staging, result, files)
    except BaseException:
        cluster.stop_tasks()
        destination.withdraw([*(path for part in parts for path in form.files(part)), *joined, *texts])
        raise
    return result


def _resolved(store: Store) -> str:
    return f"{os.path.realpath(store.root) if store.is_local else store.root}/"


def _parts(data: Dataset, form: Format, shards: Sequence[Shard], options: ExportOptions) -> list[Part]:
    stored_bytes = parse_size(options.file_size) / _growth(data, form, shards)
    parts = []
    for split in options.splits or ():
        if own := [shard for shard in shards if shard.split == split]:
            parts += cut(form.groups(split, own), stored_bytes, options.world_size)
    return parts


class _Counter:
    size_bytes = 0

    def write(self, data: Any) -> None:
        self.size_bytes += len(data)


def _growth(data: Dataset, form: Format, shards: Sequence[Shard]) -> float:
    """The bytes written for each that is stored, going by a few rows."""
    shard = max(shards, key=lambda own: own.size_bytes)
    part = Part("", 0, 0, (Piece(shard, 0, min(shard.rows, shard.block_rows, _SAMPLE_ROWS)),))
    [block], counter = read(data.store, data.manifest.shard_schema, part.pieces), _Counter()
    form.write(part, [block], [counter] * len(form.files(part)))
    return counter.size_bytes / max(1, block.nbytes)


def _totals(split: str, parts: Sequence[Part], written: Sequence[Written], files: Mapping[str, int]) -> ExportedSplit:
    sizes = [size for path, size in files.items() if path.startswith(f"{split}/")]
    rows = sum(own.rows for part, own in zip(parts, written, strict=True) if part.split == split)
    return ExportedSplit(rows=rows, files=len(sizes), size_bytes=sum(sizes))


def _digest(content: Any) -> str:
    return checksum(json.dumps(content).encode())
