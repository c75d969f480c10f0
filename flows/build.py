"""The build as a Prefect flow, with a task for each stage. The stages are those that `etl build` runs."""

from collections.abc import Callable
from typing import Any

from etl.errors import EtlError, require

require("prefect", "prefect")

from prefect import flow, get_run_logger, task  # noqa: E402
from prefect.cache_policies import NO_CACHE  # noqa: E402
from prefect.states import Failed  # noqa: E402

from etl.pipeline.build import Build  # noqa: E402
from etl.pipeline.cluster import Cluster  # noqa: E402
from etl.progress import LineProgress  # noqa: E402
from etl.report.text import build_text, printable  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402


@task(cache_policy=NO_CACHE, persist_result=False)
def _stage(build: Build, step: Callable[[Build], Any]) -> Any:
    logger = get_run_logger()
    build.progress = LineProgress(lambda text: logger.info("%s", printable(text)))
    try:
        return step(build)
    except EtlError as error:
        return _failed(error)


@flow(name="etl-build", persist_result=False)
def build_dataset(
    spec: str,
    source: str | None = None,
    output: str | None = None,
    workers: int | None = None,
    memory: str | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    stream: bool = False,
) -> Any:
    """Build the dataset that a spec describes. The parameters are those of `etl build`."""
    try:
        loaded = load_spec(spec, source=source, output=output)
        with (
            Cluster(workers=workers, memory=memory, scheduler=scheduler) as cluster,
            Build(loaded, cluster, limit=limit, stream=stream) as build,
        ):
            for name, step in Build.stages():
                # Asking the state for its result raises the error of a failed stage.
                if (result := _stage.with_options(name=name)(build, step, return_state=True).result()) is not None:
                    break
    except EtlError as error:
        return _failed(error)
    get_run_logger().info("%s", build_text(result))
    return result


def _failed(error: EtlError) -> Any:
    """A failed state with the message alone. Had the error been raised, Prefect would log its traceback."""
    return Failed(message=printable(str(error)), data=error)
