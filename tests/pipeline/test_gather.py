import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.pipeline.gather import Pile

SMALL = st.integers(0, 99)
KINDS = [
    (pa.list_(pa.int16()), st.lists(SMALL)),
    (pa.list_(pa.field("element", pa.float64(), nullable=False)), st.lists(SMALL)),
    (pa.list_(pa.list_(pa.float32(), 2)), st.lists(st.tuples(SMALL, SMALL))),
    (pa.list_(pa.uint8()), st.none() | st.lists(st.none() | SMALL)),
    (pa.list_(pa.bool_()), st.lists(st.booleans())),
]


@pytest.mark.parametrize(("kind", "values"), KINDS, ids=[str(kind) for kind, _ in KINDS])
@given(data=st.data())
def test_it_gives_the_bytes_that_arrow_does(kind, values, data):
    column = pa.array(data.draw(st.lists(values, min_size=2)), kind)
    rows = pa.record_batch({"lists": column, "n": range(len(column))}).slice(1)
    indices = np.array(data.draw(st.lists(st.integers(0, len(rows) - 1))), np.int64)
    assert Pile([rows]).take(indices).serialize().equals(rows.take(indices).serialize())
