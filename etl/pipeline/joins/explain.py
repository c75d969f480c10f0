"""What `etl plan` says of each join: how it will run, and how much it reads."""

from etl.joins.links import Link, TableKey
from etl.pipeline.joins.plan import Broadcasts, JoinPlan, link_groups
from etl.pipeline.result import JoinSummary
from etl.shuffle.sizes import fixed_bytes

# For a column of text, and for a whole row where the format does not count its rows.
_GUESSED_TEXT_BYTES, _GUESSED_ROW_BYTES = 12, 64


def explain_joins(plan: JoinPlan, task_bytes: int) -> list[JoinSummary]:
    """Describe each join. The sizes are estimates, and a build chooses the method once it has read the tables."""
    sizes, broadcasts = {link.theirs: _size(plan, link.theirs) for link in plan.joins.links}, Broadcasts(task_bytes)
    summaries, exchanges = {}, 0
    for links in link_groups(plan.joins):
        is_broadcast = broadcasts.take(links, sizes)
        exchanges += not is_broadcast
        for link in links:
            summaries[link.name] = _summary(plan, link, None if is_broadcast else exchanges, sizes[link.theirs][1])
    return [summaries[link.name] for link in plan.joins.links]


def _summary(plan: JoinPlan, link: Link, exchange: int | None, staged_bytes: int) -> JoinSummary:
    table = plan.tables[link.theirs.table]
    return JoinSummary(
        name=link.name,
        kind=link.kind,
        table=link.theirs.table,
        key=link.ours.columns,
        columns=tuple(output.field.name for output in link.outputs),
        method="broadcast" if exchange is None else "exchange",
        exchange=exchange,
        files=len(table.files),
        size_bytes=sum(file.size_bytes for file in table.files),
        records=sum(unit.rows for unit in table.units) if all(unit.rows for unit in table.units) else None,
        staged_bytes=staged_bytes,
    )


def _size(plan: JoinPlan, key: TableKey) -> tuple[int, int]:
    """About how many rows and bytes the table has once it is prepared for this key."""
    rows = sum(unit.rows or unit.size_bytes // _GUESSED_ROW_BYTES for unit in plan.tables[key.table].units)
    kinds = plan.joins.tables[key.table].no_rows(key.key).schema.types
    texts = sum(kind.num_buffers > 2 or kind.num_fields > 0 for kind in kinds)
    return rows, rows * (fixed_bytes(kinds) + _GUESSED_TEXT_BYTES * texts)
