"""What a build takes over from the fit of the version before it, and why it does not take the rest."""

import re
from collections.abc import Sequence

import pyarrow as pa

from etl.errors import InputError
from etl.features.base import Encoder
from etl.features.category import Category
from etl.features.cross import Cross
from etl.features.hashed import Hash
from etl.features.label import Label
from etl.features.protocols import CountsIds
from etl.pipeline.binding import Binding, Settled
from etl.pipeline.fit import Heritage, learns
from etl.pipeline.past import Past
from etl.pipeline.recipe import BUCKET, FILTERS, RULES, SOURCE, SPLIT, Recipe, feature_part
from etl.rows.numeric_text import formats_of
from etl.sources.base import Categorical, Probe
from etl.sources.schema import widen
from etl.spec.model import Spec
from etl.spelling.amounts import NumberFormat
from etl.spelling.words import CODES, YEARS_FROM
from etl.storage.records import schema_from_text

_CONVERSION = re.compile(r"\b((try_|safe_)?cast|concat\w*|array_to_string)\s*\(|::|\|\|", re.IGNORECASE)


def settled_columns(spec: Spec, recipe: Recipe, past: Past | None) -> Settled:
    if past is None or past.state is None or spec.update == "refit":
        return Settled({})
    same = {part for part, own in recipe.items() if past.manifest.recipe.get(part) == own}
    features = {
        name: schema_from_text(feature.inputs).names
        for name, feature in past.state.features.items()
        if feature_part(name) in same
    }
    rules = past.state.rule_inputs if {RULES, FILTERS} <= same else None
    unchanged = [past.state.features[name].inputs for name in features] if RULES in same else []
    return Settled(
        features,
        schema_from_text(rules).names if rules else None,
        _number_formats(unchanged),
        _number_formats([rules] if rules else []),
    )


def _number_formats(schemas: Sequence[str]) -> dict[str, NumberFormat]:
    return formats_of(field for schema in schemas for field in schema_from_text(schema))


def categorical_columns(spec: Spec, past: Past | None) -> Categorical:
    patterns = [spec.split.by] if spec.split and spec.split.by else []
    for feature in spec.features.values():
        if isinstance(feature, Category | Cross | Hash | Label):
            patterns += [feature.column] if feature.column is not None else getattr(feature, "columns", ())
    habits = past.state.habits if past and past.state else {}
    return Categorical(patterns, {name for name, own in habits.items() if CODES in own})


def known_types(known: pa.Schema, probes: Sequence[Probe]) -> pa.Schema:
    """The types of the last version's columns, with text for the numbers that new files show to be codes."""
    codes = {name for probe in probes for name, habits in probe.habits.items() if CODES in habits}
    return pa.schema(field.with_type(pa.string()) if field.name in codes else field for field in known)


