"""Divide a parsed SQL expression into steps of one operation each, so that every result can be checked.

Polars gives its expression tree as JSON. Each node becomes a temporary column, in which NaN is replaced by null.
"""

import io
import json
from typing import Any

import polars as pl

from etl.rows.arithmetic import CHECKED_INTEGER, Operand, exact_operation

_OPERAND_KEYS = {"BinaryExpr": ("left", "right"), "Ternary": ("predicate", "truthy", "falsy"), "Cast": ("expr",)}

Node = dict[str, Any]


class Steps:
    """An expression for columns of these types, in which NaN is null and arithmetic is exact or fails."""

    def __init__(self, parsed: pl.Expr, schema: pl.Schema) -> None:
        self._types = dict(schema)
        # Each step's column, and the temporary columns that no later step reads.
        self._steps: list[tuple[pl.Expr, list[str]]] = []
        result = self._add(_tree(parsed), None)
        # Arrow has no integers of 128 bits, which uint64 and int64 together give.
        self._result = result.expression.cast(CHECKED_INTEGER) if result.dtype == pl.Int128 else result.expression

    def __call__(self, rows: pl.DataFrame) -> pl.Series:
        for column, finished in self._steps:
            rows = rows.with_columns(column)
            for name in finished:
                rows.drop_in_place(name)
        return rows.with_columns(self._result.alias("__value"))["__value"]

    def _add(self, node: Node, reached: pl.Expr | None) -> Operand:
        """Add the steps of a node. Within a `case`, only the rows that have `reached` its branch may fail in it."""
        name, children = _name(node), _children(node)
        if node == {"Literal": {"Dyn": {"Float": None}}}:
            raise pl.exceptions.ComputeError("a number is too large. Infinity is `cast('inf' as double)`")
        if name == "Literal":
            value = pl.select(_parsed(node)).to_series()
            is_number = value.dtype.is_numeric() or value.dtype == pl.List
            return Operand(_parsed(node), value.dtype, value.item() if is_number else None)
        if name == "RustDivide" and _name(children[0]) == "Nanoseconds":
            # `extract(epoch ...)` counts nanoseconds first, which reach only from 1677 to 2262.
            time = self._add(_children(children[0])[0], reached)
            return Operand(time.expression.dt.epoch("us") // 1_000_000, pl.Int64)
        if name == "Ternary":
            operands = [condition := self._add(children[0], reached)]
            holds = condition.expression.cast(pl.Boolean).fill_null(False)
            for child, taken in zip(children[1:], (holds, ~holds), strict=True):
                branch = self._store(taken if reached is None else reached & taken, []) if _children(child) else None
                operands.append(self._add(child, branch))
        else:
            operands = [self._add(child, reached) for child in children]

        expression = _with_operands(node, *(operand.expression for operand in operands))
        if operands:
            operation = lambda *others: _with_operands(node, *others)  # noqa: E731
            expression = exact_operation(name, operation, operands, self._dtype(expression))
        dtype = self._dtype(expression)
        read = [column for column in expression.meta.root_names() if column.startswith("__step")]
        # Some functions take only a constant, so that stays an expression.
        if operands and expression.meta.root_names():
            expression = self._store(expression if reached is None else pl.when(reached).then(expression), read)
        if dtype.is_float():
            expression = expression.fill_nan(None)
        elif dtype == pl.List and dtype.inner.is_float():
            expression = expression.list.eval(pl.element().fill_nan(None))
        else:
            return Operand(expression, dtype)
        return Operand(self._store(expression, []), dtype)

    def _store(self, expression: pl.Expr, finished: list[str]) -> pl.Expr:
        name = f"__step{len(self._steps)}"
        self._types[name] = self._dtype(expression)
        self._steps.append((expression.alias(name), list(dict.fromkeys(finished))))
        return pl.col(name)

    def _dtype(self, expression: pl.Expr) -> Any:
        schema = {name: self._types[name] for name in expression.meta.root_names()}
        return pl.DataFrame(schema=schema).lazy().select(expression).collect_schema().dtypes()[0]


def _name(node: Node) -> str:
    """The innermost name of a node's operation: `Div` for the function `{"Sql": {"Binary": "Div"}}`."""
    [(name, body)] = node.items()
    detail = body["op"] if name == "BinaryExpr" else body["function"] if name == "Function" else None
    while isinstance(detail, dict) and len(detail) == 1 and next(iter(detail))[0].isupper():
        [(name, detail)] = detail.items()
    return detail if isinstance(detail, str) and name != "FieldByName" else name


def _children(node: Node) -> list[Node]:
    [(kind, body)] = node.items()
    return body["input"] if kind == "Function" else [body[key] for key in _OPERAND_KEYS.get(kind, ())]


def _with_operands(node: Node, *operands: pl.Expr) -> pl.Expr:
    [(kind, body)], trees = node.items(), list(map(_tree, operands))
    if trees:
        body = body | ({"input": trees} if kind == "Function" else dict(zip(_OPERAND_KEYS[kind], trees, strict=True)))
    return _parsed({kind: body})


def _tree(expression: pl.Expr) -> Node:
    return json.loads(expression.meta.serialize(format="json"))


def _parsed(tree: Node) -> pl.Expr:
    return pl.Expr.deserialize(io.StringIO(json.dumps(tree)), format="json")
