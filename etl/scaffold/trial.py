"""Run a drafted feature on rows of the sample, to tell the user what a build would reject."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder
from etl.features.protocols import row_lengths
from etl.features.registry import FEATURES
from etl.features.tokens.text import Text
from etl.scaffold.draft import Draft, quoted
from etl.scaffold.sample import Sample
from etl.storage.links import Links

# A build rejects up to 10% of its records, and the sample's share is an estimate.
_FILTERED_SHARE = 0.08
_SMALLEST_JUDGED_FILE = 20


@dataclass(frozen=True)
class Trial:
    columns: list[str]
    """The columns that the feature reads."""
    rows: int
    rejected: dict[str, tuple[int, str]] = field(default_factory=dict)
    """By reason: the number of rows, and the detail of the first."""
    longest: int = 0
    """The length of the longest row that was kept."""
    filtered: dict[str, int] = field(default_factory=dict)
    counts: dict[str, int] = field(default_factory=dict)


def try_feature(
    options: dict[str, Any], rows: pa.Table, folder: str = ".", links: Links | None = None, name: str = "trial"
) -> Trial:
    """Encode `rows` as the feature `name`. `links` finds linked files. Raises OptionError."""
    kind = FEATURES.get(options["type"])
    assert kind is not None
    given = kind.model_validate(options)
    features = given.expanded(name) if isinstance(given, Text) else {name: given}
    inputs = {name: feature.inputs(rows.column_names) for name, feature in features.items()}
    columns = list(dict.fromkeys(column for names in inputs.values() for column in names))
    if not len(rows):
        return Trial(columns, 0)
    ledger, all_lengths = Ledger(len(rows)), []
    for name, feature in features.items():
        batch = rows.select(inputs[name]).combine_chunks().to_batches()[0]
        encoder = feature.encoder(name, batch.schema, feature.assets(folder))
        if isinstance(encoder, LoadingEncoder):
            ledger.loaded = {name: list(encoder.load(batch, links or Links(), filters=True))}
        prepared = encoder.prepare(batch, ledger)
        all_lengths.append(None if encoder.needs.splits_records else row_lengths(encoder, prepared))
    rejected: dict[str, tuple[int, str]] = {}
    for rejection in ledger.rejections:
        detail = rejection.detail(int(rejection.rows[0])) if callable(rejection.detail) else rejection.detail
        count, first = rejected.get(rejection.reason, (0, detail))
        rejected[rejection.reason] = count + len(rejection.rows), first
    longest = 0 if all_lengths[0] is None else int(np.max(all_lengths[0][ledger.kept], initial=0))
    return Trial(columns, len(rows), rejected, longest, dict(ledger.filtered), ledger.counters())


def record_trial(draft: Draft, sample: Sample, feature: str, trial: Trial) -> None:
    draft.columns[feature] = trial.columns
    if "tokenizer" in draft.features[feature][0]:
        draft.tried_rows = trial.rows
        draft.counts.update(trial.counts)
    sample.remarks += [
        f"Feature `{feature}` leaves out {count:,} of {trial.rows:,} rows tried: {reason}."
        for reason, count in trial.filtered.items()
    ]
    sample.remarks += [
        f"Feature `{feature}` rejects {count:,} of {trial.rows:,} rows tried: {reason}"
        + (f" ({detail})." if detail else ".")
        for reason, (count, detail) in trial.rejected.items()
    ]


def filter_missing(draft: Draft, sample: Sample, column: str, *, text: bool = False) -> None:
    """Filter out the rows that lack a label or a text, if they are too many for a build to reject.

    A filter would also hide a file that has lost the column, so none is written where a build needs none, or where the
    sample shows such a file.
    """
    values = sample.rows[column]
    absent = pc.equal(pc.binary_length(values), 0).fill_null(True) if text else pc.is_null(values, nan_is_null=True)
    missing = absent.to_numpy()
    if not missing.any():
        return
    finding = f"{missing.sum():,} of {len(missing):,} rows lack `{column}`"
    rows, lacking = np.bincount(sample.file_numbers), np.bincount(sample.file_numbers, missing)
    lost = np.flatnonzero((rows >= _SMALLEST_JUDGED_FILE) & (2 * lacking > rows))
    condition = f"length({quoted(column)}) > 0" if text else f"{quoted(column)} is not null"
    if len(lost) and len(lost) < np.count_nonzero(rows):
        sample.remarks.append(
            f"{finding}, among them most of {sample.read_files[lost[0]].name}, so a build will stop. If that is as it "
            f"should be, add `filter: {condition}`."
        )
    elif missing.mean() > _FILTERED_SHARE:
        draft.add_filter(condition, finding)
    else:
        sample.remarks.append(f"{finding}. A build rejects them, and lists them.")
