"""`etl.build`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from etl.pipeline.result import BuildResult
from etl.progress import Progress

if TYPE_CHECKING:
    from distributed import Client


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
    client: "Client | None" = None,
    progress: Progress | None = None,
) -> BuildResult:
    """Build the dataset that a spec describes, unless its newest version is up to date.

    `spec` is a YAML file or a dict; `source` and `output` replace its paths. The build runs on a local Dask cluster
    of `workers` processes that take `memory` in all, or on the cluster of `scheduler`, `client` or the spec.
    `limit` builds a sample of so many records, and `stream` commits segment after segment for `follow=True`.
    Raises `etl.InputError` for a fault in the spec or the data, and then publishes nothing.
    """
    # Imported on use, so that a trainer which only reads loads neither Dask nor a compiler.
    from etl.pipeline.build import Build
    from etl.pipeline.cluster import Cluster
    from etl.spec.load import load_spec

    loaded = load_spec(spec, source=source, output=output)
    with (
        Cluster(
            workers=workers, memory=memory, scheduler=scheduler, client=client, named=loaded.spec.cluster
        ) as cluster,
        Build(loaded, cluster, progress, limit=limit, stream=stream) as run,
    ):
        return run.run()
