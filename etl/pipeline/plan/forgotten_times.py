"""Refuse tables that would show rows their future: those with times but no `time`, and those with only days."""

import re
from collections.abc import Mapping
from contextlib import suppress

import pyarrow as pa

from etl.errors import InputError
from etl.joins.bound import BoundJoins
from etl.joins.options import SOURCE, Aggregate, Join, JoinOptions
from etl.joins.tables import RawColumns
from etl.parsing.typed import is_time
from etl.rows.transforms import RuleError

# JSON has its times as text or as numbers, so only the name tells.
_TIME_NAME = re.compile(r"(?i:(^|[\W_])(at|ts|time|timestamp|date|datetime))$|[a-z](At|Time|Timestamp|Date)$")
# A row that is valid from a date is known when that day begins.
_START_NAME = re.compile(r"(?i:(^|[\W_])(valid|effective|since))(?![a-z])|[a-z](Valid|Effective|Since)(?![a-z])")
CHANGE_NAME = re.compile(r"(?i)updat|modif|changed|valid_?from|effective|as_?of($|[\W_])|snapshot")
"""In the name of a column of times: a row's values date from then, so they were not known before."""


def check_forgotten_times(options: JoinOptions, raw: Mapping[str, RawColumns]) -> None:
    """Raise RuleError if an aggregated table has times but no `time`.

    A table passes if its key holds the time, as with a shop and a day.
    """
    entries: list[Join | Aggregate] = [*options.join, *options.aggregate]
    for entry in entries if options.source.time else ():
        if (name := entry.table) == SOURCE or options.tables[name].time or options.tables[name].static:
            continue
        times = [column for column in raw[name].names if column == options.source.time or _has_times(raw[name], column)]
        # A looked-up row may well have a time such as a birthday, which says nothing of when the row was known.
        telling = times if isinstance(entry, Aggregate) else list(filter(CHANGE_NAME.search, times))
        if telling and set(times).isdisjoint(entry.key.values()):
            raise RuleError(
                ("tables", name),
                f"the table `{name}` has no `time`, so a row could see what came after its `{options.source.time}`. "
                f"Give the table one, as in `time: {telling[0]}`. If the values that you use were all known before any "
                "row of the source, set `static: true`.",
            )


def check_whole_days(options: JoinOptions, joins: BoundJoins) -> None:
    """Raise RuleError if a table has only dates and no `delay`, since its row may be from later on that day."""
    ours = options.source.time
    for name, rules in options.tables.items():
        if ours and rules.time and rules.delay is None and not _START_NAME.search(rules.time):
            is_daily = name in joins.tables and pa.types.is_date(joins.tables[name].field(rules.time).type)
            if is_daily and pa.types.is_timestamp(joins.source.field(ours).type):
                raise RuleError(
                    ("tables", name, "time"),
                    f"`{rules.time}` of `{name}` has only dates, so a row of the source could see what happened "
                    f"later on the day of its `{ours}`. Set `delay: 1d`, or `delay: 0s` if a row is known when its "
                    "day begins.",
                )


def _has_times(table: RawColumns, column: str) -> bool:
    with suppress(InputError):  # files may disagree on a column that is not read
        return bool(_TIME_NAME.search(column)) or is_time(table.select([column]).field(0).type)
    return False
