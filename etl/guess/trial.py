"""Run a drafted feature on rows of the sample, to tell the user what a build would reject."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.base import Assets
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder
from etl.features.registry import FEATURES
from etl.guess.sample import Sample
from etl.storage.links import Links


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
    """`assets` replace those of the feature, and `links` finds the files that rows name. Raises OptionError."""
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
    lengths = encoder.lengths(encoder.prepare(batch, ledger))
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


def missing_texts(values: pa.Array) -> int:
    """The number of texts that are null or empty."""
    return int(pc.equal(pc.binary_length(values), 0).fill_null(True).true_count)
