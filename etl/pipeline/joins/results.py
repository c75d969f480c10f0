"""What a version stores of its joins, and the checks on their times and matches."""

from collections.abc import Iterable

from etl.errors import InputError
from etl.joins.bound import BoundJoins
from etl.joins.options import SOURCE
from etl.pipeline.joins.attach import Joined
from etl.pipeline.joins.visible import JoinRecord, TableFile, View
from etl.storage.manifest import Accounts, Joins, TableRows
from etl.storage.records import put_record
from etl.storage.store import Store


def stored_joins(record: JoinRecord, pending: Store) -> Joins:
    tables = {
        name: TableRows(
            files=len(files),
            accounts=Accounts.total(file.accounts for file in files),
            rejected=tuple(dict.fromkeys(ref for file in files for ref in file.rejected)),
        )
        for name, files in record.tables.items()
        if name != SOURCE
    }
    ref = put_record(pending, "inputs/joins", record, durable=False)
    return Joins(tables=tables, record=ref, keys=tuple(dict.fromkeys(record.files())))


def check_time_units(joins: BoundJoins, views: Iterable[View], table: str, files: Iterable[TableFile]) -> None:
    if joins.scale is None or table == SOURCE or not joins.options.tables[table].time:
        return
    ends = [time for file in files if file.content.whole.rows for time in (file.content.first, file.content.last)]
    if units := joins.scale.unlike_units([time for view in views for time in view.times or ()], ends):
        raise InputError(
            f"By their size, times in `{joins.options.tables[table].time}` of `{table}` count {units[1]}, and those "
            f"in the source's `{joins.options.source.time}` {units[0]}. Bring them to one unit with `derive`."
        )


def check_matches(joined: Joined | None, version: Accounts) -> None:
    """Fail if a join matches no row of the whole version, since its key or its time is then wrong."""
    for link in joined.links if joined else ():
        if link.is_join and version.unmatched.get(link.name) and not version.matched.get(link.name):
            table, pairs = link.theirs.table, zip(link.ours.columns, link.theirs.key.columns, strict=True)
            keys = " and ".join(f"`{ours}` holds the values of the table's `{theirs}`" for ours, theirs in pairs)
            times = ", and that the table has rows at or before the source's times, within any `max_age`" * bool(
                link.scale
            )
            kept = joined and joined.stored and joined.stored.tables[table].accounts.kept
            remedy = (
                f"Check that the source's {keys}{times}." if kept else "The table has no rows, or its rules leave none."
            )
            raise InputError(
                f"The join with `{table}` matches none of the {version.unmatched[link.name]:,} rows. {remedy}"
            )
