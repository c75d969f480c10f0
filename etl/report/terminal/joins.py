"""The lines on joins in what `etl plan` and `etl build` say."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from etl.errors import listed
from etl.options import format_size
from etl.report.figures import counted
from etl.storage.manifest import Accounts

if TYPE_CHECKING:
    from etl.pipeline.result import JoinSummary


def planned_joins(joins: Sequence["JoinSummary"]) -> list[str]:
    lines = []
    for join in joins:
        records = "" if join.records is None else f"{counted(join.records, 'record')}, "
        method = "broadcast to every task" if join.exchange is None else f"in exchange {join.exchange}"
        added = listed(join.columns, 6) or "no column that is used"
        lines += [
            f"{join.kind} `{join.name}` on {listed(join.key)}: adds {added}",
            f"  {counted(join.files, 'file')}, {records}{format_size(join.size_bytes)}; "
            f"about {format_size(join.staged_bytes)} {method}",
        ]
    return lines


def join_lines(accounts: Accounts, tables: Mapping[str, Accounts]) -> list[str]:
    """What became of each table's records, and the share of the source's that each join matched."""
    lines = []
    for name, table in tables.items():
        lines.append(f"Table {name}: {table.read:,} in, {table.kept:,} kept")
        lines += [f"  {count:,} rejected: {reason}" for reason, count in table.rejected.items()]
        lines += [f"  {count:,} filtered: {reason}" for reason, count in table.filtered.items()]
    for name, rate in accounts.match_rates.items():
        without = accounts.unmatched.get(name, 0)
        # Rounding must not hide that some rows had no match, or that some had one.
        shown = min(max(rate, 0.001), 0.999) if 0 < rate < 1 else rate
        lines.append(f"Matched {name}: {shown:.1%}" + (f" ({counted(without, 'record')} without)" if without else ""))
    return lines
