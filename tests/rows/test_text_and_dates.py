"""Rules on text that looks like numbers or dates, against DuckDB."""

import json
from datetime import UTC, date, datetime

import duckdb
import pyarrow as pa
import pytest

import etl
from etl.rows.expression import ExpressionError
from etl.rows.numeric_text import used_as_numbers
from tests.rows.test_arithmetic import REJECTED, computed
from tests.tables import ROW, build, spec_for, stored, write

ZONE = "America/New_York"


def duck(text, table):
    database = duckdb.connect()
    database.register("rows", pa.table(table))
    database.execute(f"set TimeZone = '{ZONE}'")
    return database.sql(f"select {text} from rows").to_arrow_table()[0].to_pylist()


def derived(folder, texts, *parts):
    derive = {f"e{number}": text for number, text in enumerate(texts)}
    data = build(folder, ROW | {name: {"type": "copy", "column": name} for name in derive}, *parts, derive=derive)
    table = stored(data, by="row")
    return data, {text: table[name].to_pylist() for name, text in derive.items()}


def test_codes_stay_text_and_amounts_are_numbers(tmp_path):
    table = {
        "row": range(4),
        "code": ["250.1", "250.10", None, "01000"],
        "version": ["1.10", "1.1", "9", "01"],
        "low": ["00501", "01000", "2", "10"],
        "high": ["A9999", "B1000", "10", "2"],
        "price": ["$10", "$9", None, "$1,200"],
        "cost": ["$9", "$10", "$1", "$900"],
        "profit": ["(5)", "10", None, "9"],
    }
    plain = table | {"price": [10, 9, None, 1200], "cost": [9, 10, 1, 900], "profit": [-5, 10, None, 9]}
    # Each rule, and the same in DuckDB where that needs a cast or another operator.
    rules = {
        "coalesce(code, 0)": "coalesce(code, '0')",
        "case when row > 0 then code else 0 end": "case when row > 0 then code else '0' end",
        "coalesce(code, 0) * 2": "coalesce(code::double, 0) * 2",
        "coalesce(code, 0) > 300": "coalesce(code::double, 0) > 300",
        "version || low": "version || low",
        "version + low > 20": "version::double + low::double > 20",
        "low > row": "low::int > row",
        "low > length(high)": "low::int > length(high)",
    }
    same = ["low < high", "version > '1.1'", "code > version", "greatest(low, version)", "low < upper(high)"]
    same += ["price > cost", "price + cost", "coalesce(price, 0)", "coalesce(profit, 0)", "profit < cost"]
    rules |= {text: text for text in same}
    data, found = derived(tmp_path, rules, table)
    assert found == {text: duck(other, plain) for text, other in rules.items()}
    assert data.transform(pa.table(table))["e0"] == found["coalesce(code, 0)"]


@pytest.mark.parametrize(
    ("first", "later", "expected"),
    [("10", "A2", [False, True]), ("10", "$10", [False, False]), ("$10", "free", [True])],
)
def test_a_later_file_does_not_change_how_a_rule_reads_text(tmp_path, first, later, expected):
    parts = [
        {"row": [row], "a": [a], "b": [a.replace("10", "9") if a[-1] == "0" else "$9"]}
        for row, a in enumerate([first, later])
    ]
    derived(tmp_path, ["a > b"], parts[0])
    spec = spec_for(tmp_path, ROW | {"e0": {"type": "copy", "column": "e0"}}, derive={"e0": "a > b"})
    write(tmp_path / "raw" / "part-1.parquet", parts[1])
    data = etl.Dataset(etl.build(spec).uri)
    assert stored(data, by="row")["e0"].to_pylist() == expected
    assert sum(data.rejected.values()) == 2 - len(expected)


def test_the_columns_that_a_stored_rule_may_read_as_numbers():
    assert used_as_numbers('a > "n""" and b like \'1%\' and user.c * 2 > 1', ["a", "b", "user.c"]) == ["a", "user.c"]


