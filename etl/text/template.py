"""Render a chat template in a sandbox, as transformers does, and record which message each part of the text is for.

A template writes a conversation in a loop over its messages. The compiler here makes such a loop also hand out the
message that it is at. That changes neither the template nor its text, and one rendering shows where every turn lies.
"""

import json
from collections.abc import Iterator, Mapping
from datetime import date
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from jinja2 import Template, TemplateError, TemplateSyntaxError, Undefined, nodes
from jinja2.compiler import Frame
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.utils import missing

from etl.options import OptionError
from etl.text.budget import (
    BUDGET,
    INTERNAL_LINE,
    Budget,
    BudgetedCompiler,
    BudgetedSandbox,
    FlatNamespace,
    count_nodes,
    reserve_result,
)
from etl.text.conversations import Message
from etl.text.skeleton import Placeholder

# What a template's bugs and refusals raise. A missing key, for one, ends as a TypeError.
RENDER_ERRORS = (TemplateError, TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError)

# In place of a loop's depth, for the two ends of a `generation` block.
_OPEN, _CLOSE = -1, -2
# Up to so many characters, the rendered text is not worth counting against the budget.
_SHORT_TEXT = 1 << 16
_DICT_ATTRIBUTES = frozenset(dir(dict))
_SAFE_ATTRIBUTES: dict[type, set[str]] = {
    LoopContext: {"first", "last", "index", "index0", "length"},
    dict: {"get", "items", "keys", "values"},
    str: {"strip", "lstrip", "rstrip", "split", "startswith", "endswith", "lower", "upper"},
}


class Turn(NamedTuple):
    """A range of the text that was written for one message."""

    message: Message
    start: int
    end: int


class Rendering(NamedTuple):
    text: str
    turns: list[Turn]
    tagged: list[Turn]
    """What the template itself marks with `generation`. Outside a loop, the message is empty."""


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any], today: date) -> None:
        environment = _Sandbox(
            {"tojson": _to_json}, trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        try:
            tree = environment.parse(source)
            self.names = {name.name for name in tree.find_all(nodes.Name)}
            self._nodes = count_nodes(tree)
            self._template = environment.from_string(tree)
        except TemplateSyntaxError as error:
            raise OptionError("template", f"line {error.lineno} of the template: {error.message}") from None
        except (RecursionError, SyntaxError):  # Python's own limits, on the code that Jinja makes
            raise OptionError("template", "the template is nested too deeply.") from None
        self.source = source
        self.variables = {
            **environment.globals,
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: _strftime(today, pattern),
            "dict": lambda *items, **more: dict(*items, **more),
            "documents": None,
            **variables,
        }

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> Rendering:
        """Raises one of RENDER_ERRORS, or BudgetExceeded."""
        return self._render(self._template, messages, tools, prompt)

    def render_placeholders(self, messages: list[Message]) -> Rendering:
        """Render messages whose content is a Placeholder. Also raises Inspected."""
        return self._render(self._for_placeholders, messages, None, False)

    @cached_property
    def _for_placeholders(self) -> Template:
        """Compiled templates call `str` on what they write. This copy lets placeholders through."""
        template = self._template.environment.from_string(self.source)
        template.root_render_func.__globals__["str"] = lambda value: value if type(value) is Placeholder else str(value)
        return template

    def _render(self, template: Template, messages: list[Message], tools: Any, prompt: bool) -> Rendering:
        variables = {**self.variables, "messages": messages, "tools": tools, "add_generation_prompt": prompt}
        budget = Budget(self._nodes, len(self.source), variables)
        token = BUDGET.set(budget)
        try:
            chunks: Iterator[Any] = template.root_render_func(template.new_context(variables, shared=True))
            if template is not self._template:
                chunks = (chunk.written if type(chunk) is Placeholder else chunk for chunk in chunks)
            return self._joined(chunks, budget)
        finally:
            BUDGET.reset(token)

    def _joined(self, chunks: Iterator[Any], budget: Budget) -> Rendering:
        texts, turns, tagged = [], [], []
        # By depth, the message that a loop is at, or else that of the loop around it.
        current: list[Message] = [{}]
        at = start = opened = 0
        for chunk in chunks:
            if type(chunk) is not tuple:
                texts.append(chunk)
                at += len(chunk)
                if at > _SHORT_TEXT:
                    budget.reserve(at)
                continue
            depth, item = chunk
            before = current[-1]
            if depth == _OPEN:
                opened = at
            elif depth == _CLOSE:
                tagged.append(Turn(before, opened, at))
            else:
                del current[depth:]
                current.append(item if type(item) is dict and "role" in item else current[-1])
                if current[-1] is not before:
                    if before and at > start:
                        turns.append(Turn(before, start, at))
                    start = at
        return Rendering("".join(texts), turns, tagged)


class _Compiler(BudgetedCompiler):
    """Yields `(depth, item)` at each step of a loop and `(depth, None)` after it.

    What a macro or a block writes becomes a value that the template may work on, so nothing is added there.
    """

    _depth = 0

    def visit_For(self, node: nodes.For, frame: Frame) -> None:
        if frame.buffer is not None or node.recursive or node.find(nodes.Output) is None:
            super().visit_For(node, frame)
            return
        self._depth += 1
        item: nodes.Expr = nodes.Const(None)
        if isinstance(node.target, nodes.Name):
            item = nodes.Name(node.target.name, "load")
            # The budget has put a filter around what is looped over.
            items = node.iter.node if isinstance(node.iter, nodes.Filter) else node.iter
            if isinstance(items, nodes.Call) and items.node == nodes.Name("range", "load"):
                _note_lookups(node.body, item, self._depth)
        node.body.insert(0, _note(self._depth, item))
        super().visit_For(node, frame)
        self.writeline(f"yield {self._depth}, None")
        self._depth -= 1

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        """Without the `do` extension, only `_note` makes such a statement."""
        self.writeline("yield " if frame.buffer is None else "")
        self.visit(node.node, frame)


class _Generation(Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_note(_OPEN, nodes.Const(None)), *body, _note(_CLOSE, nodes.Const(None))], lineno=line)


