"""Tell whether a change of the rules or the joins can change some columns, which an unrelated rule cannot."""

from collections.abc import Collection, Mapping
from typing import Any

from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import FUNCTION_INPUTS, JOINS, RULES, resolved
from etl.pipeline.plan.mentioned import source_words_in_joins
from etl.rows.expression import column_tokens


def rules_changed(found: Comparison, binding: Binding, names: Collection[str]) -> bool:
    """Whether these columns are made in another way than in the previous version."""
    changed, words = _own_rules_changed(found, binding, names)
    return changed or (not words.isdisjoint(map(str.casefold, binding.joined)) and joins_changed(found, binding))


def joins_changed(found: Comparison, binding: Binding) -> bool:
    """Whether the joins have changed, or the rules for the source's columns that they read."""
    if not found.is_unchanged(JOINS):
        return True
    if not binding.joins or found.is_unchanged(RULES):
        return False
    return _own_rules_changed(found, binding, source_words_in_joins(found.spec))[0]


def _own_rules_changed(found: Comparison, binding: Binding, names: Collection[str]) -> tuple[bool, set[str]]:
    assert found.previous is not None
    before, now = found.previous.manifest.spec, resolved(found.spec, found.snapshot.format)
    rules, words = rules_behind(now, names)
    same_function = found.is_unchanged(RULES) and found.is_unchanged(FUNCTION_INPUTS)
    # Which columns an earlier function made is not recorded.
    lost_function = bool(before.get("function")) and before["function"] != now["function"]
    by_function = lost_function or not words.isdisjoint(map(str.casefold, binding.transforms.returned))
    return rules != rules_behind(before, names)[0] or (by_function and not same_function), words


def rules_behind(spec: Mapping[str, Any], names: Collection[str]) -> tuple[list[dict[str, Any]], set[str]]:
    """The entries of `derive` and `map` that make these columns, and the words that may name columns behind them."""
    words, derive = set(map(str.casefold, names)), {}
    for name, text in reversed((spec.get("derive") or {}).items()):
        if name.casefold() in words:
            derive[name] = text
            words |= set(map(str.casefold, column_tokens(text)))
    maps = {name: values for name, values in (spec.get("map") or {}).items() if name.casefold() in words}
    # C4 edits its column.
    quality = spec.get("quality") or {}
    edits = [rules for rules in quality.get("rules", ()) if "c4" in rules and quality["column"].casefold() in words]
    return [derive, maps, *edits], words
