"""Run a drafted feature on rows of the sample, to tell the user what a build would reject."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.base import Assets
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder
from etl.features.protocols import row_lengths
from etl.features.registry import FEATURES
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


def try_feature(
    options: dict[str, Any], rows: pa.Table, folder: str = ".", assets: Assets | None = None, links: Links | None = None
) -> Trial:
    """Encode `rows`. `assets` override the feature's, and `links` finds linked files. Raises OptionError."""
    kind = FEATURES.get(options["type"])
    assert kind is not None
    feature = kind.model_validate(options)
    columns = feature.inputs(rows.column_names)
    if not len(rows):
        return Trial(columns, 0)
    batch, ledger = rows.select(columns).combine_chunks().to_batches()[0], Ledger(len(rows))
    encoder = feature.encoder("trial", batch.schema, {**feature.assets(folder), **(assets or {})})
    if isinstance(encoder, LoadingEncoder):
        ledger.loaded = {encoder.name: list(encoder.load(batch, links or Links(), filters=True))}
    lengths = row_lengths(encoder, encoder.prepare(batch, ledger))
    rejected: dict[str, tuple[int, str]] = {}
    for rejection in ledger.rejections:
        detail = rejection.detail(int(rejection.rows[0])) if callable(rejection.detail) else rejection.detail
        count, first = rejected.get(rejection.reason, (0, detail))
        rejected[rejection.reason] = count + len(rejection.rows), first
    longest = 0 if lengths is None else int(np.max(lengths[ledger.kept], initial=0))
    return Trial(columns, len(rows), rejected, longest)


def remark_on_rejections(sample: Sample, feature: str, trial: Trial) -> None:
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
        conditions, why = draft.keys.get("filter", ([], "guess: rows with nothing to train on are left out"))
        draft.keys["filter"] = [*conditions, condition], f"{why}. {finding}"
    else:
        sample.remarks.append(f"{finding}. A build rejects them, and lists them.")
