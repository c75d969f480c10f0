"""Exact replacements for the operations of Polars' SQL. Where a result cannot be held, the replacement fails.

Polars wraps integers and nanosecond times around, divides decimals to six digits, computes float16 and float32 in
their own width, and rounds an integer to compare it with a float. It has no setting for any of that.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import polars as pl
import pyarrow as pa

from etl.parsing.floats import EXACT_INTEGERS, nearest

_COMPARISONS = {"Eq", "NotEq", "Lt", "LtEq", "Gt", "GtEq", "EqValidity", "NotEqValidity", "EqMissing", "NotEqMissing"}
_SUMS_AND_PRODUCTS = {"Plus", "Minus", "Mul", "Multiply", "Abs", "Negate"}
# These give one of their operands, or its sign or a rounding of it, which a narrow float holds.
_SELECTIONS = {"Ternary", "Coalesce", "MaxHorizontal", "MinHorizontal", "Abs", "Sign", "Floor", "Ceil"}
_NARROW = {pl.Float16: pa.float16(), pl.Float32: pa.float32()}
# Unlike that of integers, the arithmetic of decimals fails on overflow.
CHECKED_INTEGER = pl.Decimal(38, 0)


class Operand(NamedTuple):
    expression: pl.Expr
    dtype: Any
    literal: Any = None
    """Its value, if it is a literal."""


# An operation, applied to other operands than it was parsed with.
_Operation = Callable[..., pl.Expr]


def exact_operation(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    """What computes one operation exactly. `dtype` is the type of the result that Polars would give."""
    expressions = [operand.expression for operand in operands]
    numeric = all(operand.dtype.is_numeric() for operand in operands)
    if name in _COMPARISONS:
        if sum(own.dtype == pl.String for own in operands) == sum(own.dtype.is_numeric() for own in operands) == 1:
            # Polars would compare a decimal as text, in which 10 comes before 9.5.
            raise pl.exceptions.ComputeError("text is compared with a number. Quote the number, or `cast` the text")
        return _compared(operation, *operands) if numeric else operation(*_dates_as_times(operands))
    if name == "IsIn" and operands[0].dtype.is_numeric() and operands[1].literal is not None:
        return _in_list(operation, *operands)
    if name == "Div" and numeric:
        return operation(*map(_as_float64, operands))
    if dtype.is_integer() and name in (*_SUMS_AND_PRODUCTS, "Generic", "Sum"):
        return _checked_integer(name, operation, operands, dtype)
    if getattr(dtype, "time_unit", None) == "ns":
        return _checked_nanoseconds(name, operation, operands, dtype)
    stays_narrow = dtype in _NARROW and (name == "Cast" or (name in _SELECTIONS and _hold_literals(dtype, operands)))
    if dtype.is_float() and not stays_narrow:
        return operation(*(_as_float64(own) if own.dtype in _NARROW else own.expression for own in operands))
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
    if not whole or any(own.literal is not None and abs(own.literal) < EXACT_INTEGERS for own in (left, right)):
        return operation(first, second)
    # Rounding an integer can only make it equal to a float that it differs from. That float is then a whole number.
    as_integers = operation(first.cast(pl.Int128, strict=False), right.expression.cast(pl.Int128))
    return pl.when(first == second).then(as_integers).otherwise(operation(first, second))


def _in_list(operation: _Operation, value: Operand, listed: Operand) -> pl.Expr:
    items = listed.literal.drop_nulls()
    if value.dtype.is_float() and items.dtype.is_numeric():
        held = [_as_stored(item, value.dtype) for item in items if not isinstance(item, int) or float(item) == item]
        return value.expression.cast(pl.Float64).is_in(pl.Series(held, dtype=pl.Float64).implode())
    if value.dtype.is_integer() and items.dtype.is_float():
        whole = items.filter(items == items.floor()).cast(value.dtype, strict=False).drop_nulls()
        return value.expression.is_in(whole.implode())
    return operation(value.expression, listed.expression)


def _checked_integer(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    if dtype != pl.Int128 and not (dtype == pl.UInt64 and any(own.literal is None for own in operands)):
        dtype = pl.Int64
    if name == "Sum":
        return operation(operands[0].expression.cast(pl.List(pl.Int128))).cast(dtype)
    if name == "Generic":
        # Decimals have no powers. The power of floats tells whether that of integers fits.
        fits = operation(*map(_as_float64, operands)).cast(dtype)
        return operation(*(own.expression.cast(dtype) for own in operands)) + fits * 0
    numbers = [own.expression.cast(pl.Int64) if own.dtype == pl.Boolean else own.expression for own in operands]
    return operation(*(number.cast(CHECKED_INTEGER) for number in numbers)).cast(dtype)


def _checked_nanoseconds(name: str, operation: _Operation, operands: Sequence[Operand], dtype: Any) -> pl.Expr:
    expressions = [operand.expression for operand in operands]
    if name == "OffsetBy":
        nanos = expressions[0].cast(pl.Int64)
        moved = operation((nanos // 1000).cast(pl.Datetime("us", dtype.time_zone)), *expressions[1:])
        return (moved.cast(pl.Int64).cast(CHECKED_INTEGER) * 1000 + nanos % 1000).cast(pl.Int64).cast(dtype)
    if name in ("Plus", "Minus") and all(getattr(own.dtype, "time_unit", None) == "ns" for own in operands):
        return operation(*(own.cast(pl.Int64).cast(CHECKED_INTEGER) for own in expressions)).cast(pl.Int64).cast(dtype)
    return operation(*_dates_as_times(operands))


def _dates_as_times(operands: Sequence[Operand]) -> list[pl.Expr]:
    """Beside nanoseconds, Polars would count a date in those too, and get null for a distant one."""
    has_nanos = any(own.dtype == pl.Datetime("ns") for own in operands)
    return [
        own.expression.cast(pl.Datetime("us")) if has_nanos and own.dtype == pl.Date else own.expression
        for own in operands
    ]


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
    return pl.coalesce(pl.when(own.cast(pl.Float16).cast(pl.Float64) == number).then(own) for own in rounded)


def _as_stored(literal: Any, dtype: Any) -> float:
    """The value that a literal stands for in a column of floats. An integer is never rounded to a narrow one."""
    return float(literal) if isinstance(literal, int) else nearest(float(literal), _NARROW.get(dtype, pa.float64()))


def _hold_literals(dtype: Any, operands: Sequence[Operand]) -> bool:
    literals = [float(own.literal) for own in operands if own.literal is not None]
    return pl.Series(literals, dtype=pl.Float64).cast(dtype).to_list() == literals
