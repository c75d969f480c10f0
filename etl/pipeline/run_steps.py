"""Running a build's steps, and making room in the memory budget for reading their rows."""

from dataclasses import replace

from etl.errors import BudgetError
from etl.options import format_size
from etl.pipeline.budget import DRIVER_BYTES, SMALLEST_TASK_BYTES, WORKER_BYTES
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.plan.plan import Plan
from etl.pipeline.tolerance import check_rejected
from etl.progress import Progress
from etl.sources.units import unshared
from etl.steps.base import EarlierIds, Rows, StepContext, StepResult


def run_steps(
    plan: Plan, context: BuildContext, executor: Executor, progress: Progress
) -> tuple[BuildContext, StepResult]:
    """Run the steps. Returns the context in which the last step's rows are read, and that step's result."""
    spec = plan.spec
    step_context = StepContext(
        context.staging,
        context.pending,
        context.task_bytes,
        spec.seed,
        spec.source.storage_options,
        context.ahead_bytes,
        earlier_state=(plan.store, plan.newest.step_state) if plan.newest and plan.newest.step_state else None,
        follows_version=plan.newest is not None,
        earlier_ids={file.name: EarlierIds(plan.store, file, file.values) for file in plan.reused.step_ids.values()},
    )
    # Units share a range only where a feature makes rows costly, which a step's inputs are not.
    rows, results = Rows(context.format, plan.step_inputs, unshared(plan.units)), []
    for step in plan.steps:
        results.append(step.run(rows, step_context, lambda name, tasks: executor.run(f"step: {name}", tasks, progress)))
        check_rejected(spec.max_rejected, results[-1].audit)
        rows = results[-1].rows
    result = results[-1]
    for earlier in reversed(results[:-1]):
        result = replace(result, audit=earlier.audit.followed_by(result.audit), notes=[*earlier.notes, *result.notes])

    workers, total = executor.budget.workers, sum(unit.rows for unit in rows.units)
    task_bytes = context.task_bytes - result.task_bytes - result.mapped_bytes // workers
    needed = DRIVER_BYTES + workers * (WORKER_BYTES + SMALLEST_TASK_BYTES + result.task_bytes) + result.mapped_bytes
    count = min(total, plan.limit or total)
    forecast = (
        f"The build will write {count:,} {plan.steps[-1].row_unit}, about "
        f"{format_size(result.stored_bytes * count / max(total, 1))}, and stage as much again. With {workers} "
        f"{'worker' if workers == 1 else 'workers'} it needs {-(-needed >> 20):,} MiB of memory, of which "
        f"{format_size(result.mapped_bytes)} is mapped once on each machine."
    )
    if task_bytes < SMALLEST_TASK_BYTES:
        raise BudgetError(f"{forecast} Raise --memory{', or lower --workers' if workers > 1 else ''}.")
    progress.note(forecast)
    context = replace(context, step_vocabularies=result.vocabularies, step_state=result.state)
    return replace(context, format=rows.format, task_bytes=task_bytes), result