class _Sandbox(BudgetedSandbox):
    code_generator_class = _Compiler

    # Jinja's checks of `message.role`, `loop.first` and `text.strip` would take most of a rendering's time.
    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is FlatNamespace and attribute[0] != "_":
            value = getattr(obj, attribute, missing)
            return Undefined(obj=obj, name=attribute) if value is missing else value
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if type(obj) is dict and type(argument) is str and argument not in obj and argument not in _DICT_ATTRIBUTES:
            return Undefined(obj=obj, name=argument)
        try:
            return obj[argument]
        except (TypeError, LookupError):
            return super().getitem(obj, argument)


def _note(depth: int, item: nodes.Expr) -> nodes.ExprStmt:
    return nodes.ExprStmt(nodes.Tuple([nodes.Const(depth), item], "load", lineno=INTERNAL_LINE), lineno=1)


def _note_lookups(body: list[nodes.Node], counter: nodes.Expr, depth: int) -> None:
    """Record the message in a loop over indices, which gets it with `set message = messages[i]`."""
    for place, statement in reversed(list(enumerate(body))):
        if isinstance(statement, nodes.If):
            for branch in (statement.body, statement.else_, *(other.body for other in statement.elif_)):
                _note_lookups(branch, counter, depth)
        elif isinstance(statement, nodes.Assign) and isinstance(statement.target, nodes.Name):
            value = statement.node
            if isinstance(value, nodes.Getitem) and value.arg == counter:
                body.insert(place + 1, _note(depth, nodes.Name(statement.target.name, "load")))


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _strftime(today: date, pattern: str) -> str:
    reserve_result("format", pattern, [])
    return today.strftime(pattern)


def _refuse(message: str) -> None:
    raise TemplateError(message)
