"""`etl.build` and the other functions that the commands call.

Each function imports its work when called, so a trainer that only reads loads neither Dask nor a compiler.
"""

import os
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from etl.dataset import Dataset
from etl.exports.options import FILE_OPTIONS, ExportOptions, open_dataset
from etl.pipeline.result import BuildResult, CleanResult, CompactResult, PlanResult
from etl.progress import Progress
from etl.reader.arguments import Count, checked
from etl.spec.run_options import CLUSTER_OPTIONS, CallOptions, RunOptions
from etl.storage import pins
from etl.storage.store import Store

if TYPE_CHECKING:
    from distributed import Client

    from etl.exports.result import ExportResult
    from etl.report.summary import Report
    from etl.scaffold.draft import InitResult
    from etl.spec.load import LoadedSpec

GRACE = "7d"


@RunOptions.as_keywords()
def build(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    client: "Client | None" = None,
    progress: Progress | None = None,
    **options: Any,
) -> BuildResult:
    """Bring the dataset that a spec describes up to date, doing only the work that is missing.

    `spec` is a YAML file or a dict; `source` and `output` replace its paths. A source may be a pandas, Polars or Dask
    DataFrame, an Arrow table or reader, or a Hugging Face dataset. The build runs on a local Dask cluster
    of `workers` processes that take `memory` in all, or on the cluster of `scheduler`, `client` or the spec.
    `limit` builds a sample of that many records, and `stream` commits segment after segment for `follow=True`.
    `allow_shrink` publishes a version that has lost over half of the last one's records.
    Raises `etl.InputError` for an error in the spec or the data, and then publishes nothing.
    """
    from etl.pipeline.build import run_build
    from etl.pipeline.cluster.dask_executor import open_executor

    run, loaded = _loaded(spec, options)
    with open_executor(run, client, loaded.spec.cluster) as executor:
        return run_build(loaded, executor, progress, limit=run.limit, stream=run.stream, allow_shrink=run.allow_shrink)


@RunOptions.as_keywords()
def plan(
    spec: str | os.PathLike[str] | Mapping[str, Any],
    *,
    client: "Client | None" = None,
    progress: Progress | None = None,
    **options: Any,
) -> PlanResult:
    """Say what `build` with these arguments would read, keep and rebuild, and why. Writes nothing."""
    from etl.pipeline.cluster.dask_executor import open_executor
    from etl.pipeline.copies import copied_sources
    from etl.pipeline.explain import explain
    from etl.pipeline.plan.plan import make_plan

    run, loaded = _loaded(spec, options)
    progress = progress or Progress()
    with (
        open_executor(run, client, loaded.spec.cluster) as executor,
        copied_sources(loaded, executor, progress, sampled=True, limit=run.limit) as copier,
    ):
        planned = partial(make_plan, loaded, executor, progress, limit=run.limit, stream=run.stream)
        result = copier.retried(lambda: explain(planned(), executor))
        return result if result.up_to_date else result.model_copy(update={"notes": (*result.notes, *copier.notes)})


def _loaded(spec: Any, options: dict[str, Any]) -> "tuple[RunOptions, LoadedSpec]":
    from etl.spec.given import frames_in
    from etl.spec.load import load_spec

    frame = options.pop("source") if frames_in(options.get("source")) else None
    run = RunOptions.checked(**options)
    return run, load_spec(spec, source=run.source if frame is None else frame, output=run.output)


