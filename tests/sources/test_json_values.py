from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.sources.lines.json_types import column_of, type_of

EDGES = [sign * 2**bits + step for sign in (1, -1) for bits in (0, 53, 63, 64) for step in (-1, 0, 1)]


@given(st.lists(st.sampled_from([*EDGES, 0.5, None]), max_size=2), st.sampled_from([*EDGES, 0.5]))
def test_numbers_get_the_first_type_in_which_pyarrow_holds_them(others, number):
    values, held = [*others, number], []
    for kind in [pa.float64()] if 0.5 in values else [pa.int64(), pa.uint64()]:
        with suppress(pa.ArrowInvalid, OverflowError):
            held.append(pa.array(values, kind).type)
    assert type_of(values) == [*held, pa.string()][0]


@pytest.mark.parametrize("count", [1, 2000])
@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**63, pa.int64()),
        (-(2**63) - 1, pa.int64()),
        (1e19, pa.int64()),
        (2**53 + 1, pa.float64()),
        ("\ud800", pa.string()),
    ],
    ids=ascii,
)
def test_a_value_that_would_change_gives_no_column(value, kind, count):
    assert column_of([None] + [value] * count, kind) is None
