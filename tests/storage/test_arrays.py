import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.storage.arrays import from_values

VALUES = {
    pa.string(): st.text(),
    pa.binary(): st.binary(),
    pa.int64(): st.integers(-(2**63), 2**63 - 1),
    pa.float64(): st.floats(),
}


@pytest.mark.parametrize("kind", VALUES, ids=str)
@given(data=st.data())
def test_values_become_the_array_that_pyarrow_makes(kind, data):
    values = data.draw(st.lists(st.none() | VALUES[kind]))
    made = from_values(values, kind)
    made.validate(full=True)
    assert (made.type, made.null_count) == (kind, values.count(None))
    assert repr(made.to_pylist()) == repr(pa.array(values, kind).to_pylist())
