"""Exact replacements for the operations of Polars' SQL. Where a result cannot be held, the replacement fails.

Polars wraps integers and nanosecond times around, divides decimals to six digits, computes float16 and float32 in
their own width, and rounds an integer to compare it with a float. It has no setting for any of that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from etl.parsing.floats import EXACT_INTEGERS, nearest
from etl.rows.dates import comparable, is_time

ORDERINGS = {"Lt", "LtEq", "Gt", "GtEq"}
COMPARISONS = {*ORDERINGS, "Eq", "NotEq", "EqValidity", "NotEqValidity", "EqMissing", "NotEqMissing"}
_SUMS_AND_PRODUCTS = {"Plus", "Minus", "Mul", "Multiply", "Abs", "Negate"}
# Operations that give one of their operands, its sign or a rounding of it, which a narrow float holds exactly.
_SELECTIONS = {"Ternary", "Coalesce", "MaxHorizontal", "MinHorizontal", "Abs", "Sign", "Floor", "Ceil"}
_NARROW = {pl.Float16: pa.float16(), pl.Float32: pa.float32()}
# Decimal arithmetic fails on overflow, where integer arithmetic wraps around.
CHECKED_INTEGER = pl.Decimal(38, 0)


class Operand(NamedTuple):
    expression: pl.Expr
    dtype: Any
    literal: Any = None
    """The operand's value, if it is a literal number or list."""


# Applies a parsed operation to new operands.
_Operation = Callable[..., pl.Expr]


