"""A bound on the time and memory that a chat template takes for one conversation.

Jinja's sandbox keeps a template from Python's internals, but not from looping for ever or filling the memory. The bound
counts steps and sizes, never seconds, so a conversation is rendered or refused alike on every machine.
"""

import re
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextvars import ContextVar
from functools import wraps
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.runtime import BlockReference, Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from etl.text.skeleton import Placeholder

# A step is one node of the template's syntax tree, one item of a list, or this many characters.
_STEP_CHARACTERS = 100
_BASE_STEPS = 2_000_000
_MAX_BITS = 4096
# A shorter text is paid for by the step that makes it.
_SMALL_TEXT = 1024
# The line number of the nodes that a subclass of the compiler adds, which are not measured.
INTERNAL_LINE = -1

# Filters and methods whose result can be far larger than their arguments.
_PADDING = frozenset({"center", "ljust", "rjust", "zfill", "batch", "slice", "to_bytes"})
_INSERTING = frozenset({"indent", "wordwrap", "expandtabs", "tojson", "translate", "urlize"})
_FORMATTING = frozenset({"format", "format_map"})
_GROWING = _PADDING | _INSERTING | _FORMATTING | {"replace", "join", "round"}
# The commonest filters, which make nothing larger than what they are given.
_UNMEASURED = frozenset({"trim", "length", "count", "default", "first", "last", "items"})
# Jinja passes a call the variables of the enclosing loop or block under these names.
_SCOPES = frozenset({"_loop_vars", "_block_vars"})


class BudgetExceeded(Exception):
    """Stops the build, where a template's other errors reject one row, since the next row would take as long."""

    def __init__(self) -> None:
        super().__init__(
            "the chat template loops or makes text far beyond what a conversation calls for. Build with another "
            "`template`."
        )


