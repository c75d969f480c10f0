"""The counts that are staged with a run, and the order of a vocabulary, against plain Python."""

from collections import Counter

import numpy as np
import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from etl.vocabulary.ids import local_ids
from etl.vocabulary.ranking import rank_order
from etl.vocabulary.run_counts import counts_from_bytes, counts_to_bytes
from etl.vocabulary.table import ValueTable

TEXTS = st.text("a\0é", max_size=10) | st.sampled_from([254, 255, 256]).map("x".__mul__)
KINDS = {pa.string(): TEXTS, pa.int64(): st.integers(-(2**63), 2**63 - 1), pa.bool_(): st.booleans()}


@given(st.data(), st.sampled_from(list(KINDS)))
def test_staged_counts_are_those_of_each_part_of_the_rows(data, kind):
    groups = st.tuples(st.none() | KINDS[kind], st.booleans(), st.sampled_from([1, 2, 15, 16, 300]))
    rows = [(value, trains) for value, trains, count in data.draw(st.lists(groups)) for _ in range(count)]
    table, values = ValueTable(kind), pa.array([value for value, _ in rows], kind)
    local_ids(pa.StructArray.from_arrays([values], ["a"]), [table], np.array([trains for _, trains in rows], bool))
    staged, expected = pa.py_buffer(b"".join(counts_to_bytes(table))), Counter(rows)
    for held_out in (False, True):
        found = counts_from_bytes(staged, kind, held_out=held_out)
        found.validate(full=True)
        distinct = dict.fromkeys(value for value, _ in rows if value is not None)
        assert found.to_pylist() == [{"value": value, "count": expected[value, not held_out]} for value in distinct]


@given(
    st.dictionaries(TEXTS | TEXTS.map("aaaaaaa".__add__), st.sampled_from([0, 1, 2, 2**40])), st.sampled_from([1, 60])
)
def test_values_are_ranked_by_count_and_then_by_their_bytes(counted, copies):
    counted = {f"{value}{n or ''}": count for value, count in counted.items() for n in range(copies)}
    values = pa.array(["before", *counted])[1:]
    order = rank_order(values, np.array(list(counted.values()), np.int64))
    assert values.take(order).to_pylist() == sorted(counted, key=lambda value: (-counted[value], value.encode()))
