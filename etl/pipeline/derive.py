"""Running a build's steps, and what the later stages take from them."""

from dataclasses import dataclass, replace

from etl.accounting import RowAudit, total_audit
from etl.errors import BudgetError
from etl.options import format_size
from etl.pipeline.budget import DRIVER_BYTES, SMALLEST_TASK_BYTES, WORKER_BYTES
from etl.pipeline.cluster.executor import Executor
from etl.pipeline.context import BuildContext
from etl.pipeline.plan.plan import Plan
from etl.pipeline.tolerance import check_rejected
from etl.progress import Progress
from etl.steps.base import Rows, StepContext, StepResult
from etl.storage.manifest import Accounts


@dataclass(frozen=True)
class SetUp:
    context: BuildContext
    derived: StepResult
    audit: RowAudit

    def spent(self) -> "SetUp":
        return replace(self, audit=total_audit([]))

    def books_with(self, rows: RowAudit) -> RowAudit:
        own = rows.accounts
        lost = {f"derived rows left out: {why}": count for why, count in (own.filtered | own.rejected).items()}
        accounts = Accounts(stored=own.stored, counters=own.counters | lost)
        return total_audit([self.audit, RowAudit(accounts, (), {}, {})])


def set_up(context: BuildContext, plan: Plan, limit: int | None, executor: Executor, progress: Progress) -> SetUp:
    [step] = plan.row_steps
    spec = context.spec
    step_context = StepContext(
        context.staging,
        context.pending,
        context.task_bytes,
        spec.seed,
        spec.source.storage_options,
        context.ahead_bytes,
    )
    rows = Rows(plan.format, plan.step_inputs, [unit for unit in plan.units if unit.share == 0])
    derived = step.run(rows, step_context, lambda name, tasks: executor.run(f"set-up: {name}", tasks, progress))
    workers = executor.budget.workers
    task_bytes = context.task_bytes - derived.task_bytes - derived.mapped_bytes // workers
    worker_bytes = WORKER_BYTES + SMALLEST_TASK_BYTES + derived.task_bytes
    needed = DRIVER_BYTES + workers * worker_bytes + derived.mapped_bytes
    total = sum(unit.rows for unit in derived.rows.units)
    count = min(total, limit or total)
    forecast = (
        f"The build will write {count:,} {step.row_unit}, about {format_size(derived.stored_bytes * count / total)}, "
        f"and stage as much again. With {workers} worker{'s' * (workers > 1)} it "
        f"needs {-(-needed >> 20):,} MiB of memory, of which {format_size(derived.mapped_bytes)} "
        "is mapped once a machine."
    )
    if task_bytes < SMALLEST_TASK_BYTES:
        raise BudgetError(f"{forecast} Raise --memory{', or lower --workers' * (workers > 1)}.")
    progress.note(forecast)
    check_rejected(spec.max_rejected, derived.audit)
    reading = replace(
        context, format=derived.rows.format, task_bytes=task_bytes, step_vocabularies=derived.vocabularies
    )
    return SetUp(reading, derived, derived.audit)
