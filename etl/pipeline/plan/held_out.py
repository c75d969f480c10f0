"""Tell from the spec and the listing whether rows that the fitted state has seen may be held out now."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from etl.joins.options import SOURCE
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import SPLIT, blocks_of, resolved
from etl.pipeline.plan.rule_changes import rules_behind, rules_changed
from etl.pipeline.plan.source_entry import ProbedSource
from etl.pipeline.prepare.splits import SplitAssigner
from etl.spec.split import TRAIN, Split
from etl.storage.splits import Identity

# The options of a format that can change how a column reads. Those that list columns count only for their own.
_READING = ("types", "missing", "decimal", "day_first", "encoding", "columns", "header", "name_pattern")


def leak_reason(
    found: Comparison,
    binding: Binding,
    sources: Mapping[str, ProbedSource],
    identities: Mapping[str, Identity],
    cutoffs: tuple[float, ...] | None,
) -> str | None:
    """Why everything must be fitted afresh, or None. Single rows that change split are found later, once read."""
    if found.previous is None:
        return None
    if moved := found.previous.left_training(found.snapshot.files):
        return f"{moved} was trained on and is in `{moved.split}` now"
    before, split = found.previous.manifest, found.spec.split
    earlier = Split.model_validate(before.spec["split"]) if before.spec.get("split") else None
    same_time = split and earlier and split.time is not None and split.time == earlier.time
    if not (found.is_unchanged(SPLIT) or same_time):
        return "the split has changed"
    if not (split and earlier):
        return None
    names = {name for key, name in split.columns if key != "stratify"}
    if rules_changed(found, binding, names):
        return "the rules for the split's columns have changed"
    read = [source for name in names for source in binding.transforms.origins.get(name, [name])]
    by_identity = split.is_random and not split.groups
    for name, identity in identities.items():
        if reason := _in_source(found, name, sources.get(name), identity if by_identity else None, read):
            return reason
    for file, source in found.previous.changed_source(found.snapshot.files):
        if not by_identity or identities[file.source] != found.previous.identity_of(source):
            return f"{file} was trained on, and is in another source now"
    return cutoff_leak(found, binding, cutoffs or ()) if same_time else None


def cutoff_leak(found: Comparison, binding: Binding, cutoffs: tuple[float, ...]) -> str | None:
    """As `leak_reason`, where the previous version was split by the same column of times."""
    assert found.previous is not None
    assert found.spec.split is not None
    before = found.previous.manifest
    earlier = Split.model_validate(before.spec["split"])
    was = _training_stretch(SplitAssigner(earlier, binding.field), before.cutoffs or ())
    now = _training_stretch(SplitAssigner(found.spec.split, binding.field), cutoffs)
    return "a cut-off has moved across rows that were trained on" if now[0] > was[0] or now[1] < was[1] else None


def _in_source(
    found: Comparison, name: str, source: ProbedSource | None, identity: Identity | None, read: Collection[str]
) -> str | None:
    """`leak_reason` for one source. Its rows are split by `identity`, or without one by the columns `read`."""
    assert found.previous is not None
    earlier = found.previous.predecessor(name, found.files_of(name))
    if earlier is None or (earlier != name and earlier in found.source_names):
        return None
    if identity and identity != found.previous.identity_of(earlier):
        return "the columns that told rows apart are gone"
    if found.is_read_alike(name):
        return None
    before = blocks_of(found.previous.manifest.spec)[earlier]
    now = blocks_of(resolved(found.spec, found.snapshot.format))[name]
    if not identity:
        rules, words = rules_behind(now, read)
        # Which columns an earlier function made is not recorded.
        by_function = before.get("function") not in (None, now.get("function"))
        by_function |= bool(source and not words.isdisjoint(map(str.casefold, source.transforms.returned)))
        if by_function or (earlier != name and SOURCE in read) or rules != rules_behind(before, read)[0]:
            return f"the rules of the source `{name or earlier}` for the split's columns have changed"
        read = [own for column in read for own in source.transforms.origins.get(column, [column])] if source else read
    columns = identity.columns if identity else read
    if _reading(before, columns) != _reading(now, columns):
        return "the columns that decide the split are read in another way"
    return None


def _training_stretch(assigner: SplitAssigner, cutoffs: tuple[float, ...]) -> tuple[float, float]:
    edges, place = [-math.inf, *cutoffs, math.inf], assigner.split.names.index(TRAIN)
    return edges[place], edges[place + 1] - assigner.gap


def _reading(source: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    def of_columns(option: Any) -> Any:
        return {name: option[name] for name in names if name in option} if isinstance(option, dict) else option

    return {key: chosen for key in _READING if names and (chosen := of_columns(source.get(key))) not in (None, {})}
