"""Joins in a build, against a nested loop."""

import pytest

from tests.joins.builds import build, full_spec, stored_rows, write_tables
from tests.joins.oracle import assert_same, expected_rows, random_case


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("task_bytes", [256 << 20, pytest.param(4 << 10, marks=pytest.mark.slow)])
def test_a_build_equals_a_nested_loop(tmp_path, seed, task_bytes):
    case, tables = random_case(seed)
    write_tables(tmp_path, tables, files=2)
    build(spec := full_spec(tmp_path, case), task_bytes)
    assert_same(stored_rows(spec), expected_rows(case, tables))
