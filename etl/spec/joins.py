"""Check `tables`, `join` and `aggregate` against one another, before any file is read."""

from etl.errors import suggest
from etl.joins.options import SOURCE, Aggregate, Join, JoinOptions, TableRules
from etl.spec.model import Spec
from etl.spec.problems import Problems


def check_joins(spec: Spec, problems: Problems) -> None:
    if SOURCE in spec.tables:
        problems.add(
            ("tables", SOURCE), f"`{SOURCE}` is the name of the source's own rows. Name the table differently."
        )
    entries: list[tuple[tuple[str, int], Join | Aggregate]] = [
        *((("join", number), entry) for number, entry in enumerate(spec.join)),
        *((("aggregate", number), entry) for number, entry in enumerate(spec.aggregate)),
    ]
    for path, entry in entries:
        _check_entry(spec, path, entry, problems)
    if all(entry.table in (*spec.tables, SOURCE) for _, entry in entries):
        for name in spec.tables.keys() - {SOURCE, *(entry.table for _, entry in entries)}:
            problems.add(("tables", name), f"no `join` or `aggregate` uses the table `{name}`. Use it, or remove it.")


def join_options(spec: Spec) -> JoinOptions:
    source = TableRules(map=spec.map, function=spec.function, derive=spec.derive, time=spec.source.time)
    tables = {
        name: TableRules(**{key: getattr(table, key) for key in TableRules.model_fields})
        for name, table in spec.tables.items()
    }
    return JoinOptions(source=source, tables=tables, join=spec.join, aggregate=spec.aggregate)


def _check_entry(spec: Spec, path: tuple[str, int], entry: Join | Aggregate, problems: Problems) -> None:
    name, known = entry.table, [*spec.tables, *([SOURCE] if isinstance(entry, Aggregate) else [])]
    if name == SOURCE and isinstance(entry, Join):
        problems.add(
            (*path, "table"), "a row would be joined to itself. Use `aggregate` with `last(x)` for the one before."
        )
    elif name not in known:
        problems.add((*path, "table"), f"there is no table `{name}` in `tables`. {suggest(name, known)}")
    elif spec.source.time is None and (name == SOURCE or spec.tables[name].time):
        seen = "its own rows" if name == SOURCE else f"the table `{name}`, which has a `time`,"
        problems.add(
            path,
            f"a row may see {seen} only in its past, so `source` needs a `time` too: the column that says when each "
            "row's prediction is made.",
        )
    elif name != SOURCE and spec.tables[name].time is None:
        for key in ("max_age", "window"):
            if getattr(entry, key, None) is not None:
                problems.add((*path, key), f"`{key}` needs the time of each row. Give the table `{name}` a `time`.")