def init(
    path: str | os.PathLike[str] | Any,
    spec: str | os.PathLike[str] | None = None,
    *,
    target: str | None = None,
    tokenizer: str | None = None,
    language: str | None = None,
    sql: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> "InitResult":
    """Look at a sample of the data, and write a commented spec that builds. An existing file is never overwritten.

    `target` is the column to predict, and `tokenizer` the model to train. `language` is what is spoken, for Whisper, or
    the codes of a text and of its translation with a comma between, for mBART and NLLB.
    `path` may be a frame, or with the query `sql`, a database's `connection`.
    `storage_options` reach the data and go into the spec, so give each secret in them as `${NAME}`.
    """
    from etl.scaffold.init import write_spec

    return write_spec(path, spec, target, tokenizer, language, sql, storage_options)


@RunOptions.as_keywords(*CLUSTER_OPTIONS)
def compact(
    dataset: str | os.PathLike[str] | Mapping[str, Any],
    *,
    storage_options: Mapping[str, Any] | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
    **options: Any,
) -> CompactResult:
    """Merge a dataset's segments, up to `segment_size`, into a new version with the same rows, splits and ids.

    `dataset` is its folder, or a spec, which also gives the `segment_size`, storage options and cluster.
    The source is not read. With nothing to merge, nothing is written.
    """
    from etl.pipeline.cluster.dask_executor import open_executor
    from etl.pipeline.compact.command import run_compact
    from etl.spec.load import load_spec, names_spec
    from etl.spec.output import merged

    run = RunOptions.checked(**{name: options.pop(name, None) for name in CLUSTER_OPTIONS})
    CallOptions.checked(**options)
    if isinstance(dataset, Mapping) or names_spec(dataset):
        spec = load_spec(dataset).spec
        store, size, cluster = (
            Store(spec.output, merged(spec.storage_options, storage_options or {})),
            spec.segment_size,
            spec.cluster,
        )
    else:
        store, size, cluster = Store(dataset, storage_options), None, None
    with open_executor(run, client, cluster) as executor:
        return run_compact(store, size, executor, progress or Progress())


def clean(
    uri: str | os.PathLike[str],
    *,
    keep: int = 3,
    grace: str | float = GRACE,
    dry_run: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> CleanResult:
    """Remove all but the newest `keep` complete versions, the files that only those needed, and abandoned staging.

    Whatever was written, or was still the newest version, within `grace` is kept. That is seconds, or text like `2d`.
    So is every pinned version.
    """
    from etl.pipeline.clean import clean as clean_store

    return clean_store(Store(uri, storage_options), keep, grace, dry_run=dry_run)


def pin(
    uri: str | os.PathLike[str],
    version: int | None = None,
    *,
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> pins.PinResult:
    """Keep a version, by default the newest, from `clean` until it is unpinned. A `name` that is in use moves to it."""
    return pins.pin(Store(uri, storage_options), checked("--version", version, Count | None), name)


def unpin(
    uri: str | os.PathLike[str],
    version: int | None = None,
    *,
    name: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> pins.PinResult:
    """Remove the pin called `name`, or all pins of `version`. With neither, remove the dataset's only pin."""
    return pins.unpin(Store(uri, storage_options), checked("--version", version, Count | None), name)


@ExportOptions.as_keywords("splits", *FILE_OPTIONS)
@RunOptions.as_keywords(*CLUSTER_OPTIONS)
def export(
    uri: str | os.PathLike[str] | Dataset,
    destination: str | os.PathLike[str],
    to: str,
    *,
    version: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    destination_options: Mapping[str, Any] | None = None,
    client: "Client | None" = None,
    progress: Progress | None = None,
    **options: Any,
) -> "ExportResult":
    """Write a dataset as `parquet`, `webdataset`, `nemo` or `megatron`. See docs/export.md.

    `storage_options` reach the dataset, and `destination_options` the destination. The cluster is chosen as in `build`.
    Raises `etl.InputError` if the data does not fit the format. An export that fails leaves nothing.
    """
    from etl.exports.run import run_export
    from etl.pipeline.cluster.dask_executor import open_executor

    run = RunOptions.checked(**{name: options.pop(name, None) for name in CLUSTER_OPTIONS})
    data = open_dataset(uri, storage_options, version)
    wanted = ExportOptions.checked(to=to, **options).for_dataset(data)
    with open_executor(run, client) as executor:
        return run_export(data, Store(destination, destination_options), wanted, executor, progress or Progress())


def write_report(
    uri: str | os.PathLike[str],
    file: str | os.PathLike[str] | None = None,
    *,
    version: int | None = None,
    samples: int = 6,
    storage_options: Mapping[str, Any] | None = None,
) -> "Report":
    """Write one HTML page about a dataset, with `samples` of its rows shown whole, and return the page's figures.

    `file` is `NAME-report.html` in the working folder by default.
    """
    from etl.report.page import write_page

    return write_page(Dataset(uri, version, storage_options=storage_options), file, samples)
