"""Draft `tables`, `join` and `aggregate`, and guess the features of the columns that they add."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from etl.joins.options import SOURCE
from etl.parsing.times import DAY_US
from etl.parsing.typed import is_number
from etl.pipeline.plan.forgotten_times import CHANGE_NAME
from etl.scaffold import names
from etl.scaffold.columns import Guess, guess_column
from etl.scaffold.draft import Draft, identifier, quoted
from etl.scaffold.keys import Key
from etl.scaffold.links import Link, delay_us, future_columns, is_filled_in_later, is_planned_end
from etl.scaffold.profile import HOUR_US, UNITS, Profile
from etl.scaffold.sample import FOR_COLUMNS

_AVERAGED, _HISTORY = 2, 20
_MIN_SPLIT_TIMES = 20
# The windows for a table that spans at least so many days.
_WINDOWS = ((90, (7, 30)), (21, (1, 7)))
_COUNT = Guess("events", "")
_HISTORY_GUESS = Guess("list", f"the last {_HISTORY} values, from old to new", {"type": "category"})


@dataclass
class Joins:
    source: Profile
    links: list[Link]
    left_out: dict[str, str]
    """Tables, and why."""

    @property
    def used(self) -> list[Profile]:
        return list(dict.fromkeys(link.table for link in self.links))

    @property
    def splits_by_time(self) -> bool:
        time = self.source.time
        return time is not None and len(np.unique(self.source.times[time].present)) >= _MIN_SPLIT_TIMES

    def source_guesses(self, guesses: dict[str, Guess]) -> dict[str, Guess]:
        """Correct the guesses for the source's keys and times."""
        source, keys = self.source, {name for link in self.links if not link.through for name in link.key.ours}
        unused = dict.fromkeys(source.later_times, Guess("out", f"it is later than `{source.time}`, so not yet known"))
        if source.time and source.times[source.time].kind in UNITS:
            unused[source.time] = Guess("out", "it is the time of the row")
        return {name: unused.get(name, _as_key(guess) if name in keys else guess) for name, guess in guesses.items()}


def draft_joins(draft: Draft, joins: Joins, target: str | None) -> dict[str, Guess]:
    """Return a guess for each added column."""
    source, writer = joins.source, _Writer(draft, joins, target)
    if source.time:
        why = "guess: the moment of each row's prediction. Its columns must be known by then, but for the target"
        draft.source["time"] = source.time, why
    for link in joins.links:
        (writer.add_aggregates if link.kind == "aggregate" else writer.add_join)(link)
    if source.time:
        writer.add_own_history()
    return writer.guesses


