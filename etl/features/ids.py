"""What the feature types that give ids share: the reserved ones, and handing ids over as one-hot vectors."""

import numpy as np
import pyarrow as pa

from etl.errors import InputError
from etl.storage.arrays import to_arrow
from etl.storage.columns import Column

MISSING_ID = 1
# Of the types that know no unknown value. 0 is padding.
FIRST_ID = 2
_WIDEST = 100_000


def id_columns(ids: np.ndarray, present: np.ndarray, *, flat: bool) -> pa.Array:
    """`[rows, columns]` numbers from 0 as stored ids."""
    stored = np.where(present, ids + FIRST_ID, MISSING_ID).astype(np.int32)
    return to_arrow(stored[:, 0] if flat else stored)


def as_one_hot(column: Column, cardinalities: tuple[int, ...]) -> Column:
    """The shards keep the ids, and the reader spreads them."""
    if (width := sum(cardinalities) - len(cardinalities)) > _WIDEST:
        raise InputError(
            f"Feature `{column.feature}` would be {width:,} wide as one-hot vectors, and the most is {_WIDEST:,}. "
            "Give it fewer ids, as with `max_size`, or use `encoding: id`."
        )
    return column.model_copy(update={"one_hot": cardinalities, "keys": {}})
