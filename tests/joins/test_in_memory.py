"""The joins on rows in memory, which the build and `transform` share."""

import math
import random
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest

from etl.features.ledger import Ledger
from etl.joins.aggregates import aggregate, merged, summarize
from etl.joins.bound import BoundJoins
from etl.joins.joiner import JoinState, index_table, joined_columns
from etl.joins.options import JoinOptions
from etl.joins.tables import RawColumns
from tests.joins.oracle import HOURS, START, assert_same, expected_rows, joined_names, random_case, random_log


def joined_in_memory(spec, tables):
    """By `row`, the joined columns. They come from the stored form of the joins, as they do in serving."""
    raw = {name: RawColumns.of(table.schema, None) for name, table in tables.items()}
    state = JoinState.of(BoundJoins(JoinOptions(source={"time": "at"}, **spec), raw, joined_names(spec)))
    joins, indexes = JoinState.model_validate_json(state.model_dump_json()).bind({}), {}

    def columns(name, schema):
        return {column: tables[name][column].combine_chunks() for column in schema.names}

    for name, table in joins.tables.items():
        indexes |= index_table(joins, name, columns(name, table.inputs), indexes)
    ledger = Ledger(len(tables["source"]))
    found = pa.table(joined_columns(joins, joins.links, columns("source", joins.source.inputs), indexes, ledger))
    assert found.schema == joins.schema
    rows = zip(tables["source"]["row"].to_pylist(), found.to_pylist(), ledger.kept, strict=True)
    return {number: row for number, row, kept in rows if kept}


@pytest.mark.parametrize("seed", [*range(10), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 40))])
def test_joins_equal_a_nested_loop(seed):
    spec, tables = random_case(seed)
    assert_same(joined_in_memory(spec, tables), expected_rows(spec, tables))


def hard_numbers(rng, count):
    sizes = [1.0, 1.0, 1e-5, 1e9, 1e22, 1e-300, 1e290, 5e-324]
    return [rng.choice([-1, 1]) * rng.uniform(1, 2) * rng.choice(sizes[: rng.choice([3, 5, 8])]) for _ in range(count)]


def test_a_sum_is_exact_whatever_lies_outside_its_window():
    rng = random.Random(0)
    numbers = [1.7976931348623157e308, math.inf, *hard_numbers(rng, 400)]
    lo = np.arange(2, 390)
    hi = lo + [rng.randint(1, 12) for _ in lo]
    sums = aggregate("sum", pa.array(numbers), np.append(0, lo), np.append(2, hi)).to_pylist()
    assert sums == [math.inf, *(math.fsum(numbers[start:stop]) for start, stop in zip(lo, hi, strict=True))]


def test_the_deviation_of_large_numbers_keeps_its_digits():
    numbers = pa.array([1e12 + 0.25, 1e12 + 0.5, 1e12 + 0.75, 0.1, 0.1, 0.1])
    assert aggregate("stddev", numbers, np.array([0, 3, 5]), np.array([3, 6, 6])).to_pylist() == [0.25, 0.0, None]


@pytest.mark.parametrize("function", "count distinct sum avg stddev min max first last list".split())  # noqa: SIM905
def test_summaries_stand_in_for_the_middle_of_a_window_bit_for_bit(function):
    rng = random.Random(1)
    values = pa.array([rng.choice([None, 2.0, number % 1e30]) for number in hard_numbers(rng, 90)])
    lo, hi = np.arange(10), np.arange(81, 91)
    between = merged(function, [summarize(function, values[start : start + 14]) for start in range(10, 80, 14)])
    ends = pa.concat_arrays([values[:10], values[80:]])
    assert aggregate(function, ends, lo, hi - 70, between, 10) == aggregate(function, values, lo, hi)


@pytest.mark.parametrize("seed", range(100, 112))
def test_no_row_changes_with_what_becomes_known_after_its_time(seed):
    spec, tables = random_case(seed)
    rng, before = random.Random(seed), joined_in_memory(spec, tables)
    now = START + timedelta(hours=rng.randrange(3, 9))
    for name in ("source", "prices", "events"):
        last_known = now - timedelta(hours=HOURS[spec["tables"].get(name, {}).get("delay", "0")])
        future = random_log(rng, 40, 5000, hours=range(-3, 12))
        future = (future.append_column("row", future["n"]) if name == "source" else future).cast(tables[name].schema)
        # The future is replaced, and its rows are mixed in among those of the past, which keep their order.
        rows = [row for row in tables[name].to_pylist() if row["at"] and row["at"] <= last_known]
        for row in (row for row in future.to_pylist() if row["at"] and row["at"] > last_known):
            rows.insert(rng.randint(0, len(rows)), row | {"x": rng.choice([row["x"], math.inf, 1e300])})
        tables[name] = pa.Table.from_pylist(rows, tables[name].schema)
    after = joined_in_memory(spec, tables)
    past = after.keys() & before.keys()
    assert len(past) > 3
    # As text, so that NaN equals NaN and every bit of a sum counts.
    assert [repr(after[number]) for number in past] == [repr(before[number]) for number in past]
