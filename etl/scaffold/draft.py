"""A draft spec, with a comment for each key, and its rendering as YAML."""

import json
import re
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from etl.spec.variables import escaped
from etl.storage.records import Record

_WIDTH = 116
_PLAIN = re.compile(r"[A-Za-z_][\w./-]*", re.ASCII)
_RESERVED = {"true", "false", "null", "yes", "no", "on", "off", "y", "n", "inf", "nan", "infinity"}


class Verbatim(str):
    """Text that the user gave for the spec. In any other, `${NAME}` is data and names no variable."""


class InitResult(Record):
    spec: str
    """The file that was written."""
    format: str
    files: int
    sampled_rows: int
    features: dict[str, dict[str, Any]]
    time: str | None
    """For a folder of several tables: the source's column of times."""
    tables: dict[str, dict[str, Any]]
    join: tuple[dict[str, Any], ...]
    aggregate: tuple[dict[str, Any], ...]
    left_out: dict[str, str]
    """Columns, and why."""
    tables_left_out: dict[str, str]
    remarks: tuple[str, ...]
    columns: dict[str, list[str]]
    """The columns that each feature reads."""
    task: str | None
    """For text and speech: what the spec trains."""
    tokenizer: str | None
    tried_rows: int
    counts: dict[str, int]
    """What the tokenizer made of the rows that were tried: their tokens, those that are trained, and the like."""


@dataclass
class Draft:
    keys: dict[str, tuple[Any, str]] = field(default_factory=dict)
    """The top-level keys that have no field here, each with its value and comment."""
    source: dict[str, tuple[Any, str]] = field(default_factory=dict)
    features: dict[str, tuple[dict[str, Any], str]] = field(default_factory=dict)
    tables: dict[str, tuple[dict[str, Any], str]] = field(default_factory=dict)
    join: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    aggregate: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)
    tables_left_out: dict[str, str] = field(default_factory=dict)
    columns: dict[str, list[str]] = field(default_factory=dict)
    """The columns that each feature read when it was tried."""
    task: str | None = None
    tried_rows: int = 0
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, wanted: str, options: dict[str, Any], why: str) -> str:
        """Add a feature, and return the free name that it gets."""
        stem = identifier(wanted)
        names = (stem if number == 1 else f"{stem}_{number}" for number in range(1, len(self.features) + 3))
        name = next(name for name in names if self._is_free(name))
        self.features[name] = options, f"guess: {why}"
        return name

    def add_filter(self, condition: str, finding: str) -> None:
        conditions, why = self.keys.get("filter", ([], "guess: rows with nothing to train on are left out"))
        self.keys["filter"] = [*conditions, condition], f"{why}. {finding}"

    def text(self, head: list[str]) -> str:
        lines = [*head, "source:", *_entries(self.source, "  "), *_entries(self.keys, "")]
        lines += ["tables:", *_entries(self.tables, "  ")] if self.tables else []
        lines += [*_items("join", self.join), *_items("aggregate", self.aggregate)]
        lines += ["features:", *_entries(self.features, "  ")]
        for title, reasons in (("Left out", self.left_out), ("Tables left out", self.tables_left_out)):
            lines += ["", f"# {title}:"] if reasons else []
            lines += [line for name, why in reasons.items() for line in comment(f"{name}: {why}", "", "  ")]
        return "\n".join([*lines, ""])

    def _is_free(self, name: str) -> bool:
        # A feature whose length varies takes `<name>_length` too.
        return not any(name in (other, f"{other}_length") or other == f"{name}_length" for other in self.features)


def bucket_count(rows: int) -> int:
    return max(1, min(30, rows // 20))


def identifier(name: str) -> str:
    """A column's or a table's name in letters, digits and underscores."""
    return re.sub(r"\W+", "_", name).strip("_") or "column"


def quoted(column: str) -> str:
    """Quote a column's name for an expression, where it could otherwise be taken for a keyword."""
    return '"' + column.replace('"', '""') + '"'


def comment(text: str, indent: str = "", within: str = "") -> list[str]:
    """Wrap text as YAML comment lines. Control characters are escaped, so no column name can end the comment."""
    flat = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    lines = textwrap.wrap(
        flat, _WIDTH - len(indent), subsequent_indent=within, break_long_words=False, break_on_hyphens=False
    )
    return [f"{indent}# {within}{line}" for line in lines]


def _entries(entries: dict[str, tuple[Any, str]], indent: str) -> list[str]:
    lines = []
    for key, (value, why) in entries.items():
        lines += comment(why, indent)
        line = f"{indent}{_flow(key)}: {_flow(value)}"
        if len(line) <= _WIDTH or not isinstance(value, dict):
            lines.append(_wrapped(f"{indent}{_flow(key)}: ", value))
        else:
            lines.append(f"{indent}{_flow(key)}:")
            lines += [_wrapped(f"{indent}  {_flow(option)}: ", setting) for option, setting in value.items()]
    return lines


def _items(key: str, items: list[tuple[dict[str, Any], str]]) -> list[str]:
    lines = [f"{key}:"] if items else []
    for options, why in items:
        lines += comment(why, "  ")
        if len(line := f"  - {_flow(options)}") <= _WIDTH:
            lines.append(line)
        else:
            first, *rest = _entries({option: (value, "") for option, value in options.items()}, "    ")
            lines += [f"  - {first.lstrip()}", *rest]
    return lines


def _wrapped(start: str, value: Any) -> str:
    if not isinstance(value, list) or not value:
        return start + _flow(value)
    lines = [f"{start}[{_flow(value[0])}"]
    for item in map(_flow, value[1:]):
        if len(lines[-1]) + len(item) + 3 > _WIDTH:
            lines[-1:] = [f"{lines[-1]},", " " * (len(start) + 1) + item]
        else:
            lines[-1] += f", {item}"
    return "\n".join(lines) + "]"


def _flow(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_flow(key)}: {_flow(inner)}" for key, inner in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_flow, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    value = value if isinstance(value, Verbatim) else escaped(value)
    if _PLAIN.fullmatch(value) and value.lower() not in _RESERVED:
        return value
    if '"' in value and value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    spelled = re.sub(r'["\\]', r"\\\g<0>", value).replace("\n", "\\n")
    return '"' + "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in spelled) + '"'
