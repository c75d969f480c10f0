"""Run an export: check that the data fits the format, divide it into files, write them as tasks, and publish."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from etl.dataset import Dataset
from etl.errors import InputError
from etl.exports.destination import CLAIM, Destination
from etl.exports.formats.base import Format
from etl.exports.formats.megatron import Megatron
from etl.exports.formats.nemo import Nemo
from etl.exports.formats.parquet import Parquet
from etl.exports.formats.webdataset import WebDataset
from etl.exports.options import ExportOptions
from etl.exports.parts import Part, RowRange, cut, read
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
    "megatron": Megatron,
}
_SAMPLE_ROWS = 2048


def run_export(
    data: Dataset, store: Store, options: ExportOptions, executor: Executor, progress: Progress
) -> ExportResult:
    if _resolved(store).startswith(_resolved(data.store)):
        raise InputError(f"{store}: this is within the dataset's own folder. Choose a destination outside it.")
    exporter, splits = _FORMATS[options.to](data, options), options.splits or ()
    shards = [shard for shard in all_shards(data.store, data.manifest) if shard.split in splits]
    fit = data.manifest.fit
    identity = [options.fingerprint(), fit and fit.checksum, [shard.path for shard in shards], *exporter.identity()]
    destination = Destination(store, _digest(identity))
    if finished := destination.finished():
        return finished.model_copy(update={"written": False, "destination": str(store)})

    parts = exporter.parts(data, splits) or _parts(data, exporter, shards, options)
    if options.to != "megatron" and any(source.weight for source in data.manifest.sources.values()):
        exporter.notes.append("The export has each row once. The sources' weights apply only in the loader.")
    joined, settings = exporter.joined(parts), exporter.settings(parts, store)
    texts = settings | exporter.descriptions(parts)
    staging = destination.claim(_digest([(part.folder, part.rows) for part in parts]))
    try:
        executor.require(partial(reaches_dataset, data.store, shards[0]))
        executor.require(partial(reaches_output, destination.work, CLAIM, STAGING))
        tasks = [partial(write_part, exporter, data.store, data.manifest.shard_schema, staging, part) for part in parts]
        written = executor.run("export", tasks, progress, [part.rows for part in parts], "rows")
        files = {path: size for part in written for path, size in part.files.items()}
        joins = [partial(join, staging, path, [(source, files[source]) for source in joined[path]]) for path in joined]
        files |= zip(joined, executor.run("export: manifests", joins, progress), strict=True)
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
            notes=tuple(exporter.notes),
        )
        destination.publish(staging, result, files)
    except BaseException:
        executor.stop_tasks()
        destination.withdraw([*(path for part in parts for path in exporter.files(part)), *joined, *texts])
        raise
    return result


def _resolved(store: Store) -> str:
    return f"{os.path.realpath(store.root) if store.is_local else store.root}/"


def _parts(data: Dataset, exporter: Format, shards: Sequence[Shard], options: ExportOptions) -> list[Part]:
    stored_bytes = parse_size(options.file_size) / _growth(data, exporter, shards)
    parts = []
    for split in options.splits or ():
        if in_split := [shard for shard in shards if shard.split == split]:
            parts += cut(exporter.groups(split, in_split), stored_bytes, options.world_size)
    return parts


class _Counter:
    size_bytes = 0

    def write(self, data: Any) -> None:
        self.size_bytes += len(data)


def _growth(data: Dataset, exporter: Format, shards: Sequence[Shard]) -> float:
    """Estimate the exported bytes for each stored byte, from a few rows."""
    shard = max(shards, key=lambda shard: shard.size_bytes)
    part = Part("", 0, 0, (RowRange(shard, 0, min(shard.rows, shard.block_rows, _SAMPLE_ROWS)),))
    [block], counter = read(data.store, data.manifest.shard_schema, part.ranges), _Counter()
    exporter.write(part, [block], [counter] * len(exporter.files(part)))
    return counter.size_bytes / max(1, block.nbytes)


def _totals(split: str, parts: Sequence[Part], written: Sequence[Written], files: Mapping[str, int]) -> ExportedSplit:
    sizes = [size for path, size in files.items() if path.startswith(f"{split}/")]
    rows = sum(result.rows for part, result in zip(parts, written, strict=True) if part.split == split)
    return ExportedSplit(rows=rows, files=len(sizes), size_bytes=sum(sizes))


def _digest(content: Any) -> str:
    return checksum(json.dumps(content).encode())
