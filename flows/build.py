"""The build as a Prefect flow, with a task for each stage. The stages are those that `etl build` runs."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from etl.errors import EtlError, InputError, require

require("prefect", "prefect")

from prefect import get_run_logger, task  # noqa: E402
from prefect.cache_policies import NO_CACHE  # noqa: E402
from prefect.states import State  # noqa: E402
from prefect.transactions import CommitMode, transaction  # noqa: E402

from etl.dataset import Dataset  # noqa: E402
from etl.pipeline.build import run_build  # noqa: E402
from etl.pipeline.cluster.dask_executor import open_executor  # noqa: E402
from etl.pipeline.result import BuildResult  # noqa: E402
from etl.report.terminal.text import build_text  # noqa: E402
from etl.spec.load import load_spec  # noqa: E402
from etl.spec.run_options import RunOptions  # noqa: E402
from etl.spec.schedule_options import TIME_LIMIT, seconds_of  # noqa: E402
from etl.storage.store import Store  # noqa: E402
from etl.storage.turns import AlreadyQueuedError, Turn  # noqa: E402

from .artifacts import RunProgress, post_report, post_summary, report_if_stale  # noqa: E402
from .parameters import masked_flow  # noqa: E402
from .runs import TimeLimitError, failed, mark_overdue_runs, own_turn, skipped, time_limit  # noqa: E402


@masked_flow("etl-build")
@RunOptions.as_keywords()
def build_dataset(
    spec: str,
    *,
    retries: int = 2,
    retry_delay_s: float = 60,
    timeout: str | None = TIME_LIMIT,
    stale: str | None = None,
    **options: Any,
) -> Any:
    """Bring the dataset that a spec describes up to date, with the options of `etl build` and `etl schedule`.

    A retry resumes from the work that is done. An error in the spec or the data is not retried.
    """
    outputs: list[str] = []
    logger = get_run_logger()

    def attempt() -> BuildResult | None:
        run = RunOptions.checked(**options)
        loaded = load_spec(spec, source=run.source, output=run.output)
        outputs.append(loaded.spec.output)
        store = Store(loaded.spec.output, loaded.spec.storage_options)
        with suppress(AlreadyQueuedError), own_turn(store) as turn:
            progress = RunProgress(loaded.spec.output, get_run_logger())
            # Without an eager commit, Prefect would show finished stages as rolled back when a later one fails.
            with open_executor(run, named=loaded.spec.cluster) as executor, transaction(commit_mode=CommitMode.EAGER):
                chosen = run.model_dump(include={"limit", "stream", "allow_shrink"})
                result = run_build(loaded, executor, progress, run_stage=partial(_run_stage, progress, turn), **chosen)
            progress.complete()
            logger.info("%s", build_text(result))
            post_summary(result.uri, "build", build_text(result))
            data = Dataset(store.root, result.version, storage_options=store.options)
            post_report(result, data)
            if stale is not None:
                report_if_stale(result, data, stale, logger)
            return result
        return None

    mark_overdue_runs()
    try:
        if stale is not None:
            seconds_of("--stale", stale)
        with time_limit(timeout):
            retrying = {"retries": retries, "retry_delay_seconds": retry_delay_s, "retry_condition_fn": _can_retry}
            return _run_task("build", attempt, **retrying) or skipped()
    except TimeLimitError:
        state = failed(EtlError(f"The run reached its time limit of {timeout}. The next one resumes."), "TimedOut")
    except EtlError as error:
        state = failed(error)
    if outputs:
        post_summary(outputs[-1], "build", f"The build failed.\n\n{state.data}")
    return state


def _can_retry(task: Any, task_run: Any, state: State[Any]) -> bool:
    return isinstance(state.data, EtlError) and not isinstance(state.data, InputError | ImportError)


def _run_stage(progress: RunProgress, turn: Turn, name: str, function: Callable[[], Any]) -> Any:
    def stage() -> Any:
        turn.check()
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