class _Writer:
    def __init__(self, draft: Draft, joins: Joins, target: str | None) -> None:
        self._draft, self._joins, self._target = draft, joins, target
        # Expressions do not tell upper from lower case.
        self._taken = {name.casefold() for name in joins.source.columns}
        self._prefixes: dict[str, str] = {}
        self.guesses: dict[str, Guess] = {}

    def add_join(self, link: Link) -> None:
        table, key = link.table, link.key
        twice = sum(other.table is table for other in self._joins.links) > 1
        guesses = self._joined_guesses(link)
        onward = (name for other in self._joins.links if other.through == link for name in other.key.ours)
        if not (columns := list(dict.fromkeys([*guesses, *onward]))):
            self._joins.left_out[table.name] = "it has no column that makes a feature"
            return
        prefix = self._prefixes[table.name] = self._free_prefix(key.ours[0] if twice else table.name, columns)
        self.guesses |= {prefix + name: guess for name, guess in guesses.items()}
        entry = {"table": table.name, "key": self._key(key, link.through)}
        share = "" if key.matched is None else f", for about {key.matched:.0%} of the rows"
        self._add_table(table, timed=link.kind == "as-of")
        if link.kind == "as-of":
            why = f"guess: each row of `{table.name}` replaces the one before, so the latest that was known"
        elif key.distinct_share < 1:
            firsts = {prefix + name: f"first({_in_expression(name)})" for name in columns}
            why = f"guess: a lookup{share}. A few keys repeat, which would stop a join, so their first row is taken"
            self._draft.aggregate.append((entry | {"columns": firsts}, why))
            if self._joins.source.time:
                self._draft.tables[table.name][0]["static"] = True
            return
        else:
            why = f"guess: one row a key{share}" + ("" if table.sample.whole else ", as far as the table was read")
        self._draft.join.append((entry | {"prefix": prefix, "columns": columns}, why))

    def add_aggregates(self, link: Link) -> None:
        table, key = link.table, link.key
        is_first = table.name not in self._draft.tables
        self._add_table(table, timed=table.time is not None)
        guesses = self._guesses(link) if is_first and not is_filled_in_later(table) else {}
        if table.time is None:
            guesses.pop(str(self._target), None)
        numbers = [name for name, guess in guesses.items() if guess.kind in ("number", "count")]
        numbers = [name for name in numbers if is_number(table.column(name).type) and not names.is_calendar_name(name)]
        calls = {"count": ("count(*)", _COUNT)}
        calls |= {
            f"avg_{identifier(name)}": (f"avg({_in_expression(name)})", guesses[name]) for name in numbers[:_AVERAGED]
        }
        stem = table.name if is_first else f"{table.name}_by_{key.ours[0]}"
        rows = "rows before the source's" if table.time else "rows, which must all be known before the outcome"
        self._aggregate(table.name, stem, key, calls, _windows(table), f"guess: the key's {rows}")
        categories = [name for name, guess in guesses.items() if guess.kind == "category"]
        categories.sort(key=lambda name: (not names.names_item(name), not names.is_id_name(name)))
        for item in categories[: 1 if table.time else 0]:
            calls = {f"last_{identifier(item)}": (f"list({_in_expression(item)})", _HISTORY_GUESS)}
            self._aggregate(table.name, stem, key, calls, {"last": _HISTORY}, "guess: the key's history")

    def add_own_history(self) -> None:
        """Count the source's earlier rows. Their other values, such as the label, may be known only later."""
        source = self._joins.source
        keys = [link.key.ours for link in self._joins.links if not link.through]
        keys = [key for key in keys if source.distinct_share(key) < 0.5]
        if key := max(keys, key=lambda key: (names.names_actor(key[0]), source.distinct_share(key)), default=None):
            why, calls = "guess: the source's own earlier rows with the key", {"rows": ("count(*)", _COUNT)}
            self._aggregate(SOURCE, key[0], Key(key, key, 0, None), calls, _windows(source), why)

    def _aggregate(
        self, table: str, stem: str, key: Key, calls: dict[str, tuple[str, Guess]], options: dict[str, Any], why: str
    ) -> None:
        endings = [f"_{window}" for window in options.get("window", ())] or [""]
        prefix = self._free_prefix(stem, [name + ending for name in calls for ending in endings])
        self.guesses |= {prefix + name + ending: guess for ending in endings for name, (_, guess) in calls.items()}
        columns = {prefix + name: call for name, (call, _) in calls.items()}
        self._draft.aggregate.append(({"table": table, "key": self._key(key), **options, "columns": columns}, why))

    def _add_table(self, table: Profile, *, timed: bool) -> None:
        options: dict[str, Any] = {"path": table.paths, "format": table.sample.format}
        why = "guess: it has no `time`, so all of it was known before the source's rows"
        if timed:
            options["time"], why = table.time, "guess: a row is known from its time on. If later, set `delay`"
            if delay := delay_us(table):
                options["delay"] = _duration(table, delay)
                why = "guess: its times are whole hours, days or more, so a row is known once that has passed"
        elif self._joins.source.time and any(map(CHANGE_NAME.search, table.columns)):
            # A table whose times often follow the source's has been left out.
            options["static"] = True
        self._draft.tables[table.name] = options, why

    def _guesses(self, link: Link) -> dict[str, Guess]:
        table = link.table
        unwanted = {*link.key.theirs, *(name for name, times in table.times.items() if times.kind in UNITS)}
        if link.kind == "lookup":
            unwanted |= {str(self._target), *(name for name in table.times if is_planned_end(table, name))}
        else:
            unwanted |= {str(table.time), *future_columns(table)}
        rows = table.sample.rows
        rows = rows.take(np.arange(0, len(rows), -(-len(rows) // FOR_COLUMNS.rows)))
        wanted = (name for name in rows.column_names if name not in unwanted)
        guesses = {name: guess_column(name, rows[name].combine_chunks()) for name in wanted}
        return guesses | {
            name: _as_key(guesses[name]) for name in guesses if name in table.keys and names.is_id_name(name)
        }

    def _joined_guesses(self, link: Link) -> dict[str, Guess]:
        guesses = {}
        for name, guess in self._guesses(link).items():
            nested = pa.types.is_nested(link.table.column(name).type)
            if link.kind == "as-of" and names.is_calendar_name(name) and name in self._joins.source.columns:
                continue
            if guess.kind == "list" and not (nested and link.key.distinct_share < 1 and link.kind == "lookup"):
                missing = {"missing": "zeros"} if guess.options["type"] == "vector" else {}
                guesses[name] = guess._replace(options=guess.options | missing)
            elif guess.kind in ("number", "count", "category", "time", "day"):
                guesses[name] = guess
            else:
                self._draft.left_out[f"{link.table.name}.{name}"] = guess.why
        return guesses

    def _key(self, key: Key, through: Link | None = None) -> str | list[str] | dict[str, str]:
        prefix = self._prefixes[through.table.name] if through else ""
        pairs = {prefix + ours: theirs for ours, theirs in zip(key.ours, key.theirs, strict=True)}
        if tuple(pairs) != key.theirs:
            return pairs
        return key.theirs[0] if len(pairs) == 1 else list(pairs)

    def _free_prefix(self, stem: str, columns: list[str]) -> str:
        prefix = f"{identifier(stem)}_"
        while not self._taken.isdisjoint(added := {(prefix + name).casefold() for name in columns}):
            prefix += "_"
        self._taken |= added
        return prefix


def _as_key(guess: Guess) -> Guess:
    return Guess("category", "a key") if guess.kind in ("number", "count") else guess


def _in_expression(column: str) -> str:
    """Quote a name unless it has an underscore, which no common keyword has."""
    return column if re.fullmatch(r"[a-z]+(_[a-z0-9]+)+", column) and "current" not in column else quoted(column)


def _windows(table: Profile) -> dict[str, Any]:
    days = np.ptp(table.times[table.time].present) / DAY_US if table.time else 0
    lengths = next((list(lengths) for least, lengths in _WINDOWS if days >= least), [])
    lengths = [length for length in lengths if length * DAY_US > delay_us(table) // 2]
    return {"window": [_duration(table, length * DAY_US) for length in lengths]} if lengths else {}


def _duration(table: Profile, micros: int) -> str | int:
    """A length of time, as the spec gives it for the table's kind of times."""
    if unit := UNITS.get(table.times[str(table.time)].kind):
        return micros // unit
    return f"{micros // HOUR_US}h" if micros % DAY_US else f"{micros // DAY_US}d"
