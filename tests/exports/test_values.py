"""Times in JSON, at any depth."""

import pyarrow as pa
import pytest

from etl.exports.values import json_values

TIMES = [
    (pa.timestamp("ns", "Asia/Tokyo"), 1_700_000_000_123_456_789, "2023-11-14T22:13:20.123456789Z"),
    (pa.timestamp("s"), -1, "1969-12-31T23:59:59"),
    # 2,500 cycles of 400 years after 1970.
    (pa.timestamp("ms"), 2500 * 146_097 * 86_400_000, "1001970-01-01T00:00:00.000"),
    (pa.date32(), 2500 * 146_097, "1001970-01-01"),
    (pa.date64(), 86_400_000, "1970-01-02"),
    (pa.duration("s"), 5, 5),
    (pa.time64("ns"), 1, "00:00:00.000000001"),
]
NESTS = {
    "alone": (lambda kind: kind, lambda value: value),
    "list": (pa.list_, lambda value: [value, None, value]),
    "large list": (pa.large_list, lambda value: [value]),
    "pair": (lambda kind: pa.list_(kind, 2), lambda value: [None, value]),
    "struct": (lambda kind: pa.struct({"at": pa.list_(kind), "n": pa.int8()}), lambda value: {"at": [value], "n": 1}),
}


@pytest.mark.parametrize("nest", NESTS)
@pytest.mark.parametrize(("kind", "count", "spelled"), TIMES, ids=str)
def test_a_time_has_one_spelling(kind, count, spelled, nest):
    nested_type, nested = NESTS[nest]
    values = pa.array([nested(0), nested(count), None, nested(count), nested(0)], nested_type(kind))
    assert json_values(values[1:4]) == [nested(spelled), None, nested(spelled)]
    assert json_values(values[:0]) == []


def test_a_map_is_a_list_of_pairs():
    values = pa.array([[("a", 1)], None, [("b", 2), ("c", None)]], pa.map_(pa.string(), pa.duration("s")))
    assert json_values(values[1:]) == [None, [["b", 2], ["c", None]]]
