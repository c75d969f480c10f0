"""Collect the words of a spec that may name columns, which a format needs before any column is known."""

from etl.joins.options import SOURCE
from etl.rows.expression import column_tokens
from etl.rows.rules import Rules
from etl.spec.joins import join_options
from etl.spec.model import Spec


def words_in_joins(spec: Spec) -> list[str]:
    """Words that may name columns of a table, and then those that may name the source's."""
    return [*(word for name in spec.tables for word in words_of_table(spec, name)), *source_words_in_joins(spec)]


def source_words_in_joins(spec: Spec) -> list[str]:
    keys = [name for entry in join_options(spec).entries for name in entry.key]
    return [*words_of_table(spec, SOURCE), *keys, *filter(None, [spec.source.time])]


def words_of_table(spec: Spec, name: str) -> list[str]:
    joins = [entry for entry in spec.join if entry.table == name]
    aggregates = [entry for entry in spec.aggregate if entry.table == name]
    texts = [text for entry in aggregates for text in (entry.where or "", *entry.columns.values())]
    names = [column for entry in joins for column in entry.columns or ()]
    names += [column for entry in join_options(spec).entries if entry.table == name for column in entry.key.values()]
    if table := spec.tables.get(name):
        texts += [*table.derive.values(), *table.filter]
        names += [column for column in (table.time, *table.map) if column]
    return [*(word for text in texts for word in column_tokens(text)), *names]


def mentioned_names(spec: Spec) -> list[str]:
    """Words of the spec that may name columns. If a name occurs in two cases, the later wins."""
    conditions = [*spec.derive.values(), *spec.filter, (spec.downsample and spec.downsample.where) or ""]
    named: list[str] = [
        *spec.map,
        *([spec.quality.column] if spec.quality else ()),
        *(spec.decontaminate.searched if spec.decontaminate else ()),
        *(name for rule in spec.dedup for name in rule.named),
        *(name for _, name in spec.deciding_columns),
        *((spec.function and spec.function.columns) or ()),
    ]
    for feature in spec.features.values():
        named += [*feature.traits.default_columns, *feature.named_columns()]
    return [*words_in_joins(spec), *(word for text in conditions for word in column_tokens(text)), *named]


def words_in_rules(rules: Rules) -> list[str]:
    conditions = [*rules.derive.values(), *rules.filter]
    named = [*rules.map, *((rules.function and rules.function.columns) or ())]
    return [*(word for text in conditions for word in column_tokens(text)), *named]
