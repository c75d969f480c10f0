"""Divide a parsed SQL expression into steps of one operation each, so that every result can be checked.

Polars gives its expression tree as JSON. Each node becomes a temporary column, in which NaN is replaced by null.
"""

import io
import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import polars as pl

from etl.rows.arithmetic import CHECKED_INTEGER, COMPARISONS, ORDERINGS, Operand, exact_operation
from etl.rows.dates import cast_time, is_time

_OPERAND_KEYS = {"BinaryExpr": ("left", "right"), "Ternary": ("predicate", "truthy", "falsy"), "Cast": ("expr",)}
# Operations that take only numbers.
_ARITHMETIC = {"Minus", "Mul", "Multiply", "Div", "IntDiv", "Rem", "Negate", "Abs", "Sign", "Floor", "Ceil", "Round"}
_ARITHMETIC |= {"Truncate", "Generic", "ToFloat", "Sqrt", "Cbrt", "Exp", "Log", "Log1p"}
# Operations that give text if their operands are text. The first kind adds or orders them, and the second picks one.
_COMBINING, _CHOOSING = {"Plus", "MaxHorizontal", "MinHorizontal"}, {"Coalesce", "Ternary"}
NUMBER_SUFFIX = " as a number"

Node = dict[str, Any]


class Steps:
    """An expression bound to a schema, in which NaN is null and arithmetic is exact or fails."""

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

    def sees_one_row(self) -> bool:
        # `is_row_separable` is also false if a literal, such as the date 9999-12-31, does not fit nanoseconds.
        frame = pl.DataFrame(schema=self._types).with_columns(pl.selectors.datetime("ns").dt.cast_time_unit("us"))
        expressions = [*(expression for expression, _ in self._steps), self._result]
        return all(expression.meta.is_row_separable(schema=frame.schema) for expression in expressions)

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

        expression = self._exact(node, operands) if operands else _parsed(node)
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

    def _exact(self, node: Node, operands: list[Operand]) -> pl.Expr:
        name, (first, *others) = _name(node), operands
        if name == "Cast" and is_time(target := self._dtype(_with_operands(node, pl.lit(None)))):
            return cast_time(first.expression, first.dtype, target, strict=node["Cast"]["options"] == "Strict")
        if name == "Strptime" and _time_format(node) is None:
            # Polars would guess a format from the first row of each batch.
            return cast_time(
                first.expression, first.dtype, self._dtype(_with_operands(node, pl.lit(""), pl.lit("raise")))
            )
        if first.dtype == pl.String and "TemporalExpr" in node.get("Function", {}).get("function", ()):
            timestamp = pl.Datetime("us")
            operands = [Operand(cast_time(first.expression, first.dtype, timestamp), timestamp), *others]
        operation = partial(_with_operands, node)
        dtype = (
            pl.Boolean()
            if name in (*COMPARISONS, "IsIn")
            else self._dtype(operation(*(x.expression for x in operands)))
        )
        return exact_operation(name, operation, operands, dtype)

    def _store(self, expression: pl.Expr, finished: list[str]) -> pl.Expr:
        name = f"__step{len(self._steps)}"
        self._types[name] = self._dtype(expression)
        self._steps.append((expression.alias(name), list(dict.fromkeys(finished))))
        return pl.col(name)

    def _dtype(self, expression: pl.Expr) -> Any:
        return _dtype(expression, self._types)


def read_text_as_numbers(parsed: pl.Expr, schema: pl.Schema, is_number: Callable[[str, bool], bool]) -> pl.Expr:
    """Add `NUMBER_SUFFIX` to the name of a text column wherever the expression needs that column as numbers.

    Text that is computed with, or compared with a number, is read if `is_number(name, False)`. Where text would do as
    well, as in `a < b` and `coalesce(a, 0)`, it is read only if all of it holds amounts: `is_number(name, True)`.
    """
    types = {**schema, **{name + NUMBER_SUFFIX: pl.Float64() for name in schema}}
    sums: list[list[Node]] = []

    def other_types(nodes: list[Node]) -> Iterator[Any]:
        for node in nodes:
            try:
                dtype = _dtype(_parsed(node), types)
            except pl.exceptions.PolarsError:  # `Steps` reports it, or replaces the operation
                dtype = pl.Null()
            yield dtype.inner if dtype == pl.List else dtype

    def visit(node: Node) -> list[Node]:
        """Rename columns below `node`, and return those that may still pass their text on as its result."""
        name, children = _name(node), _children(node)
        if name == "Column":
            return [node] if types.get(node["Column"]) == pl.String else []
        found = [(child, visit(child)) for child in children]
        if name == "Ternary":
            del found[0]  # the condition
        if not (texts := [column for _, columns in found for column in columns]):
            return []
        others = list(other_types([child for child, columns in found if not columns]))
        beside_number = any(dtype.is_numeric() for dtype in others)
        needed = name in _ARITHMETIC or (beside_number and name in {*COMPARISONS, "IsIn", *_COMBINING})
        possible = beside_number if name in _CHOOSING else not others and name in ORDERINGS | _COMBINING
        if needed or (possible and all(is_number(column["Column"], True) for column in texts)):
            for column in texts:
                if is_number(column["Column"], False):
                    column["Column"] += NUMBER_SUFFIX
            return []
        if name == "Plus" and not others:
            sums.append(texts)
        return texts if name in _COMBINING | _CHOOSING and pl.String not in others else []

    visit(tree := _tree(parsed))
    for names in ([column["Column"] for column in texts] for texts in sums):
        if all(types[name] == pl.String and is_number(name, False) for name in names):
            raise pl.exceptions.InvalidOperationError(
                f"`{names[0]}` is text that holds numbers. Add with `cast({names[0]} as double)`, or join with `||`"
            )
    return _parsed(tree)


def terms_of(condition: pl.Expr) -> list[pl.Expr]:
    """The operands of a condition's outermost `and`s."""
    if _name(node := _tree(condition)) != "And":
        return [condition]
    return [term for child in _children(node) for term in terms_of(_parsed(child))]


def is_monotonic(condition: pl.Expr) -> bool:
    """Whether it orders a column, or the column's date, against a constant. If it fails for two values, it then fails
    for all between them."""
    if _name(node := _tree(condition)) not in ORDERINGS:
        return False
    varying = [child for child in _children(node) if _parsed(child).meta.root_names()]
    dates = [child["Cast"]["expr"] for child in varying if child.get("Cast", {}).get("dtype") == {"Literal": "Date"}]
    return len(varying) == 1 and _name((dates or varying)[0]) == "Column"


def _dtype(expression: pl.Expr, types: Mapping[str, Any]) -> Any:
    schema = {name: types[name] for name in expression.meta.root_names()}
    return pl.DataFrame(schema=schema).lazy().select(expression).collect_schema().dtypes()[0]


def _time_format(node: Node) -> str | None:
    return node["Function"]["function"]["StringExpr"]["Strptime"][1]["format"]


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
