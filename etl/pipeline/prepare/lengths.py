"""The lengths by which rows are put in buckets."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from etl.features.protocols import row_lengths
from etl.pipeline.context import BuildContext
from etl.storage.arrays import to_arrow, to_numpy

_STAGED = "__length/{}"


def bucket_lengths(context: BuildContext, prepared: Mapping[str, pa.Array]) -> list[np.ndarray]:
    """The rows' lengths in each bucketed feature. For a pair of rows, that is the longer one's."""
    return list(_lengths(context, prepared).values())


def staged_lengths(context: BuildContext, prepared: Mapping[str, pa.Array]) -> dict[str, pa.Array]:
    """Columns to stage, so that `bucket_lengths` needs no large value."""
    lengths = _lengths(context, prepared) if context.large_encoders else {}
    return {_STAGED.format(name): to_arrow(found) for name, found in lengths.items()}


def _lengths(context: BuildContext, prepared: Mapping[str, pa.Array]) -> dict[str, np.ndarray]:
    encoders, lengths = {encoder.name: encoder for encoder in context.encoders}, {}
    for name in context.spec.bucket.names if context.spec.bucket else ():
        staged = prepared.get(_STAGED.format(name))
        if (found := row_lengths(encoders[name], prepared[name]) if staged is None else to_numpy(staged)) is not None:
            lengths[name] = found
    return lengths