def heritage_of(spec: Spec, recipe: Recipe, binding: Binding, past: Past | None, misread: set[str]) -> Heritage:
    """`misread` are the columns whose values an earlier release may have got wrong."""
    if past is None:
        return Heritage()
    changed = {part for part, own in recipe.items() if past.manifest.recipe.get(part) != own}
    before = past.state.features if past.state else {}
    fitting = [encoder for encoder in binding.encoders if learns(encoder)]
    if spec.update == "freeze" and SPLIT in changed and fitting:
        raise InputError(
            "The split has changed, so the fitted state holds rows that may no longer be training rows, and `update: "
            "freeze` would keep it. Build once with `update: refit`, or to another output."
        )

    if spec.update != "refit" and RULES not in changed and past.state and past.state.rule_inputs:
        _refuse_respelling(spec, binding, schema_from_text(past.state.rule_inputs))

    def reason(encoder: Encoder) -> str | None:
        if spec.update == "refit" or past.state is None:
            return "`update` is `refit`" if spec.update == "refit" else "a file of the last fit is missing"
        if encoder.name not in before or feature_part(encoder.name) in changed:
            return "its options have changed" if encoder.name in before else ""
        if SPLIT in changed or isinstance(encoder, CountsIds):
            return "the split has changed" if SPLIT in changed else "its ids come from the source"
        earlier, read = schema_from_text(before[encoder.name].inputs), past.state.rules
        touched = {*binding.shaper.made, *read.get("map", ()), *read.get("derive", ())}
        if RULES in changed and ("function" in read or not touched.isdisjoint(earlier.names)):
            return "the rules for its columns have changed"
        pairs = zip(earlier.types, encoder.inputs.types, strict=False)
        if earlier.names != encoder.inputs.names or not all(
            _holds_earlier(old, new, SOURCE in changed) for old, new in pairs
        ):
            if spec.update == "freeze" and learns(encoder):
                raise InputError(
                    f"A column of feature `{encoder.name}` has another type now, which its fitted state does not hold, "
                    "and `update: freeze` would keep it. Build once with `update: refit`, or to another output."
                )
            return "its columns have changed"
        sources = {source for name in earlier.names for source in (name, *binding.shaper.origins.get(name, ()))}
        if spec.update != "freeze" and not encoder.vocabularies and not misread.isdisjoint(sources):
            return "its statistics may hold wrong values"
        return None

    reasons = {encoder.name: reason(encoder) for encoder in binding.encoders}
    shared = {encoder.name: {rule.shared for rule in encoder.vocabularies} - {None} for encoder in binding.encoders}
    fresh = {group for name, groups in shared.items() if reasons[name] is not None for group in groups}
    reasons |= {
        n: "it shares a vocabulary with a feature that changed"
        for n, own in shared.items()
        if own & fresh and reasons[n] is None
    }
    same_lengths = spec.bucket and BUCKET not in changed and reasons[spec.bucket.feature] is None
    return Heritage(
        features={name: before[name] for name, why in reasons.items() if why is None},
        grows=spec.update == "extend",
        buckets=past.manifest.buckets if same_lengths else None,
        refitted={encoder.name: why for encoder in fitting if (why := reasons[encoder.name])},
    )


def _holds_earlier(old: pa.DataType, new: pa.DataType, declared: bool) -> bool:
    """Numbers become text when a later file shows them to be codes, and each keeps its id. Not so where
    the spec has `declared` them text, which spells `007` otherwise."""
    return widen(old, new) == new or (old in (pa.int64(), pa.float64()) and new == pa.string() and not declared)


def _refuse_respelling(spec: Spec, binding: Binding, earlier: pa.Schema) -> None:
    """As text, 1 and 1.0 differ, so old and new rows would get different ids and splits for one value."""
    shaper = binding.shaper
    widened = {
        field.name: (old, field.type)
        for field in shaper.inputs
        if field.name in earlier.names and (old := earlier.field(field.name).type) not in (field.type, pa.null())
        if not (pa.types.is_integer(old) and pa.types.is_integer(field.type))
    }
    for name, text in spec.derive.items():
        if shaper.made[name] == pa.string() and _CONVERSION.search(text):
            for column in sorted(shaper.origins[name] & widened.keys()):
                old, new = widened[column]
                raise InputError(
                    f"Column `{column}` held {old} and now holds {new}, so `{name}` of `derive` may spell its values "
                    f"differently. Mend the new files, or build with `update: refit` for new ids."
                )


def habits_of(binding: Binding, probes: Sequence[Probe], past: Past | None) -> dict[str, tuple[str, ...]]:
    """Those of the columns that are read, in the files of this build or of an earlier one."""
    latest = [probe.habits for probe in probes if probe.habits]
    # These habits follow from the spec, which may have changed, and the files of this build state them afresh.
    restated = {name for own in latest for name in own}
    earlier = {
        name: tuple(habit for habit in own if name not in restated or not habit.startswith((CODES, YEARS_FROM)))
        for name, own in (past.state.habits if past and past.state else {}).items()
    }
    every = [earlier, *latest]
    seen = {name: {own[name] for own in every if name in own} for name in binding.schema.names}
    return {name: tuple(sorted({habit for each in own for habit in each})) for name, own in seen.items() if own}


def stores_other_types(binding: Binding, past: Past) -> str | None:
    """Why no stored segment can stand beside a new one, if that is so."""
    for encoder in binding.encoders if past.state else ():
        assert past.state is not None
        earlier = schema_from_text(past.state.features[encoder.name].inputs)
        # Among float64 values, a float32 counts as the number that it prints as, which is not quite the same one.
        pairs = zip(earlier.types, encoder.inputs.types, strict=False)
        widened = any(old in (pa.float16(), pa.float32()) and new != old for old, new in pairs)
        if widened or (encoder.needs.stores_input_types and earlier != encoder.inputs):
            return f"a column of feature `{encoder.name}` has a wider type now"
    return None
