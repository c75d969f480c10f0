"""Bind the joins and aggregates of a spec to the columns of the source and its tables."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import pyarrow as pa

from etl.joins.aggregates import SUMS, result_type
from etl.joins.keys import key_form
from etl.joins.links import Key, Link, LinkKind, Output, TableKey
from etl.joins.names import Entry, check_clashes, early_rules, entries_of, late_columns, source_words
from etl.joins.options import SOURCE, Aggregate, Join, JoinOptions, TableRules, parse_call
from etl.joins.tables import BoundTable, RawColumns, holds_numbers
from etl.joins.times import TimeError, TimeScale
from etl.rows.expression import column_tokens
from etl.rows.rules import Rules
from etl.rows.transforms import RuleError, rule_errors


class BoundJoins:
    """The joins and aggregates, bound to the columns `raw` of each table and of SOURCE. Raises RuleError.

    Only the `wanted` columns are computed, and those that other joins need. If that is None, all aggregates are
    checked, and `field` gives the type of any joined column, but no join's columns are computed.
    """

    def __init__(self, options: JoinOptions, raw: Mapping[str, RawColumns], wanted: Collection[str] | None) -> None:
        self._options, self._raw = options, raw
        used: list[Join | Aggregate] = [*options.join, *(one for one in options.aggregate if _is_wanted(one, wanted))]
        self.tables = {entry.table: self._table(entry.table) for entry in used if entry.table != SOURCE}
        entries = entries_of(options, {name: table.names for name, table in self.tables.items()})
        offered = {name for entry in entries for name in entry.columns}
        maps = {name: mapping for name, mapping in options.source.map.items() if name not in offered}
        first = raw[SOURCE].bind(Rules.model_construct(map=maps, function=options.source.function))
        check_clashes(entries, [*raw[SOURCE].names, *first.made])
        self._entries = {name: entry for entry in entries for name in entry.columns}
        self.names = list(self._entries)
        """All columns that the joins and aggregates offer."""
        self._late, self._by_function = late_columns(options.source, self.names), first.returned
        entries = self._narrowed(entries, wanted)

        needed = [name for entry in entries for name in entry.options.key]
        self.source = self._source(needed, self._early_filters(entries))
        """The source, as far as its keys and its time go."""
        if any(entry.options.table == SOURCE for entry in entries):
            self.tables[SOURCE] = self._history(entries)
        self.scale = self._scale(entries)
        """None if no table has a time."""
        self.links = [self._link(entry) for entry in entries]
        self.schema = pa.schema(output.field for link in self.links for output in link.outputs)
        """The columns that are computed."""
        self.options = self._settled(entries)
        """Options that bind to these same links again, given only the columns of `inputs`."""

    @property
    def inputs(self) -> dict[str, pa.Schema]:
        """By table, the columns that are read. Those of the source include the ones that its own history reads."""
        schemas = {name: table.inputs for name, table in self.tables.items()}
        both = [*schemas.get(SOURCE, ()), *self.source.inputs]
        fields = {field.name: field for field in (*both, *filter(holds_numbers, both))}
        return schemas | {SOURCE: pa.schema(fields.values())}

    def field(self, name: str) -> pa.Field:
        """A column of `names`."""
        entry = self._entries[name]
        if isinstance(entry.options, Join):
            return self.tables[entry.options.table].field(entry.columns[name]).with_name(name)
        return self.schema.field(name)

    def origin(self, name: str) -> tuple[str, str | None]:
        """The table of a column of `names`, and the column there whose values it holds, if there is one."""
        entry = self._entries[name]
        held, table = entry.columns[name], self.tables[entry.options.table]
        column = held if isinstance(entry.options, Join) else (parse_call(held).argument or "").strip('"')
        return table.name, column if column in table.names and column not in table.joined_inputs else None

    def _table(self, name: str) -> BoundTable:
        try:
            return BoundTable(name, self._options.tables[name], self._raw[name])
        except RuleError as error:
            raise RuleError(("tables", name, *error.path), f"`{error.path[0]}` of `{name}`: {error.message}") from None

    def _source(self, needed: Sequence[str], filters: Sequence[str] = ()) -> BoundTable:
        rules = self._options.source
        early = early_rules(rules, [*needed, rules.time or ""], self._late, self._by_function, filters)
        joined = filter(self._is_from_join, self.names)
        return BoundTable(SOURCE, early, self._raw[SOURCE], {name: partial(self.field, name) for name in joined})

    def _early_filters(self, entries: Sequence[Entry]) -> list[str]:
        """The source's filters that need no joined column. The rows that they drop are not joined, unless other rows'
        aggregates read their joined columns."""
        if any(self._is_from_join(word) for entry in entries for word in source_words(entry)):
            return []
        later = {*self.names, *self._late}
        return [text for text in self._options.source.filter if later.isdisjoint(column_tokens(text))]

    def _history(self, entries: Sequence[Entry]) -> BoundTable:
        """The source as the table of its own aggregates. If they read joined columns, it needs the joins' keys too."""
        words = [word for entry in entries for word in source_words(entry)]
        joins = [entry.options for entry in entries if entry.path[0] == "join" and any(map(self._is_from_join, words))]
        keys = [name for join in joins for name in join.key if name not in self._entries]
        table = self._source([*words, *keys])
        for name in (name for name in keys if name in table.names):
            table.field(name)
        return table

    def _is_from_join(self, name: str) -> bool:
        return name in self._entries and isinstance(self._entries[name].options, Join)

    def _narrowed(self, entries: list[Entry], wanted: Collection[str] | None) -> list[Entry]:
        """The entries with only the columns to compute. A join stays without any, since it counts its matches."""
        needed, narrowed = set(wanted or ()), list[Entry]()
        for entry in reversed(entries):
            options, keeps_all = entry.options, wanted is None and isinstance(entry.options, Aggregate)
            columns = {name: held for name, held in entry.columns.items() if keeps_all or name in needed}
            if columns or isinstance(options, Join):
                narrowed.insert(0, entry._replace(columns=columns))
                needed |= {*options.key, *filter(self._is_from_join, source_words(narrowed[0]))}
        return narrowed

    def _rules(self, table: str) -> TableRules:
        return self._options.source if table == SOURCE else self._options.tables[table]

    def _scale(self, entries: Sequence[Entry]) -> TimeScale | None:
        if not (timed := [name for name in self.tables if self._rules(name).time]):
            return None
        sides, fields = [self.source, *(self.tables[name] for name in timed)], {}
        for side in sides:
            name = self._rules(side.name).time or ""
            with rule_errors(*_path_of(side.name), "time"):
                if side.name == SOURCE and (name in self._late or name in self._entries):
                    raise ValueError(f"the joins need the time, so `{name}` cannot come from a joined column")
                fields[side.name] = side.field(name)
        lengths = [*(entry.window for entry in entries), *(self._rules(name).delay for name in timed)]
        try:
            scale = TimeScale.of(fields, list(filter(None, lengths)), self._options.zoned)
        except TimeError as error:
            raise RuleError((*_path_of(error.table), "time"), f"{error.message}.") from None
        for side in sides:
            rules = self._rules(side.name)
            with rule_errors(*_path_of(side.name), "delay"):
                side.set_time(rules.time or "", scale, scale.length(rules.delay) if rules.delay else 0)
        return scale

    def _link(self, entry: Entry) -> Link:
        options, table = entry.options, self.tables[entry.options.table]
        scale = self.scale if self._rules(table.name).time else None
        with rule_errors(*entry.path, "key"):
            pairs = [(self._key_field(entry, ours), table.field(theirs)) for ours, theirs in options.key.items()]
            forms = tuple(key_form(ours, theirs, table.name) for ours, theirs in pairs)
        with rule_errors(*entry.path, "max_age" if isinstance(options, Join) else "window"):
            window = scale.length(entry.window) if scale and entry.window else None
        kind: LinkKind
        last: int | None
        if isinstance(options, Join):
            kind, last, condition = "as-of join" if scale else "lookup", 1, None
            values = {name: table.add_value(column, None) for name, column in entry.columns.items()}
            outputs = [Output(value.with_name(name), "last", value.name) for name, value in values.items()]
        else:
            with rule_errors(*entry.path, "where"):
                kind, last, condition = "aggregate", options.last, options.where and table.add_condition(options.where)
            outputs = [_output(entry, name, table, condition) for name in entry.columns]
        theirs, unmatched = Key(tuple(options.key.values()), forms), getattr(options, "unmatched", "keep")
        ours, table_key = Key(tuple(options.key), forms), TableKey(table.name, theirs)
        link = Link(entry.name, kind, ours, table_key, scale, window, last, condition, tuple(outputs), unmatched)
        table.add_link(theirs, link.values, condition, is_unique=kind == "lookup")
        return link

    def _key_field(self, entry: Entry, name: str) -> pa.Field:
        giver = self._entries.get(name)
        if giver and (giver.path[0] != "join" or (entry.path[0] == "join" and giver.path >= entry.path)):
            raise ValueError(f"`{name}` is added later. A key can come from the source, or from an earlier `join`")
        if name in self._late and name not in self.source.names:
            raise ValueError(f"`derive` makes `{name}` from a joined column, after the joins. Derive it in that table")
        return self.source.field(name)

    def _settled(self, entries: Sequence[Entry]) -> JoinOptions:
        joins = [
            entry.options.model_copy(update={"columns": tuple(entry.columns.values())})
            for entry in entries
            if isinstance(entry.options, Join)
        ]
        early = [self.source.rules, *([self.tables[SOURCE].rules] if SOURCE in self.tables else [])]
        given = self._options.source
        kept = {
            "map": {name: mapping for name, mapping in given.map.items() if any(name in rules.map for rules in early)},
            "function": next((rules.function for rules in early if rules.function), None),
            "filter": self.source.rules.filter,
            "derive": {name: text for name, text in given.derive.items() if any(name in r.derive for r in early)},
        }
        return self._options.model_copy(update={"join": tuple(joins), "source": given.model_copy(update=kept)})


def _is_wanted(aggregate: Aggregate, wanted: Collection[str] | None) -> bool:
    return wanted is None or any(name in wanted for _, calls in aggregate.by_window() for name in calls)


def _path_of(table: str) -> tuple[str, ...]:
    return (SOURCE,) if table == SOURCE else ("tables", table)


def _output(entry: Entry, name: str, table: BoundTable, condition: str | None) -> Output:
    function, argument = parse_call(text := entry.columns[name])
    with rule_errors(*entry.path, "columns", name):
        if argument is None:
            return Output(pa.field(name, pa.int64()), function, None)
        if function in (*SUMS, "min", "max"):
            argument = table.as_number(argument, only_amounts=function not in SUMS)
        value = table.add_value(argument, condition)
        try:
            return Output(pa.field(name, result_type(function, value.type)), function, value.name)
        except ValueError as needed:
            message = f"`{text}` needs {needed}, and `{argument}` holds {value.type}."
            raise ValueError(f"{message} Convert it, as in `cast({argument} as double)`") from None
