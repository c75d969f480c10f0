"""Parse lists as Python, NumPy, JSON and PostgreSQL print them into a cell of text."""

import ast
import json
import re
import warnings
from contextlib import suppress

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_NULLS = ("None", "nan", "NaN", "null", "NULL", "<NA>", "NaT")
_CONSTANT = rf"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?|True|False|{'|'.join(_NULLS)}"
# NumPy 2 prints its scalars within a Python list as `np.str_('a')`.
_ITEM = rf"(?:np\.\w+\((?:{_QUOTED}|{_CONSTANT})\)|{_QUOTED}|{_CONSTANT})"
_LITERALS = re.compile(rf"{_ITEM}(?:\s*,\s*{_ITEM})*(?:\s*,)?|{_ITEM}(?:\s+{_ITEM})*|", re.S)
_ARRAY = re.compile(r"array\((\[.*\])(?:,\s*(?:shape=\(\d+,\)|dtype=[^(),]+))*\)", re.S)
_BRACKETS = ("[]", "()", "{}")

# How a text must begin for `read_list` to see a list in it.
LIST_START = r"^\s*(?:[\[({]|array\(\[|set\(\))"


class MalformedList(ValueError):
    """A text is printed as a list, but cannot be split into items."""


def read_list(text: str, separator: str) -> list[str | None] | None:
    """The items of a printed list, or None if the text is not one, as `(no genres listed)` is not.

    Quoted items and numbers are divided by commas or by white space. Words without quotes are divided by `separator`.
    """
    text = text.strip()
    text = array[1] if (array := _ARRAY.fullmatch(text)) else "{}" if text == "set()" else text
    brackets, inner = text[:1] + text[-1:], text[1:-1].strip()
    if brackets not in _BRACKETS:
        if text.startswith(("['", '["', "array([")):
            raise MalformedList("is not closed")
        return None
    if _LITERALS.fullmatch(inner) and (brackets != "()" or "," in inner or not inner):
        return [_value(item) for item in re.findall(_ITEM, inner, re.S)]
    if brackets == "()":
        if re.match(rf"(?:{_QUOTED})\s*,", inner, re.S):
            raise MalformedList("is nested, or has an unclosed quote")
        return None
    divider = r"\s" if separator == " " else re.escape(separator)
    pattern = rf"(?:{_QUOTED})(?=\s*(?:{divider}|$))|(?!{divider})\S(?:(?!{divider}).)*"
    items = [item.strip() for item in re.findall(rf"{divider}|({pattern})", inner, re.S) if item]
    for item in (item for item in items if not re.fullmatch(_QUOTED, item, re.S)):
        if "..." in item.split():
            raise MalformedList("is abbreviated with `...`")
        if re.search(r"""^['"]|["\[\]{}]""", item) or (brackets == "{}" and ": " in item):
            raise MalformedList("is nested, or has an unclosed quote")
    return [_value(item) for item in items]


def _value(item: str) -> str | None:
    if scalar := re.fullmatch(r"np\.\w+\((.*)\)", item, re.S):
        item = scalar[1]
    if item[:1] in ("'", '"'):
        return _unescaped(item) if "\\" in item else item[1:-1]
    # One missing item makes NumPy print a list's whole numbers as `1.`, and Python as `1.0`.
    return None if item in _NULLS else re.sub(r"^(-?\d+)\.0?$", r"\1", item)


def _unescaped(quoted: str) -> str:
    # JSON goes first, since it writes an emoji as two escapes, which Python would not join.
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return str(parse(quoted).encode().decode())
    raise MalformedList("has an invalid escape")
