"""`etl.init`, `etl.plan`, `etl.build`, `etl.export` and `etl.clean`.

Each imports its work on use, so that a trainer which only reads loads neither Dask nor a compiler.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from etl.pipeline.result import BuildResult, CleanResult, PlanResult
from etl.progress import Progress

if TYPE_CHECKING:
    from distributed import Client

    from etl.dataset import Dataset
    from etl.exports.result import ExportResult
    from etl.report.summary import Report
    from etl.scaffold.draft import InitResult


def build(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    source: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    stream: bool = False,
    allow_shrink: bool = False,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> BuildResult:
    """Bring the dataset that a spec describes up to date, doing only the work that is missing.

    `spec` is a YAML file or a dict; `source` and `output` replace its paths. The build runs on a local Dask cluster
    of `workers` processes that take `memory` in all, or on the cluster of `scheduler`, `client` or the spec.
    `limit` builds a sample of so many records, and `stream` commits segment after segment for `follow=True`.
    `allow_shrink` publishes a version that has lost over half of the last one's records.
    Raises `etl.InputError` for a fault in the spec or the data, and then publishes nothing.
    """
    from etl.pipeline.build import run_build
    from etl.pipeline.cluster.executor import Executor
    from etl.spec.load import load_spec

    loaded = load_spec(spec, source=source, output=output)
    with Executor(
        workers=workers, memory=memory, scheduler=scheduler, client=client, named=loaded.spec.cluster
    ) as executor:
        return run_build(loaded, executor, progress, limit=limit, stream=stream, allow_shrink=allow_shrink)


def plan(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    source: str | os.PathLike[str] | None = None,
    output: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    stream: bool = False,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> PlanResult:
    """What `build` with these arguments would read, keep and rebuild, and why. It writes nothing."""
    from etl.pipeline.cluster.executor import Executor
    from etl.pipeline.explain import explain
    from etl.pipeline.plan.plan import make_plan
    from etl.spec.load import load_spec

    loaded = load_spec(spec, source=source, output=output)
    with Executor(
        workers=workers, memory=memory, scheduler=scheduler, client=client, named=loaded.spec.cluster
    ) as cluster:
        return explain(make_plan(loaded, cluster, progress or Progress(), limit=limit, stream=stream))


def init(
    path: str | os.PathLike[str],
    spec: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    tokenizer: str | None = None,
) -> "InitResult":
    """Look at a sample of the data, and write a commented spec that builds. An existing file is never overwritten.

    `target` is the column to predict, and `tokenizer` the one for text and conversations.
    """
    from etl.scaffold.init import write_spec

    return write_spec(path, spec, target, tokenizer)


def clean(
    uri: str | os.PathLike[str],
    *,
    keep: int = 3,
    grace: str | float = "24h",
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> CleanResult:
    """Remove all but the newest `keep` complete versions, the files that only those needed, and abandoned staging.

    Nothing goes that was written, or that was still the newest version, within `grace`: seconds, or text such as `2d`.
    """
    from etl.pipeline.clean import clean as clean_store
    from etl.storage.store import Store

    return clean_store(Store(uri, storage_options), keep, grace, dry_run=dry_run)


def export(
    uri: "str | os.PathLike[str] | Dataset",
    destination: str | os.PathLike[str],
    to: str,
    *,
    version: int | None = None,
    splits: Sequence[str] | None = None,
    file_size: int | str = "256MiB",
    world_size: int = 1,
    audio_format: str = "flac",
    spread: bool = False,
    audio: str | None = None,
    text: str | None = None,
    max_seconds: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    scheduler: str | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> "ExportResult":
    """Write a dataset as `parquet`, `webdataset` or `nemo`, with a folder for each split. See docs/export.md.

    `storage_options` reach the dataset, and `destination_options` the destination. It runs where `build` would.
    Raises `etl.InputError` if the data does not fit the format. An export that fails leaves nothing.
    """
    from etl.exports.options import ExportOptions, opened
    from etl.exports.run import run_export
    from etl.pipeline.cluster.executor import Executor
    from etl.storage.store import Store

    data = opened(uri, storage_options, version)
    options = ExportOptions.checked(
        data,
        to=to,
        splits=splits,
        file_size=file_size,
        world_size=world_size,
        audio_format=audio_format,
        spread=spread,
        audio=audio,
        text=text,
        max_seconds=max_seconds,
    )
    with Executor(workers=workers, memory=memory, scheduler=scheduler, client=client) as cluster:
        return run_export(data, Store(destination, destination_options), options, cluster, progress or Progress())


def write_report(
    uri: str | os.PathLike[str],
    file: str | os.PathLike[str] | None = None,
    *,
    version: int | None = None,
    samples: int = 6,
    storage_options: Mapping[str, Any] | None = None,
) -> "Report":
    """Write one HTML page about a dataset, with so many `samples` of its rows, and return the page's figures.

    `file` is `NAME-report.html` in the working folder by default.
    """
    from etl.dataset import Dataset
    from etl.report.page import write_page

    return write_page(Dataset(uri, version, storage_options=storage_options), file, samples)