def exact_operation(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    """The expression that computes one operation exactly. `dtype` is the type of the result that Polars would give."""
    expressions = [operand.expression for operand in operands]
    numeric = all(operand.dtype.is_numeric() for operand in operands)
    if name in COMPARISONS:
        types = [operand.dtype for operand in operands]
        if pl.String in types and any(kind.is_numeric() for kind in types):
            # Polars would compare a decimal as text, in which 10 comes before 9.5.
            raise pl.exceptions.ComputeError("text is compared with a number. Quote the number, or `cast` the text")
        return _compared(operation, *operands) if numeric else operation(*_comparable(*operands))
    if name == "IsIn" and operands[1].literal is not None:
        return _in_list(operation, *operands)
    if numeric and (name == "Div" or (name in ("Rem", "IntDiv") and any(side.dtype.is_float() for side in operands))):
        dividend, divisor = map(_as_float64, operands)
        # Polars multiplies by the reciprocal of a constant, so that 49 / 49 is below 1. This makes it a column.
        return operation(dividend, divisor - dividend.is_null().cast(pl.Float64))
    if dtype.is_integer() and name in (*_SUMS_AND_PRODUCTS, "Generic", "Sum"):
        return _checked_integer(name, operation, operands, dtype)
    if getattr(dtype, "time_unit", None) == "ns":
        return _checked_nanoseconds(name, operation, operands, dtype)
    stays_narrow = dtype in _NARROW and (name == "Cast" or (name in _SELECTIONS and _hold_literals(dtype, operands)))
    if dtype.is_float() and not stays_narrow:
        return operation(
            *(_as_float64(operand) if operand.dtype in _NARROW else operand.expression for operand in operands)
        )
    return operation(*expressions)


def _compared(operation: _Operation, left: Operand, right: Operand) -> pl.Expr:
    if not left.dtype.is_float():
        if not right.dtype.is_float():
            return operation(left.expression, right.expression)
        return _compared(lambda first, second: operation(second, first), right, left)
    if left.literal is not None and right.dtype in _NARROW:
        return _compared(lambda first, second: operation(second, first), right, left)
    if right.literal is not None and left.dtype in _NARROW:
        number = pl.lit(_as_stored(right.literal, left.dtype), pl.Float64)
        return operation(left.expression.cast(pl.Float64), number)
    if left.dtype == right.dtype:
        return operation(left.expression, right.expression)
    first, second = _as_float64(left), _as_float64(right)
    whole = right.dtype.is_integer() or (right.literal is None and getattr(right.dtype, "scale", None) == 0)
    if not whole or any(side.literal is not None and abs(side.literal) < EXACT_INTEGERS for side in (left, right)):
        return operation(first, second)
    # Rounding an integer can only make it equal to a float that it differs from. That float is then a whole number.
    as_integers = operation(first.cast(pl.Int128, strict=False), right.expression.cast(pl.Int128))
    return pl.when(first == second).then(as_integers).otherwise(operation(first, second))


def _in_list(operation: _Operation, value: Operand, listed: Operand) -> pl.Expr:
    items = listed.literal.drop_nulls()
    if is_time(value.dtype) and items.dtype == pl.String:
        times = pl.select(comparable(pl.lit(listed.literal), pl.String, value.dtype)).to_series()
        return operation(value.expression, pl.lit(times.to_list(), pl.List(value.dtype)))
    if value.dtype.is_float() and items.dtype.is_numeric():
        held = [_as_stored(item, value.dtype) for item in items if not isinstance(item, int) or float(item) == item]
        return value.expression.cast(pl.Float64).is_in(pl.lit(held, pl.List(pl.Float64)))
    if value.dtype.is_integer() and items.dtype.is_float():
        whole = items.filter(items == items.floor()).cast(value.dtype, strict=False).drop_nulls()
        return value.expression.is_in(pl.lit(whole.to_list(), pl.List(value.dtype)))
    return operation(comparable(value.expression, value.dtype, items.dtype), listed.expression)


def _checked_integer(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    if dtype != pl.Int128 and not (dtype == pl.UInt64 and any(operand.literal is None for operand in operands)):
        dtype = pl.Int64
    if name == "Sum":
        return operation(operands[0].expression.cast(pl.List(pl.Int128))).cast(dtype)
    if name == "Generic":
        # Decimals have no powers. The power of floats tells whether that of integers fits.
        fits = operation(*map(_as_float64, operands)).cast(dtype)
        return operation(*(operand.expression.cast(dtype) for operand in operands)) + fits * 0
    # 128 bits hold the sum or product of 64-bit operands, or wrap to a value that the final cast refuses.
    wide = CHECKED_INTEGER if any(operand.dtype == pl.Int128 for operand in operands) else pl.Int128
    return operation(*(operand.expression.cast(pl.Int128).cast(wide) for operand in operands)).cast(dtype)


def _checked_nanoseconds(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    expressions = [operand.expression for operand in operands]
    if name == "OffsetBy":
        nanos = expressions[0].cast(pl.Int64)
        moved = operation((nanos // 1000).cast(pl.Datetime("us", dtype.time_zone)), *expressions[1:])
        return (moved.cast(pl.Int64).cast(CHECKED_INTEGER) * 1000 + nanos % 1000).cast(pl.Int64).cast(dtype)
    if name in ("Plus", "Minus") and all(getattr(operand.dtype, "time_unit", None) == "ns" for operand in operands):
        return operation(*(time.cast(pl.Int64).cast(pl.Int128) for time in expressions)).cast(pl.Int64).cast(dtype)
    # Polars would count a date in nanoseconds too, and get null for a distant one.
    return operation(
        *(
            operand.expression.cast(pl.Datetime("us")) if operand.dtype == pl.Date else operand.expression
            for operand in operands
        )
    )


def _comparable(left: Operand, right: Operand) -> tuple[pl.Expr, pl.Expr]:
    return comparable(left.expression, left.dtype, right.dtype), comparable(right.expression, right.dtype, left.dtype)


def _as_float64(operand: Operand) -> pl.Expr:
    """A narrow float becomes the number that it prints as, as in `widen_floats`."""
    number = operand.expression.cast(pl.Float64)
    if operand.dtype not in _NARROW:
        return number
    printed = operand.expression.cast(pl.String).cast(pl.Float64)
    if operand.dtype == pl.Float16:
        printed = _float16_as_printed(number)
    return pl.when((number == number.floor()) & (number.abs() < EXACT_INTEGERS)).then(number).otherwise(printed)


def _float16_as_printed(number: pl.Expr) -> pl.Expr:
    """Polars prints a float16 with the digits of a float32, so this finds the fewest that give the same value."""
    rounded = [number.round_sig_figs(digits) for digits in range(1, 6)]
    return pl.coalesce(pl.when(value.cast(pl.Float16).cast(pl.Float64) == number).then(value) for value in rounded)


def _as_stored(literal: Any, dtype: Any) -> float:
    """The value that a literal stands for in a column of floats. An integer is never rounded to a narrow one."""
    return float(literal) if isinstance(literal, int) else nearest(float(literal), _NARROW.get(dtype, pa.float64()))


def _hold_literals(dtype: Any, operands: Sequence[Operand]) -> bool:
    literals = [float(operand.literal) for operand in operands if operand.literal is not None]
    return pl.Series(literals, dtype=pl.Float64).cast(dtype).to_list() == literals
