"""Tell from the spec and the listing whether rows that the fitted state has seen may be held out now."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import SOURCE, SPLIT, resolved
from etl.pipeline.plan.rule_changes import rules_changed
from etl.pipeline.prepare.splits import SplitAssigner
from etl.spec.split import TRAIN, Split
from etl.storage.splits import Identity

# The options of a format that can change how a column reads. Those that list columns count only for their own.
_READING = ("types", "missing", "decimal", "day_first", "encoding", "columns", "header", "name_pattern")


def leak_reason(
    found: Comparison, binding: Binding, identity: Identity, cutoffs: tuple[float, ...] | None
) -> str | None:
    """Why all must be fitted afresh. Single rows that move show only once they are read."""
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
    spec = resolved(found.spec, found.snapshot.format)
    if rules_changed(found, binding, names):
        return "the rules for the split's columns have changed"
    by_identity = split.is_random and not split.groups
    if by_identity and identity != before.identity:
        return "the columns that told rows apart are gone"
    read = (
        identity.columns if by_identity else [s for name in names for s in binding.transforms.origins.get(name, [name])]
    )
    if not found.is_unchanged(SOURCE) and _reading(before.spec["source"], read) != _reading(spec["source"], read):
        return "the columns that decide the split are read in another way"
    if same_time:
        was = _training_stretch(SplitAssigner(earlier, binding.field), before.cutoffs or ())
        now = _training_stretch(SplitAssigner(split, binding.field), cutoffs or ())
        if now[0] > was[0] or now[1] < was[1]:
            return "a cut-off has moved across rows that were trained on"
    return None


def _training_stretch(assigner: SplitAssigner, cutoffs: tuple[float, ...]) -> tuple[float, float]:
    edges, place = [-math.inf, *cutoffs, math.inf], assigner.split.names.index(TRAIN)
    return edges[place], edges[place + 1] - assigner.gap


def _reading(source: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    def of_columns(option: Any) -> Any:
        return {name: option[name] for name in names if name in option} if isinstance(option, dict) else option

    return {key: chosen for key in _READING if names and (chosen := of_columns(source.get(key))) not in (None, {})}
