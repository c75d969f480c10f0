"""Decide which of the previous version's fitted state a build reuses, and why it fits the rest afresh."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

import pyarrow as pa

from etl.errors import InputError
from etl.features.base import Encoder
from etl.features.protocols import CountsIds
from etl.implicit import is_implicit, names_of
from etl.parsing.amounts import NumberFormat
from etl.parsing.words import CODES
from etl.pipeline.fit.fit import ReusedFit, learns
from etl.pipeline.plan.bind import Binding, PinnedColumns
from etl.pipeline.plan.corrections import Correction
from etl.pipeline.plan.diff import PreviousVersion
from etl.pipeline.plan.fingerprint import BUCKET, FILTERS, JOINS, RULES, SOURCE, Fingerprints, feature_part
from etl.rows.numeric_text import formats_of
from etl.sources.base import Categorical
from etl.sources.common_types import is_other_form
from etl.sources.schema import becomes_text, widen
from etl.spec.model import Spec
from etl.storage.records import schema_from_text

_RECOUNTED = "a step gives its ids, and keeps them"
_CONVERSION = re.compile(r"\b((try_|safe_)?cast|concat\w*|array_to_string)\s*\(|::|\|\|", re.IGNORECASE)


def pinned_columns(spec: Spec, fingerprints: Fingerprints, previous: PreviousVersion | None) -> PinnedColumns:
    if previous is None or previous.state is None or spec.update == "refit":
        return PinnedColumns({})
    same = {part for part, value in fingerprints.items() if previous.manifest.recipe.get(part) == value}
    same_joins = previous.manifest.recipe.get(JOINS) == fingerprints.get(JOINS)
    features = {
        name: schema_from_text(feature.inputs).names
        for name, feature in previous.state.features.items()
        if feature_part(name) in same
    }
    rules = previous.state.rule_inputs if {RULES, FILTERS} <= same and same_joins else None
    unchanged = [previous.state.features[name].inputs for name in features] if RULES in same else []
    return PinnedColumns(
        features,
        names_of(schema_from_text(rules)) if rules else None,
        _number_formats(unchanged),
        _number_formats([rules] if rules else []),
    )


def _number_formats(schemas: Sequence[str]) -> dict[str, NumberFormat]:
    return formats_of(field for schema in schemas for field in schema_from_text(schema))


def categorical_columns(spec: Spec, previous: PreviousVersion | None) -> Categorical:
    patterns = list(spec.split.groups) if spec.split else []
    patterns += [
        name for feature in spec.features.values() if feature.traits.categorical for name in feature.named_columns()
    ]
    # A key of `dedup` is a name too, unless a feature takes it for something else.
    taken = [name for feature in spec.features.values() for name in feature.named_columns()]
    keys = (name for rule in spec.dedup for name in rule.patterns if not set(name) & set("*?["))
    patterns += [name for name in keys if not any(fnmatchcase(name, pattern) for pattern in taken)]
    stored_options = previous.state.habits if previous and previous.state else {}
    return Categorical(patterns, {name for name, options in stored_options.items() if CODES in options})


def reused_fit(
    spec: Spec,
    fingerprints: Fingerprints,
    binding: Binding,
    previous: PreviousVersion | None,
    corrections: list[Correction],
    leak: str | None,
    *,
    joins_changed: bool,
) -> ReusedFit:
    """Decide what of the previous fit is kept. `leak` says why rows that it has seen may be held out now."""
    if previous is None:
        return ReusedFit()
    misread = {name for correction in corrections for name in correction.columns}
    changed = {part for part, value in fingerprints.items() if previous.manifest.recipe.get(part) != value}
    before = previous.state.features if previous.state else {}
    fitting = [encoder for encoder in binding.encoders if learns(encoder)]
    if spec.update == "freeze" and leak and fitting:
        raise InputError(
            f"The fitted state holds rows that may no longer be training rows, since {leak}, and `update: freeze` "
            "would keep it. Build once with `update: refit`, or to another output."
        )

    if spec.update != "refit" and RULES not in changed and previous.state and previous.state.rule_inputs:
        _refuse_changed_text(spec, binding, schema_from_text(previous.state.rule_inputs))

    def reason(encoder: Encoder) -> str | None:
        if spec.update == "refit" or previous.state is None:
            return "`update` is `refit`" if spec.update == "refit" else "a file of the last fit is missing"
        if encoder.name not in before or feature_part(encoder.name) in changed:
            return "its options have changed" if encoder.name in before else ""
        if leak or isinstance(encoder, CountsIds):
            return leak or _RECOUNTED
        earlier, read = schema_from_text(before[encoder.name].inputs), previous.state.rules
        touched = {*binding.transforms.made, *read.get("map", ()), *read.get("derive", ())}
        if RULES in changed and ("function" in read or not touched.isdisjoint(earlier.names)):
            return "the rules for its columns have changed"
        if joins_changed and not binding.joined.isdisjoint(earlier.names):
            return "the joins for its columns have changed"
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
        if any(correction.feature == encoder.name for correction in corrections):
            if spec.update == "freeze":
                raise InputError(
                    f"The vocabulary of feature `{encoder.name}` has accents in a form that is no longer stored, and "
                    "`update: freeze` would keep it. Build once with `update: extend`, which gives it new ids."
                )
            return "its vocabulary has decomposed accents"
        sources = {source for name in earlier.names for source in (name, *binding.transforms.origins.get(name, ()))}
        if spec.update != "freeze" and not encoder.vocabularies and not misread.isdisjoint(sources):
            return "its statistics may hold wrong values"
        return None

    reasons = {encoder.name: reason(encoder) for encoder in binding.encoders}
    shared = {encoder.name: {rule.shared for rule in encoder.vocabularies} - {None} for encoder in binding.encoders}
    fresh = {group for name, groups in shared.items() if reasons[name] is not None for group in groups}
    reasons |= {
        name: "it shares a vocabulary with a feature that changed"
        for name, groups in shared.items()
        if groups & fresh and reasons[name] is None
    }
    same_lengths = spec.bucket and BUCKET not in changed and all(reasons[name] is None for name in spec.bucket.names)
    return ReusedFit(
        features={name: before[name] for name, why in reasons.items() if why is None},
        grows=spec.update == "extend",
        buckets=previous.manifest.buckets if same_lengths else None,
        refitted={encoder.name: why for encoder in fitting if (why := reasons[encoder.name]) and why != _RECOUNTED},
        step_ids={name: before[name].vocabularies[0] for name, why in reasons.items() if why == _RECOUNTED},
    )


def _holds_earlier(old: pa.DataType, new: pa.DataType, declared: bool) -> bool:
    """Whether ids stay when a column's type changes. They do when a later file shows numbers to be codes, but not
    when the spec has `declared` them text, since `007` is then another value."""
    is_codes = old in (pa.int64(), pa.float64()) and new == pa.string()
    return widen(old, new) == new or ((is_codes or is_other_form(old, new)) and not declared)


def _refuse_changed_text(spec: Spec, binding: Binding, earlier: pa.Schema) -> None:
    """Fail if `derive` makes text of a column whose type has widened.

    As text, 1 and 1.0 differ, so old and new rows would get different ids and splits for one value.
    """
    transforms = binding.transforms
    widened = {
        field.name: (old, field.type)
        for field in transforms.inputs
        if field.name in earlier.names and (old := earlier.field(field.name).type) not in (field.type, pa.null())
        if not (pa.types.is_integer(old) and (pa.types.is_integer(field.type) or field.type == pa.string()))
    }
    for name, text in spec.derive.items():
        if transforms.made[name] == pa.string() and _CONVERSION.search(text):
            for column in sorted(transforms.origins[name] & widened.keys()):
                old, new = widened[column]
                raise InputError(
                    f"Column `{column}` held {old} and now holds {new}, so `{name}` of `derive` may write its values "
                    f"differently. Fix the new files, or build with `update: refit` for new ids."
                )


def stores_other_types(
    binding: Binding, parse_options: dict[str, tuple[str, ...]], previous: PreviousVersion
) -> str | None:
    """Why the stored segments cannot be kept beside a new one, if that is so."""
    now = dict(zip(binding.schema.names, binding.schema.types, strict=True))
    for field in schema_from_text(previous.manifest.source_schema) if previous.manifest.source_schema else ():
        if is_implicit(field) and field.name in now and not is_implicit(binding.schema.field(field.name)):
            return f"files have a column `{field.name}` of their own now"
        # As text, a cell such as `NA` or `1.50` is another value. Codes are read as the numbers were.
        if becomes_text(field.type, now.get(field.name, field.type)) and CODES not in parse_options.get(field.name, ()):
            return f"column `{field.name}` holds text now"
    for encoder in binding.encoders if previous.state else ():
        assert previous.state is not None
        earlier = schema_from_text(previous.state.features[encoder.name].inputs)
        # Among float64 values, a float32 counts as the number that it prints as, which is not quite the same one.
        pairs = zip(earlier.types, encoder.inputs.types, strict=False)
        widened = any(old in (pa.float16(), pa.float32()) and new != old for old, new in pairs)
        if widened or (encoder.needs.stores_input_types and earlier != encoder.inputs):
            return f"a column of feature `{encoder.name}` has a wider type now"
    return None
