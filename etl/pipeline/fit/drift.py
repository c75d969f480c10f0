"""Tell when a scaler no longer fits: compare the training rows' moments with those that it was fitted on."""

from collections.abc import Sequence

import numpy as np

from etl.features.base import Encoder, Summary
from etl.features.numbers import moments
from etl.features.state import FeatureState, Measured
from etl.pipeline.context import BuildContext
from etl.pipeline.prepare import summaries
from etl.storage.ahead import prefetched
from etl.storage.records import FileRef, get

# A scaler is fitted again once a mean has moved by so many deviations, or a deviation has changed by this factor.
_MAX_SHIFT, _MAX_FACTOR = 1.0, 4.0
# Changes below this share of a mean come from rounding.
_ROUNDING = 1e-12


def measured(summary: Summary) -> Measured | None:
    """The moments in a feature's summary, if it has any."""
    return _measured(summary) if summary.keys() >= set(moments.KEYS) else None


def _measured(summary: Summary) -> Measured:
    columns = [moments.of_column(summary, j) for j in range(len(summary["count"]))]
    finite = [
        column if column["count"] and np.isfinite([column["mean"], column["std"]]).all() else {} for column in columns
    ]
    return Measured(
        mean=tuple(column.get("mean") for column in finite), std=tuple(column.get("std") for column in finite)
    )


def find_drift(
    context: BuildContext, refs: Sequence[FileRef], features: dict[str, FeatureState]
) -> tuple[dict[str, str], dict[str, Measured]]:
    """Compare `features` with the segments' summaries `refs`.

    Returns the reason for each feature that has drifted, and the moments that each was fitted on. Only the moments are
    merged, which takes far less time than merging sketches.
    """
    sizes, first, merged = [ref.size_bytes for ref in refs], dict[str, Summary](), dict[str, Summary]()
    for data in prefetched(lambda ref: get(context.store_for(ref.path), ref), refs, sizes, context.ahead_bytes):
        for name, summary in summaries.from_bytes(data).items():
            if name in features and summary.keys() >= set(moments.KEYS):
                merged[name] = moments.merge(merged[name], summary) if name in merged else summary
                first.setdefault(name, summary)
    reasons, baselines = {}, {}
    for encoder in context.encoders:
        if (name := encoder.name) in merged:
            baselines[name] = features[name].measured or _in_state(features[name]) or _measured(first[name])
            if reason := _first_change(encoder, baselines[name], _measured(merged[name])):
                reasons[name] = reason
    return reasons, baselines


def _in_state(feature: FeatureState) -> Measured | None:
    """Release 0.2.0 stored no `measured`, but most states have the same figures. After a fitted curve they differ."""
    state = feature.state
    if not state.keys() >= {"mean", "std"} or "moment_error" in state:
        return None
    return Measured(mean=state["mean"], std=state["std"])


def _first_change(encoder: Encoder, before: Measured, now: Measured) -> str | None:
    names = encoder.inputs.names
    for j, (mean, std, new_mean, new_std) in enumerate(zip(before.mean, before.std, now.mean, now.std, strict=True)):
        column = f"`{names[j]}`" if len(names) == len(now.mean) else f"position {j} of `{encoder.name}`"
        if new_mean is None or new_std is None:
            continue
        if mean is None or std is None:
            return f"{column} had no values and has some now"
        if abs(new_mean - mean) > _MAX_SHIFT * std + _ROUNDING * abs(mean):
            return f"the mean of {column} has moved from {mean:.6g} to {new_mean:.6g}, and its deviation was {std:.3g}"
        if max(std, new_std) > _MAX_FACTOR * min(std, new_std) + _ROUNDING * abs(mean):
            return f"the deviation of {column} has gone from {std:.3g} to {new_std:.3g}"
    return None