TIMES = [datetime(2024, 1, 31, 13, 5, 9), datetime(2024, 2, 1), None, datetime(2024, 2, 29, 23, 59, 59)]
TABLE = {
    "d": pa.array([time and time.date() for time in TIMES]),
    "t": pa.array(TIMES),
    "n": pa.array(TIMES, pa.timestamp("ns")),
    "z": pa.array([time and time.replace(tzinfo=UTC) for time in TIMES], pa.timestamp("us", ZONE)),
    "s": pa.array(["2024-01-31", "2024-02-01T10:00", None, "2024-02-29 23:30:00.5-05:00"]),
    "bad": pa.array(["2024-01-31", "soon", None, "2024-02-30"]),
}
COMPARISONS = ["{} >= '2024-02-01'", "'2024-02-01' = {}", "{} between '2024-01-01' and '2024-02-01 00:00:00'"]
COMPARISONS += ["{} in ('2024-02-01', '2024-01-31 13:05:09')", "{} not in ('2024-02-01')", "{} < date '2024-02-01'"]


@pytest.mark.parametrize(
    "text",
    [
        *(form.format(column) for form in ("cast({} as date)", "date({})", "{}::timestamp") for column in "dtzs"),
        *(form.format(column) for form in COMPARISONS for column in "dtnz"),
        "extract(day from z)",
        "z >= '2024-02-01T00:00:00Z'",
        "z > timestamp '2024-01-31 18:00:00'",
        "try_cast(bad as date)",
        "try_cast(bad as timestamp)",
        "case when bad like '%-01-%' then bad::date end",
    ],
)
def test_dates_are_as_in_duckdb(text):
    assert computed(text, **TABLE) == duck(text, TABLE)


def test_text_that_is_no_date_fails():
    assert computed("bad::date", **TABLE) == [date(2024, 1, 31), REJECTED, None, REJECTED]
    with pytest.raises(ExpressionError, match="cannot be computed"):
        computed("d > 'soon'", **TABLE)


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_a_date_means_the_same_in_every_format(tmp_path, suffix):
    days = ["2024-01-31", "2024-02-29"]
    lines = [json.dumps({"row": row, "d": day}) for row, day in enumerate(days)]
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / f"a.{suffix}").write_text(
        "\n".join(lines if suffix == "jsonl" else ["row,d", *map("{},{}".format, (0, 1), days)])
    )
    texts = ["d::date", "date(d)", "year(d)", "d >= '2024-02-01'", "d >= date '2024-02-01'", "d in (date '2024-01-31')"]
    table = {"d": list(map(date.fromisoformat, days))}
    assert derived(tmp_path, texts)[1] == {text: duck(text, table) for text in texts}


def test_an_empty_filter_is_named(tmp_path):
    with pytest.raises(etl.SpecError, match="write an SQL expression here"):
        etl.build(spec_for(tmp_path, ROW, filter=None))


def test_a_sum_of_text_that_holds_numbers_must_say_whether_it_adds_or_joins(tmp_path):
    table = {"row": [0], "p": ["9"], "q": ["10"], "word": ["a"]}
    with pytest.raises(etl.InputError, match=r"`p` is text that holds numbers.*join with `\|\|`"):
        derived(tmp_path, ["p + q"], table)
    rules = {"cast(p as double) + q": [19], "p || q": ["910"], "word + q": ["a10"]}
    assert derived(tmp_path, rules, table)[1] == rules


@pytest.mark.parametrize("rule", ["price > 10k", "2 * price usd", "2price", "price as integer", 'price > 3 "usd"'])
def test_a_word_after_the_expression_is_not_dropped(tmp_path, rule):
    with pytest.raises(etl.InputError, match="ends in a word that is no part of the expression"):
        derived(tmp_path, [rule], {"row": [0], "price": [50], "price usd": [5]})
