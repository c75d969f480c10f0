"""`transform` in a server's forked processes, after the parent has used Polars."""

import subprocess
import sys

import pytest

from tests.inline import build_inline
from tests.tables import spec_for, write

SERVER = """
import os, signal, sys
import etl

users = {"user": ["a", "b", "c"], "age": [30, 40, 50]}
rows = [{"user": "b", "price": "$3.50", "count": "2"}, {"user": "nobody", "price": "$1.00", "count": "7"}]

def answers(data, tables):
    batch = data.transform(rows, tables=tables)
    try:
        data.transform([rows[0] | {"count": "many"}], tables=tables)
    except etl.InputError as error:
        return {name: values.tolist() for name, values in batch.items()}, str(error)

warm = etl.Dataset(sys.argv[1])
indexed = warm.index_tables({"users": [dict(zip(users, row)) for row in zip(*users.values())]})
expected = answers(warm, indexed)
print(expected[0], flush=True)
for generation in range(2):
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.alarm(120)
    assert answers(warm, indexed) == expected
    fresh = etl.Dataset(sys.argv[1])
    assert answers(fresh, {"users": [dict(zip(users, row)) for row in zip(*users.values())]}) == expected
"""


@pytest.mark.slow
def test_rules_and_joins_give_the_parents_answers_in_its_children(tmp_path):
    write(tmp_path / "raw" / "a", {"user": ["a", "b"], "price": ["$1.25", "$2.00"], "count": ["1", "2"]})
    write(tmp_path / "users" / "a", {"user": ["a", "b"], "age": [30, 40]})
    spec = spec_for(
        tmp_path,
        {name: {"type": "copy", "column": name} for name in ("total", "years")},
        tables={"users": {"path": str(tmp_path / "users")}},
        join=[{"table": "users", "key": "user"}],
        derive={"total": "price * cast(count as integer)", "years": "case when user in ('b', 'c') then age else 0 end"},
    )
    done = subprocess.run([sys.executable, "-c", SERVER, build_inline(spec).uri], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "{'total': [7.0, 7.0], 'years': [40, 0]}\n", "")
