"""Decide how a table may be joined so that no row of the source sees its future, or why it may not."""

from typing import Literal, NamedTuple

import numpy as np
import pyarrow.compute as pc

from etl.scaffold import names
from etl.scaffold.keys import Key, composite
from etl.scaffold.profile import Profile
from etl.storage.arrays import to_numpy

# A table that covers a smaller share of the source's own ids is taken for a list of their outcomes.
_COVERED = 0.95


class Link(NamedTuple):
    kind: Literal["lookup", "as-of", "aggregate"]
    table: Profile
    key: Key
    through: "Link | None" = None
    """The lookup whose table has the key, if the source does not."""


class WouldLeak(Exception):
    """Says why a table is left out."""


def links_to(source: Profile, table: Profile, keys: list[Key], through: Link | None = None) -> list[Link]:
    """Raises WouldLeak."""
    key = keys[0]
    if table.unclear_times and (source.times or source.unclear_times or not key.is_unique):
        raise WouldLeak(
            f"the times in `{table.unclear_times[0]}` are unclear. Declare their form, and give it a `time`"
        )
    if key.is_unique and (through or not _holds_rare_events(source, table, key)):
        for key in keys:
            _check_lookup(source, table, key, through)
        return [Link("lookup", table, key, through) for key in keys]
    repeated = f"it has several rows for a `{key.theirs[0]}`"
    if table.time is None:
        columns = [*table.columns, *source.columns]
        if source.times or table.times or any(map(names.is_calendar_name, columns)):
            raise WouldLeak(f"{repeated}, and no column of times that tells which were known when")
        return [Link("aggregate", table, key)]
    if source.time is None:
        raise WouldLeak(f"{repeated} over time, and the source has no column of times that tells which were known")
    ours, theirs = source.times[source.time], table.times[table.time]
    if ours.kind != theirs.kind:
        raise WouldLeak(f"`{table.time}` holds {theirs.kind}, and the source's `{source.time}` {ours.kind}")
    if source.sample.whole and table.sample.whole and theirs.present.min() + delay_us(table) > ours.present.max():
        raise WouldLeak("all its rows are later than the source's")
    if states := [key for key in keys if _holds_states(table, key)]:
        return [Link("as-of", table, key) for key in states if key.theirs == states[0].theirs]
    if len(keys) > 1 and len({key.theirs for key in keys}) == len(keys):
        together = Key(*composite(keys), 0, None)
        if _holds_states(table, together):
            return [Link("as-of", table, together)]
    return [Link("aggregate", table, key) for key in keys[:2]]


def delay_us(table: Profile) -> int:
    """A row that is stamped with an hour or a day may cover all of it, unless its time is when it took effect."""
    return 0 if table.time is None or _has_versions(table) else table.times[table.time].period_us()


def future_columns(table: Profile) -> list[str]:
    """The columns that a row gets when a later one replaces it, or whose times are still to come."""
    flags = [name for name in table.sample.rows.column_names if names.names_current_row(name)]
    return [*table.later_times, *(flags if _has_versions(table) else ())]


def is_filled_in_later(table: Profile) -> bool:
    """Whether rows have times after their own, so that their other values may date from then."""
    return any(not (_has_versions(table) and names.names_end(name)) for name in table.later_times)


def _has_versions(table: Profile) -> bool:
    return table.time is not None and not {"valid", "effective", "since"}.isdisjoint(names.words(table.time))


def _holds_rare_events(source: Profile, table: Profile, key: Key) -> bool:
    """Whether a table with one row a key is a log in which no key has recurred so far."""
    if source.time is None or table.time is None or not names.is_bare_time_name(table.time):
        return False
    later = _later_columns(source, Link("lookup", table, key))
    return source.distinct_share(key.ours) < 1 and table.time in later


def _check_lookup(source: Profile, table: Profile, key: Key, through: Link | None) -> None:
    partial = key.matched is not None and key.matched < _COVERED
    if partial and not through and (source.times or table.times) and source.distinct_share(key.ours) == 1:
        raise WouldLeak(f"it has a row for only some `{key.ours[0]}`, and may have got it after the outcome")
    later = _later_columns(source, Link("lookup", table, key, through))
    if name := next((name for name in later if not is_planned_end(table, name)), None):
        raise WouldLeak(
            f"`{name}` is often after the source's `{source.time}`, so its rows hold what was not yet known. "
            "Join those of its columns that never change"
        )


def _later_columns(source: Profile, link: Link) -> list[str]:
    """The columns of a lookup whose times follow those of the source's rows that name them."""
    if source.time is None or not link.table.times:
        return []
    moments, rows = source.times[source.time].micros, matching_rows(source, link)
    moments, rows = moments[rows >= 0], rows[rows >= 0]
    return [name for name in link.table.times if not len(rows) or link.table.later_than(name, moments, rows)]


def matching_rows(source: Profile, link: Link) -> np.ndarray:
    """For each row of the source, its row in a lookup, or -1."""
    ours = (link.through.table if link.through else source).key(link.key.ours)
    rows = to_numpy(pc.index_in(ours, link.table.key(link.key.theirs), skip_nulls=True).fill_null(-1))
    return np.append(rows, -1)[matching_rows(source, link.through)] if link.through else rows


def is_planned_end(table: Profile, name: str) -> bool:
    """Whether the column is the end of a period whose start the table has too."""
    return names.names_end(name) and any(map(names.names_start, table.times))


def _holds_states(table: Profile, key: Key) -> bool:
    """Whether each row replaces the one before, as a price or an hourly reading does. Otherwise rows are events."""
    assert table.time is not None
    times = table.times[table.time]
    codes = to_numpy(pc.dictionary_encode(table.key(key.theirs)).indices.fill_null(-1))
    order = np.lexsort((times.micros, codes))
    gaps = np.diff(times.micros[order])[np.diff(codes[order]) == 0]
    if is_filled_in_later(table) or not len(gaps := gaps[~np.isnan(gaps)]) or (gaps == 0).mean() > 0.05:
        return False
    steps = np.diff(np.unique(times.present))
    return _has_versions(table) or bool(times.period_us() and np.median(gaps) <= 1.1 * np.median(steps))