class Budget:
    """What one rendering has used. Real templates get room in proportion to `variables`, which hold the messages."""

    def __init__(self, template_nodes: int, template_size: int, variables: Mapping[str, Any]) -> None:
        self.template_nodes = template_nodes
        self._variables: Mapping[str, Any] | None = variables
        self._steps, self._max_steps = template_nodes, _BASE_STEPS + template_nodes
        self._largest, self._fair_size = 0, 4 * template_size
        # Any step may work on the largest value, so steps cost more once that is out of proportion.
        self._price = 1

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps * self._price > self._max_steps:
            self._extend()

    def reserve(self, size: int) -> None:
        """Charge for a value of `size` characters. Raises BudgetExceeded."""
        if size > self._largest:
            self._largest = size
            self._price = 1 + max(0, size - self._fair_size) // _STEP_CHARACTERS
            self.spend(0)

    def size_of(self, value: Any) -> int:
        """The characters of a value, with all that it holds. A list that holds another twice counts it twice."""
        size, items = (len(value), 0) if type(value) is str else _measure(value, self._max_steps)
        self.spend(items + size // _STEP_CHARACTERS)
        return size

    def _extend(self) -> None:
        """Raise the limit in proportion to the conversation. Measuring it only here keeps ordinary renderings fast."""
        if self._variables is not None:
            size, items = _measure(self._variables, None)
            turns = len(self._variables["messages"])
            self._variables = None
            self._fair_size += 16 * size
            self._max_steps += 16 * self.template_nodes * items + 200 * turns**2 + (100 + turns // 10) * size
            self._price = 1 + max(0, self._largest - self._fair_size) // _STEP_CHARACTERS
        if self._steps * self._price > self._max_steps:
            raise BudgetExceeded


# Unset while a template is compiled, which keeps Jinja from computing a huge constant ahead.
BUDGET: ContextVar[Budget] = ContextVar("budget")


class BudgetedCompiler(CodeGenerator):
    """Compiles loops, and expressions that make a new text or list, so that they charge the budget."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        for loop in list(node.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "_loop", [nodes.Const(count_nodes(loop))], [], None, None)
        for addition in node.find_all(nodes.Add):
            # Only the whole of `a + b + c` is measured.
            vars(addition.left)["is_partial_sum"] = isinstance(addition.left, nodes.Add)
        super().visit_Template(node, frame)

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        sliced = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        measured = (
            sliced
            or isinstance(node, nodes.Add | nodes.Concat | nodes.List | nodes.Dict)
            or (isinstance(node, nodes.Tuple) and node.ctx == "load" and node.lineno != INTERNAL_LINE)
        )
        if not measured or vars(node).get("is_partial_sum"):
            return super().visit(node, *args, **kwargs)
        self.write("environment.sliced(" if sliced else "environment.measured(")
        super().visit(node, *args, **kwargs)
        return self.write(")")


class BudgetedSandbox(ImmutableSandboxedEnvironment):
    """Renders only while `BUDGET` is set."""

    code_generator_class = BudgetedCompiler
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self, filters: Mapping[str, Callable[..., Any]], **options: Any) -> None:
        super().__init__(**options)
        self.filters = {
            name: call if name in _UNMEASURED else _budgeted(name, call)
            for name, call in {**self.filters, **filters}.items()
        }
        self.filters["_loop"] = _loop
        self.globals["namespace"] = FlatNamespace
        del self.globals["lipsum"]

    @staticmethod
    def measured(value: Any) -> Any:
        kind = type(value)
        if kind is bool or value is None or (kind is str and len(value) < _SMALL_TEXT):
            return value
        budget = BUDGET.get()
        budget.reserve(budget.size_of(value))
        return value

    @staticmethod
    def sliced(value: Any) -> Any:
        """A slice of a list holds nothing new, so only the copy is paid for."""
        if type(value) is not list:
            return BudgetedSandbox.measured(value)
        BUDGET.get().spend(len(value))
        return value

    @staticmethod
    def concat(pieces: Iterable[str]) -> str:
        """Joins what a macro or a block has written."""
        listed = list(pieces)
        BUDGET.get().reserve(sum(map(len, listed)))
        return BudgetedSandbox.measured("".join(listed))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MAX_BITS:
                raise BudgetExceeded
            return super().call_binop(context, operator, left, right)
        if operator == "%":
            reserve_result("format", left, right if isinstance(right, tuple) else [right])
        elif operator == "*" and (isinstance(left, int) or isinstance(right, int)):
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if not isinstance(repeated, float):
                BUDGET.get().reserve(times * BUDGET.get().size_of(repeated))
        return self.measured(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is BuiltinMethodType and function.__name__ not in _GROWING and kwargs.keys() <= _SCOPES:
            # Such as `text.strip()`. Skipping Jinja's dispatch wins back much of the time that measuring takes.
            result = function(*args)
            return result if function.__name__ in ("get", "items") else self.measured(result)
        if function is FlatNamespace and not args:
            return function({key: value for key, value in kwargs.items() if key not in _SCOPES})
        budget = BUDGET.get()
        if kind is Macro and not (function.catch_varargs or function.catch_kwargs):
            # `concat` measures what it writes.
            budget.spend(budget.template_nodes)
            return function(context.eval_ctx, *args, **{key: kwargs[key] for key in kwargs.keys() - _SCOPES})
        given = [*args, *(value for key, value in kwargs.items() if key not in _SCOPES)]
        if kind is LoopContext and args:
            args = (_loop(args[0], budget.template_nodes), *args[1:])
        elif kind in (Macro, BlockReference, LoopContext):
            budget.spend(budget.template_nodes)
        if kind in (type, Macro):
            self.measured(given)
        elif (name := getattr(function, "__name__", None)) in _GROWING:
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            if name == "join" and args:
                args = (list(args[0]),)
                subject, given = args[0], [subject]
            reserve_result(name, subject, given)
        return self.measured(super().call(context, function, *args, **kwargs))


class FlatNamespace(Namespace):
    def __repr__(self) -> str:
        """Leave out the content, which assignments can nest with no expression being measured."""
        return "<Namespace>"


def count_nodes(tree: nodes.Node) -> int:
    return 1 + sum(1 for _ in tree.find_all(nodes.Node))


def reserve_result(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse a call of a filter or method that would make too large a value, before it does."""
    budget = BUDGET.get()
    number = max((abs(value) for value in arguments if isinstance(value, int)), default=0)
    longest = max((budget.size_of(value) for value in arguments if not isinstance(value, int)), default=0)
    if name == "round":
        if number > _MAX_BITS:
            raise BudgetExceeded
    elif name in _PADDING:
        budget.reserve(number * max(longest, 1))
    elif name in _INSERTING:
        budget.reserve(budget.size_of(subject) * max(number, longest))
    elif name == "join":
        budget.reserve(budget.size_of(subject) + len(subject) * longest)
    elif name == "replace":
        exact = type(subject) is str and arguments and type(arguments[0]) is str
        budget.reserve((subject.count(arguments[0]) if exact else budget.size_of(subject)) * longest)
    elif isinstance(subject, str | bytes):
        pattern = str(subject)
        fields = re.findall(r"%(?:\([^)]*\))?[-+#_^ \d.*]*|\{[^}]*", pattern)
        widths = sum(int(digits[:18]) for field in fields for digits in re.findall(r"[1-9]\d*", field))
        takes_width = any("*" in field or "{" in field[1:] for field in fields)
        widest = max(map(int, re.findall(r"\d{1,18}", str(arguments))), default=0) if takes_width else 0
        budget.reserve(widths + len(fields) * max(longest, widest))


def _budgeted(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja hands some filters its environment or context before the value.
    first, grows = int(hasattr(function, "jinja_pass_arg")), name in _GROWING

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if grows and (name != "tojson" or len(args) > 1 or kwargs.keys() - {"ensure_ascii"}):
            if name == "join":
                args = (*args[:first], list(args[first]), *args[first + 1 :])
            reserve_result(name, args[first], [*args[first + 1 :], *kwargs.values()])
        return BudgetedSandbox.measured(function(*args, **kwargs))

    return call


def _loop(items: Any, body_nodes: int) -> Any:
    """Pay for a whole loop before it starts."""
    if isinstance(items, Iterator):
        items = list(items)
    BUDGET.get().spend(len(items) * max(body_nodes, 1))
    return items


def _measure(value: Any, max_items: int | None) -> tuple[int, int]:
    """The characters and the items of a value. The count stops after `max_items`."""
    size = items = 0
    pending = [value]
    while pending and (max_items is None or items <= max_items):
        value = pending.pop()
        size += 1
        if type(value) is str:
            size += len(value)
        elif type(value) is Placeholder:
            size += len(value.written)
        elif isinstance(value, str | bytes | range):
            size += len(value)
        elif isinstance(value, int):
            if value.bit_length() > _MAX_BITS:
                size += value.bit_length() ** 2 // _MAX_BITS
        elif isinstance(value, dict | list | tuple | set | ItemsView | ValuesView):
            pending += [*value, *value.values()] if isinstance(value, dict) else value
            items += len(value)
    return size, items
