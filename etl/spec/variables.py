"""Replace `${NAME}` in a spec's text with the environment variable of that name."""

import os
import re
from collections.abc import Mapping
from typing import Any

from etl.spec.problems import Problems
from etl.spec.secrets import check_secret_variable, is_secret_variable, within_source
from etl.spec.yaml_file import KeyPath

_VARIABLE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^{}]*))?\}", re.ASCII)
_SQL_PART = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)|(?P<quoted>(?<!\w)[Ee]'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*")"""
    rf"|{_VARIABLE.pattern}",
    re.ASCII | re.DOTALL,
)


class Variables:
    """Expands one spec. Problems are added at their lines."""

    def __init__(self, problems: Problems, lines: dict[KeyPath, int]) -> None:
        self._problems, self._lines = problems, lines
        self.values: dict[str, str] = {}
        """The values of the variables that were used."""
        self.written: dict[str, str] = {}
        """By expanded text: the text as the spec has it."""
        self.unset: set[str] = set()

    def expanded(self, value: Any, path: KeyPath = ()) -> Any:
        if isinstance(value, str):
            return self._text(value, path) if "${" in value else value
        if type(value) in (list, tuple):
            return type(value)(self.expanded(item, (*path, number)) for number, item in enumerate(value))
        if not isinstance(value, Mapping):
            return value
        if path == ("cluster",) and str(value.get("class")).startswith("dask_jobqueue."):
            # These options go into a job script, whose shell has the variables of its own machine.
            return {key: item if key == "options" else self.expanded(item, (*path, key)) for key, item in value.items()}
        result = {}
        for key, inner in value.items():
            name = self.expanded(key, (*path, key))
            if name in result:
                self._problems.add((*path, key), f"`{key}` comes to the same as another key. Remove one of the two.")
            if name != key and (*path, key) in self._lines:
                self._lines[*path, name] = self._lines[*path, key]
            result[name] = self.expanded(inner, (*path, key))
        return result

    def _text(self, text: str, path: KeyPath) -> str:
        used: dict[str, str] = {}

        def value_of(match: re.Match[str], quote: str = "") -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if not (value := os.environ.get(name, "")):
                if default is None:
                    self.unset.add(name)
                    self._problems.add(path, _unset(name))
                return default or ""
            used[name] = value
            value = value.replace("\\", "\\\\") if quote in ("E", "e") else value
            mark = '"' if quote == '"' else "'"
            return value.replace(mark, 2 * mark) if quote else value

        def in_sql(part: re.Match[str]) -> str:
            quote = part[0][0] if part["quoted"] else ""
            return part["comment"] or _VARIABLE.sub(lambda match: value_of(match, quote), part[0])

        result = _SQL_PART.sub(in_sql, text) if _holds_sql(path) else _VARIABLE.sub(value_of, text)
        for name in filter(is_secret_variable, used):
            check_secret_variable(name, used[name], result, path, self._problems)
        self.values |= used
        self.written[result] = text
        return result


def escaped(text: str) -> str:
    """`text` as a spec must spell it, if it is to name no variable."""
    return _VARIABLE.sub(lambda match: f"${match[0]}", text)


def masked_values(text: str, values: Mapping[str, str]) -> str:
    """A message with `${NAME}` in place of each value that may be a secret."""
    for name, value in sorted(values.items(), key=lambda pair: -len(pair[1])):
        # Replacing a short value, such as a number, would garble the message.
        if is_secret_variable(name) or len(value) >= 6:
            text = text.replace(value, f"${{{name}}}")
    return text


def _unset(name: str) -> str:
    state = "empty" if name in os.environ else "not set"
    return (
        f"the environment variable `{name}` is {state}. Set it, give a default as in `${{{name}:-default}}`, or write "
        f"`$${{{name}}}` for the literal text."
    )


def _holds_sql(path: KeyPath) -> bool:
    """Whether the text there is a query or an expression, in whose quotes a value must stay text."""
    keys = within_source(path) or path
    if keys[:1] == ("aggregate",):
        return "where" in keys or "columns" in keys
    return keys[:1] in (("sql",), ("filter",), ("derive",)) or keys == ("downsample", "where")
