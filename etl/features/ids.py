"""The reserved ids and the one-hot encoding, shared by the feature types that produce ids."""

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.features.base import Encoder, Fitted
from etl.features.protocols import plain_column
from etl.storage.arrays import to_arrow
from etl.storage.columns import Column

MISSING_ID = 1
# The first ordinary id of the feature types that have no id for unknown values. 0 is padding.
FIRST_ID = 2
_MAX_WIDTH = 100_000


def id_columns(ids: np.ndarray, present: np.ndarray, *, flat: bool) -> pa.Array:
    """Turn a `[rows, columns]` matrix of numbers from 0 into stored ids."""
    stored = np.where(present, ids + FIRST_ID, MISSING_ID).astype(np.int32)
    return to_arrow(stored[:, 0] if flat else stored)


class IdEncoder(Encoder):
    """An encoder of ids that can be batched as one-hot vectors. The shards store ids, and the reader expands them."""

    one_hot = False

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        if not self.one_hot:
            return plain_column(self, column)
        cardinalities = fitted.cardinalities or tuple(fitted.state["cardinalities"])
        if (width := sum(cardinalities) - len(cardinalities)) > _MAX_WIDTH:
            raise InputError(
                f"Feature `{self.name}` would be {width:,} wide as one-hot vectors, and the most is {_MAX_WIDTH:,}. "
                "Give it fewer ids, as with `max_size`, or use `encoding: id`."
            )
        return plain_column(self, column).model_copy(update={"one_hot": cardinalities, "keys": {}})
