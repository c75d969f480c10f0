from datetime import timedelta

import pyarrow as pa
import pytest

from tests.joins.builds import full_spec, write_tables
from tests.joins.oracle import START


@pytest.fixture
def shop(tmp_path):
    """A spec whose three rows are at the hours 1, 2 and 3."""
    hours = [START + timedelta(hours=hour) for hour in range(4)]
    given = {
        "source": pa.table({"row": [1, 2, 3], "user": [7, 8, 7], "at": hours[1:], "y": [0, 1, 1]}),
        "users": pa.table({"user": [7, 9], "age": [30, 40], "fee": ["$1,200.50", "$3.00"]}),
        "events": pa.table({"user": [7, 7, 7], "at": hours[:3], "kind": ["buy", "view", "buy"], "v": ["1", "x", "4"]}),
    }
    write_tables(tmp_path, given)
    case = {
        "tables": {"users": {}, "events": {"time": "at"}},
        "join": [{"table": "users", "key": "user"}],
        "aggregate": [
            {"table": "events", "key": "user", "last": 5, "columns": {"n": "count(*)", "seen": "list(kind)"}}
        ],
    }
    return lambda names=("age", "n", "seen"), **keys: full_spec(tmp_path, case, names=names) | keys
