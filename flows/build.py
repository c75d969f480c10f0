"""The build as a Prefect flow, with a task for each stage. The stages are those that `etl build` runs."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from etl.errors import EtlError, InputError, require

require("prefect", "prefect")

from prefect import get_run_logger, task  # noqa: E402
from prefect.cache_policies import NO_CACHE  # noqa: E402
from prefect.states import Failed, State  # noqa: E402
from prefect.transactions import CommitMode, transaction  # noqa: E402

from etl.pipeline.build import run_build  # noqa: E402
from etl.pipeline.cluster.dask_executor import open_executor  # noqa: E402
from etl.pipeline.result import BuildResult  # noqa: E402
from etl.report.terminal.text import build_text, printable  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402
from etl.spec.run_options import RunOptions  # noqa: E402
from etl.storage.running import running_builds  # noqa: E402
from etl.storage.store import Store  # noqa: E402

from .artifacts import RunProgress, announce, post_summary  # noqa: E402
from .parameters import masked_flow  # noqa: E402

_WAIT_S = 5


@masked_flow("etl-build")
@RunOptions.as_keywords()
def build_dataset(spec: str, *, retries: int = 2, retry_delay_s: float = 60, **options: Any) -> Any:
    """Bring the dataset that a spec describes up to date. The other parameters are the options of `etl build`.

    A retry resumes from the work that is done. An error in the spec or the data is not retried.
    """
    outputs: list[str] = []

    def attempt() -> BuildResult:
        run = RunOptions.checked(**options)
        loaded = load_spec(spec, source=run.source, output=run.output)
        outputs.append(loaded.spec.output)
        progress = RunProgress(loaded.spec.output, get_run_logger())
        # Without an eager commit, Prefect would show finished stages as rolled back when a later one fails.
        with open_executor(run, named=loaded.spec.cluster) as executor, transaction(commit_mode=CommitMode.EAGER):
            _wait_for_turn(Store(loaded.spec.output, loaded.spec.storage_options), progress)
            build_options = run.model_dump(include={"limit", "stream", "allow_shrink"})
            result = run_build(loaded, executor, progress, run_stage=partial(_run_stage, progress), **build_options)
        progress.complete()
        return result

    try:
        result = _run_task(
            "build", attempt, retries=retries, retry_delay_seconds=retry_delay_s, retry_condition_fn=_can_retry
        )
    except EtlError as error:
        if outputs:
            post_summary(outputs[-1], "build", f"The build failed.\n\n{error}")
        return failed(error)
    get_run_logger().info("%s", build_text(result))
    post_summary(result.uri, "build", build_text(result))
    if result.built:
        announce(result)
    return result


def failed(error: EtlError) -> Any:
    """A failed state with the message alone. Had the error been raised, Prefect would log its traceback."""
    error.__cause__ = error.__context__ = None
    return Failed(message=printable(str(error)), data=error)


def _can_retry(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, EtlError) and not isinstance(state.data, InputError | ImportError)


def _run_stage(progress: RunProgress, name: str, function: Callable[[], Any]) -> Any:
    def stage() -> Any:
        progress.enter(name, get_run_logger())
        return function()

    return _run_task(name, stage)


def _run_task(name: str, function: Callable[[], Any], **settings: Any) -> Any:
    """Call `function` in a Prefect task, and return its result or raise its error."""
    results = []

    # The task takes and returns no values, because Prefect would walk through them and record them.
    @task(name=name, cache_policy=NO_CACHE, persist_result=False, **settings)
    def call() -> Any:
        try:
            results.append(function())
        except EtlError as error:
            return failed(error)

    call(return_state=True).result()
    return results[0]


def _wait_for_turn(store: Store, progress: RunProgress) -> None:
    """Wait for other builds: a deployment's concurrency limit covers neither other deployments nor `etl build`."""
    if running_builds(store):
        progress.note(f"Another build is running in {store}. Waiting for it to end.")
        while running_builds(store):
            time.sleep(_WAIT_S)
