"""The names in the joins, which can be settled before any type is known: what each adds, and what it needs."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from etl.errors import suggest
from etl.features.base import matching
from etl.implicit import explicit
from etl.joins.options import SOURCE, Aggregate, Join, JoinOptions, TableRules, parse_call
from etl.rows.expression import column_tokens
from etl.rows.rules import Rules
from etl.rows.transforms import RuleError


class Entry(NamedTuple):
    """A join, or an aggregate with one of its windows."""

    name: str
    path: tuple[str, int]
    options: Join | Aggregate
    window: str | None
    columns: dict[str, str]
    """The new columns, each with the table's column or the aggregate that it holds."""


def entries_of(options: JoinOptions, names: Mapping[str, Sequence[str]]) -> list[Entry]:
    """List the joins and aggregates. `names` has each table's columns, after its rules. Raises RuleError."""
    entries, uses = list[Entry](), Counter(join.table for join in options.join)
    for number, join in enumerate(options.join):
        name = join.table if uses[join.table] == 1 else f"{join.table} by {', '.join(join.key)}"
        name += f" ({number + 1})" if any(entry.name == name for entry in entries) else ""
        columns = _joined_columns(join, ("join", number), options.tables[join.table], names[join.table])
        entries.append(Entry(name, ("join", number), join, join.max_age, {join.prefix + c: c for c in columns}))
    for number, aggregate in enumerate(options.aggregate):
        for window, calls in aggregate.by_window():
            entries.append(
                Entry(f"{aggregate.table}.{next(iter(calls))}", ("aggregate", number), aggregate, window, calls)
            )
    return entries


def check_clashes(entries: Iterable[Entry], source: Collection[str]) -> None:
    owners = dict.fromkeys(explicit(source), "the source has")
    for entry in entries:
        table = entry.options.table
        for name in entry.columns:
            if name in owners:
                remedy = "Give it another name."
                if isinstance(entry.options, Join):
                    remedy = f"Set `prefix`, as in `prefix: {table}_`, or leave it out of `columns`."
                raise RuleError(entry.path, f"`{table}` would add a column `{name}`, and {owners[name]} one. {remedy}")
            owners[name] = f"`{entry.path[0]}` number {entry.path[1] + 1} adds"


def source_words(entry: Entry) -> list[str]:
    """For an aggregate of the source's own rows: the words that may name their columns."""
    if not isinstance(entry.options, Aggregate) or entry.options.table != SOURCE:
        return []
    texts = [entry.options.where or "", *(parse_call(text).argument or "" for text in entry.columns.values())]
    return [*entry.options.key.values(), *texts, *(word for text in texts for word in column_tokens(text))]


def late_columns(rules: Rules, joined: Collection[str]) -> set[str]:
    """The columns of `derive` that need a joined column, or replace one. They are computed after the joins."""
    late: set[str] = set()
    for name, text in rules.derive.items():
        if not {name, *column_tokens(text)}.isdisjoint({*joined, *late}):
            late.add(name)
    return late


def early_rules(
    rules: Rules,
    needed: Iterable[str],
    late: Collection[str],
    by_function: Collection[str],
    filters: Sequence[str] = (),
) -> Rules:
    """As few of the source's rules as give the `needed` columns. `by_function` are those that its function makes."""
    names, derive = {*needed, *(word for text in filters for word in column_tokens(text))}, {}
    for name, text in reversed(rules.derive.items()):
        if name in names and name not in late:
            derive[name] = text
            names |= set(column_tokens(text))
    function = None if names.isdisjoint(by_function) else rules.function
    maps = {name: mapping for name, mapping in rules.map.items() if function or name in names}
    return Rules.model_construct(
        map=maps, function=function, derive=dict(reversed(derive.items())), filter=tuple(filters)
    )


def _joined_columns(join: Join, path: tuple[str, int], table: TableRules, names: Sequence[str]) -> list[str]:
    for key in (key for key in join.key.values() if key not in names):
        raise RuleError((*path, "key"), f"the table `{join.table}` has no column `{key}`. {suggest(key, names)}")
    others = [name for name in explicit(names) if name not in (*join.key.values(), table.time)]
    if join.columns is None:
        return others
    columns = []
    for pattern in join.columns:
        if not (found := [pattern] if pattern in names else matching(pattern, others)):
            message = f"the table `{join.table}` has no column `{pattern}`. {suggest(pattern, names)}"
            raise RuleError((*path, "columns"), message)
        columns += found
    return list(dict.fromkeys(columns))
