"""Expressions that compute with a column of text such as `$3.17`, which they then read as numbers."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from etl.features.ledger import Ledger
from etl.parsing.amounts import NumberFormat
from etl.rows.expression import Expression

_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|[^\W\d]\w*(?:\.[^\W\d]\w*)*|\.?\d[\w.]*|<=>|<>|[<>!=]=|::|\|\||\S""")
# These patterns match an outline of the tokens around a column, in which `'` is any text and `0` any number.
_OPERATOR, _EQUALS = r"(?:[-+*/%]|[<>]=?|(?:not )?between)", r"(?:==?|!=|<>|<=>|is (?:not )?distinct from)"
_FUNCTION = r"(?:abs|ceil|ceiling|floor|round|trunc|sign|sqrt|cbrt|exp|ln|log\w*|pow|power|mod|div|greatest|least)"
_TEXT_BEFORE = re.compile(rf"(?:' (?:{_OPERATOR}|{_EQUALS}|,)|\|\|)$")
_TEXT_AFTER = re.compile(rf"(?:{_OPERATOR}|{_EQUALS}|,) (?:\w+ )?'|\|\||::|(?:not )?i?like\b")
_NUMBER_BEFORE = re.compile(rf"(?:^| )(?:{_OPERATOR}|0 {_EQUALS}|{_FUNCTION} \((?: \S+ ,)*|between \S+ and)$")
_NUMBER_AFTER = re.compile(rf"{_OPERATOR} |(?:{_EQUALS}|(?:not )?in \() (?:- )?0")
_WITH_DEFAULT = re.compile(r"(?:coalesce|ifnull|nullif) \($"), re.compile(r", (?:- )?0 \)")
_CONTEXT_TOKENS = 12


def used_as_numbers(text: str, names: Collection[str]) -> list[str]:
    """Those of the columns that the expression orders, computes with, or compares with a number."""
    return list(dict.fromkeys(name for _, name in _uses(text, names)))


def formats_of(fields: Iterable[pa.Field]) -> dict[str, NumberFormat]:
    return {field.name: found for field in fields if (found := NumberFormat.of(field))}


class NumericTextExpression:
    """An `Expression` in which the columns with these `formats` are numbers wherever they are used as such."""

    def __init__(self, text: str, available: Sequence[str], formats: Mapping[str, NumberFormat]) -> None:
        self.text, self._formats = text, formats
        self._sources = {f"{name} as a number": name for name in used_as_numbers(text, formats)}
        for token, name in reversed(list(_uses(text, formats))):
            text = f'{text[: token.start()]}"{name} as a number"{text[token.end() :]}'
        self._expression = Expression(text, [*available, *self._sources])
        self._expression.text = self.text
        self.columns = list(dict.fromkeys(self._sources.get(name, name) for name in self._expression.columns))

    def bind(self, types: Mapping[str, pa.DataType]) -> pa.DataType:
        self.type = self._expression.bind({**types, **dict.fromkeys(self._sources, pa.float64())})
        return self.type

    def __call__(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> pa.Array:
        return self._expression(self._with_numbers(columns, ledger), ledger)

    def holds(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> np.ndarray:
        return self._expression.holds(self._with_numbers(columns, ledger), ledger)

    def _with_numbers(self, columns: Mapping[str, pa.Array], ledger: Ledger) -> dict[str, pa.Array]:
        return {**columns, **{key: self._read(name, columns[name], ledger) for key, name in self._sources.items()}}

    def _read(self, name: str, texts: pa.Array, ledger: Ledger) -> pa.Array:
        numbers, invalid = self._formats[name].read(texts)
        detail = f"`{name}` holds {self._formats[name]}"
        ledger.reject(invalid, "expression failed", lambda row: f"{detail}, not `{texts[row].as_py()[:80]}`")
        return numbers


def _uses(text: str, names: Collection[str]) -> Iterator[tuple[re.Match[str], str]]:
    tokens = list(_TOKEN.finditer(text))
    outline = [_outlined(token[0]) for token in tokens]
    for place, token in enumerate(tokens):
        if (name := token[0].strip('"')) not in names or outline[place] in ("'", "0"):
            continue
        before = " ".join(outline[max(0, place - _CONTEXT_TOKENS) : place])
        after = " ".join(outline[place + 1 : place + _CONTEXT_TOKENS])
        if after.startswith("(") or _TEXT_BEFORE.search(before) or _TEXT_AFTER.match(after):
            continue
        defaulted = _WITH_DEFAULT[0].search(before) and _WITH_DEFAULT[1].match(after)
        if defaulted or _NUMBER_BEFORE.search(before) or _NUMBER_AFTER.match(after):
            yield token, name


def _outlined(token: str) -> str:
    if re.match(r"\.?\d", token):
        return "0"
    return {"'": "'", '"': "column"}.get(token[0], token.lower())
