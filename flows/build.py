"""The build as a Prefect flow, with a task for each stage. The stages are those that `etl build` runs."""

import time
from collections.abc import Callable
from itertools import count
from typing import Any

from etl.errors import EtlError, InputError, require

require("prefect", "prefect")

from prefect import get_run_logger, task  # noqa: E402
from prefect.cache_policies import NO_CACHE  # noqa: E402
from prefect.states import Failed  # noqa: E402

from etl.pipeline.build import run_build  # noqa: E402
from etl.pipeline.cluster.executor import Executor  # noqa: E402
from etl.pipeline.result import BuildResult  # noqa: E402
from etl.report.terminal.text import build_text, printable  # noqa: E402
from etl.spec.load import LoadedSpec, load_spec  # noqa: E402
from etl.storage.running import running_builds  # noqa: E402
from etl.storage.store import Store  # noqa: E402

from .news import RunProgress, announce, post_summary  # noqa: E402
from .parameters import masked_flow  # noqa: E402

_WAIT_S = 5


@masked_flow("etl-build")
def build_dataset(
    spec: str,
    source: str | None = None,
    output: str | None = None,
    workers: int | None = None,
    memory: str | None = None,
    scheduler: str | None = None,
    limit: int | None = None,
    stream: bool = False,
    retries: int = 2,
    retry_delay_s: float = 60,
) -> Any:
    """Bring the dataset that a spec describes up to date. The parameters are those of `etl build`, and the last two.

    A retry goes on from the work that is done. A fault in the spec or the data gets none.
    """
    logger, uri = get_run_logger(), None
    for attempt in count():
        try:
            loaded = load_spec(spec, source=source, output=output)
            uri = loaded.spec.output
            with Executor(workers=workers, memory=memory, scheduler=scheduler, named=loaded.spec.cluster) as cluster:
                result = _attempt(loaded, cluster, limit, stream)
            break
        except EtlError as error:
            if isinstance(error, InputError | ImportError) or attempt >= retries:
                if uri is not None:
                    post_summary(uri, "build", f"The build failed.\n\n{error}")
                return failed(error)
            logger.warning("%s\nTrying again in %g s.", printable(str(error)), retry_delay_s)
            time.sleep(retry_delay_s)
    logger.info("%s", build_text(result))
    post_summary(result.uri, "build", build_text(result))
    if result.built:
        announce(result)
    return result


def failed(error: EtlError) -> Any:
    """A failed state with the message alone. Had the error been raised, Prefect would log its traceback."""
    error.__cause__ = error.__context__ = None
    return Failed(message=printable(str(error)), data=error)


def _attempt(loaded: LoadedSpec, cluster: Executor, limit: int | None, stream: bool) -> BuildResult:
    progress = RunProgress(loaded.spec.output, get_run_logger())
    _wait_for_turn(Store(loaded.spec.output, loaded.spec.storage_options), progress)

    def run_stage(name: str, function: Callable[[], Any]) -> Any:
        values = []

        # The task takes and returns nothing, because Prefect walks through every parameter and result.
        @task(name=name, cache_policy=NO_CACHE, persist_result=False)
        def stage() -> Any:
            progress.enter(name, get_run_logger())
            try:
                values.append(function())
            except EtlError as error:
                return failed(error)

        # Asking the state for its result raises the error of a failed stage.
        stage(return_state=True).result()
        return values[0]

    result = run_build(loaded, cluster, progress, limit=limit, stream=stream, run_stage=run_stage)
    progress.complete()
    return result


def _wait_for_turn(store: Store, progress: RunProgress) -> None:
    """A deployment's own limit knows nothing of other deployments, nor of `etl build`."""
    if running_builds(store):
        progress.note(f"Another build is at work in {store}. Waiting for it to end.")
        while running_builds(store):
            time.sleep(_WAIT_S)
