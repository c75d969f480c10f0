"""Expressions against exact arithmetic in Python, at the limits of every numeric type."""

import itertools
import math
import operator
from datetime import datetime
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pytest

from etl.features.ledger import Ledger
from etl.rows.expression import Expression, ExpressionError

REJECTED = "rejected"
COLUMNS = {
    "int8": pa.array([-128, 127], pa.int8()),
    "int64": pa.array([-(2**63), -1, 2**53 + 1, 2**63 - 1]),
    "uint64": pa.array([0, 2**53 + 1, 2**64 - 1], pa.uint64()),
    "decimal": pa.array([Decimal(-1), Decimal(2**53 + 1)], pa.decimal128(20, 0)),
    "float64": pa.array([-math.inf, -1, 2.0**53, 2.0**63, 2.0**64]),
}


def computed(text, **columns):
    columns = {name: pa.array(values) for name, values in columns.items()}
    expression, ledger = Expression(text, list(columns)), Ledger(len(next(iter(columns.values()))))
    expression.bind({name: values.type for name, values in columns.items()})
    values = expression(columns, ledger).to_pylist()
    return [value if kept else REJECTED for value, kept in zip(values, ledger.kept, strict=True)]


def pairs(first, second):
    rows, others = zip(*itertools.product(range(len(first)), range(len(second))), strict=True)
    return first.take(list(rows)), second.take(list(others))


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(COLUMNS, 2)))
def test_comparisons_are_exact(first, second):
    a, b = pairs(COLUMNS[first], COLUMNS[second])
    for sign, compare in {"=": operator.eq, "<": operator.lt, ">=": operator.ge}.items():
        assert computed(f"a {sign} b", a=a, b=b) == list(map(compare, a.to_pylist(), b.to_pylist())), sign


@pytest.mark.parametrize(("first", "second"), list(itertools.combinations_with_replacement(list(COLUMNS)[:4], 2)))
def test_integer_arithmetic_is_exact_or_rejects_the_row(first, second):
    a, b = pairs(COLUMNS[first], COLUMNS[second])
    for sign, apply in {"+": operator.add, "-": operator.sub, "*": operator.mul}.items():
        for found, x, y in zip(computed(f"a {sign} b", a=a, b=b), a.to_pylist(), b.to_pylist(), strict=True):
            right = apply(Fraction(x), Fraction(y))
            assert found == right or (found == REJECTED and not 0 <= right < 2**63), (x, sign, y)


FLOAT32 = pa.array([0.7, 2**24], pa.float32())
FLOAT16 = np.array([0.7, 60_000], np.float16)
NANOSECONDS = pa.array([datetime(2024, 1, 1), datetime(2262, 1, 1)], pa.timestamp("ns"))


@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("x / x", [0, 2], [None, 1]),
        ("coalesce(sqrt(x), ln(x), 7)", [-1, 4], [7, 2]),
        ("greatest(x / x, 0.5)", [0, 2], [0.5, 1]),
        ("case when x / x > 0 then 'a' else 'b' end", [0, 2], ["b", "a"]),
        ("x - x is null", [math.inf, 2], [True, False]),
        ("x not in (1, 2.5)", [math.nan, 3], [None, True]),
        ("x not between 0 and 1", [math.nan, 3], [None, True]),
        ("cast(x as int)", [math.nan, 3], [None, 3]),
        ("cast(x as double) > 0", ["NaN", "3"], [None, True]),
        ("cast(x as text)", [math.nan, 3], [None, "3.0"]),
        ("array_sum(x)", [[math.nan, 1], [2]], [1, 2]),
        ("x / 3.0", [1, 3], [1 / 3, 1]),
        ("x / x", [Decimal("0.0"), Decimal("0.5")], [None, 1]),
        ("-x", [-(2**63), 1], [REJECTED, -1]),
        ("abs(x)", [-(2**63), -1], [REJECTED, 1]),
        ("pow(x, 3)", [2**21, 2**20 + 1], [REJECTED, (2**20 + 1) ** 3]),
        ("array_sum(x)", [[2**63 - 1, 1], [2]], [REJECTED, 2]),
        ("cast(x as int) * cast(x as int)", [2**20, 2], [2**40, 4]),
        ("case when x < 10 then x * x when x < 20 then x + 1 else 0 end", [2**63 - 1, 3, 11], [0, 9, 12]),
        ("case when x <> '-' then cast(x as int) end", ["-", "3"], [None, 3]),
        ("x in (9007199254740992e0, 1.5e0)", [2**53 + 1, 2**53, 1], [False, True, False]),
        ("x in (9007199254740993, 1)", [2.0**53, 1], [False, True]),
        ("x in (1.5e0, 2.5e0)", [1], [False]),
        ("x in (18446744073709551615e0, 1e0)", pa.array([1, 2**64 - 1], pa.uint64()), [True, False]),
        ("x = 9007199254740993", [2.0**53], [False]),
        ("x = 0.7 and x in (0.7) and x * 10 = 7 and coalesce(x, 0.1) = 0.7", FLOAT32, [True, False]),
        ("x < 16777217", FLOAT32, [True, True]),
        ("x + 1", FLOAT32, [1.7, 2**24 + 1]),
        ("x * 2", FLOAT16, [1.4, 120_000]),
        ("x >= 1e-50", pa.array([0, 1], pa.float32()), [False, True]),
        ("x < date '9999-12-31'", NANOSECONDS, [True, True]),
        ("year(x + interval '1 year')", NANOSECONDS, [2025, REJECTED]),
        (
            "extract(epoch from x)",
            [datetime(9999, 12, 31), datetime(1969, 12, 31, 23, 59, 59, 500_000)],
            [253402214400, -0.5],
        ),
        (" + ".join(["x"] * 80), [0.5], [40]),
    ],
)
def test_an_expression_gives(text, x, expected):
    assert computed(text, x=x) == expected


def test_a_literal_beyond_float64_is_refused():
    with pytest.raises(ExpressionError, match="too large"):
        computed("x < 1e999", x=[1.0])


@pytest.mark.parametrize("text", ["x > 9.5", "9 = x", "x between 0.5 and 1.5"])
def test_text_is_not_compared_with_a_number(text):
    with pytest.raises(ExpressionError, match="cannot be computed"):
        computed(text, x=["10"])


@pytest.mark.parametrize("divisor", [49, 100.0])
def test_a_constant_divides_as_a_column_does(divisor):
    for numbers in (list(range(400)), [float(number) for number in range(400)]):
        assert computed(f"a / {divisor}", a=[*numbers, None]) == [*(a / divisor for a in numbers), None]
        assert computed(f"a % {divisor}", a=numbers) == [a % divisor for a in numbers]
        assert computed(f"div(a, {divisor})", a=numbers) == [a // divisor for a in numbers]
