from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from etl.shuffle.grouping import group_by_size

SIZES = st.lists(st.integers(0, 100))


@given(SIZES, st.integers(1, 9))
def test_groups_are_even_and_no_more_than_asked_for(sizes, count):
    groups = group_by_size(sizes, sizes, count=count)
    assert [size for group in groups for size in group] == sizes
    assert len(groups) <= count
    assert all(group and sum(group) <= sum(sizes) / count + max(sizes) for group in groups)


@given(SIZES, st.integers(1, 300), st.integers(1, 9))
def test_groups_are_as_full_as_their_limits_allow(sizes, max_size, max_items):
    groups = group_by_size(sizes, sizes, max_size=max_size, max_items=max_items)
    assert [size for group in groups for size in group] == sizes
    assert all(len(group) == 1 or (sum(group) <= max_size and len(group) <= max_items) for group in groups)
    for group, following in pairwise(groups):
        assert len(group) == max_items or sum(group) + following[0] > max_size
