"""Catch keys that are misspellings of an absent column, which `transform` would otherwise take as missing."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any

import pyarrow as pa

from etl.errors import InputError
from etl.sources.nested import inner_fields
from etl.sources.schema import plain_type


class KeyCheck:
    """Checks rows for the `columns` that are read. A `known` name is never taken for a misspelling.

    `any_case` has the columns that a key matches in any case, by their names in lower case. Without `typos`, only a
    difference in case or punctuation counts.
    """

    def __init__(self, columns: Iterable[str], known: Iterable[str], any_case: Collection[str], *, typos: bool) -> None:
        self._columns = _with_parents(columns)
        self._parents = {name.rpartition(".")[0] for name in self._columns} - {""}
        self._known, self._any_case, self._typos = self._columns | _with_parents(known), any_case, typos
        # A server sees the same keys again and again.
        self._check_keys = lru_cache(256)(self._check)

    def check_row(self, row: Mapping[str, Any]) -> None:
        self._check_keys(tuple(self._paths(row, "") if self._parents else row))

    def check_rows(self, rows: Any) -> None:
        """Check `rows`, in any form that `transform` takes."""
        if isinstance(rows, Mapping):
            self.check_row(rows)
        elif isinstance(rows, pa.Table | pa.RecordBatch):
            inner = [name for field in rows.schema for name, _ in inner_fields(field.name, plain_type(field.type))]
            self._check_keys((*rows.column_names, *inner))
        elif hasattr(rows, "columns"):
            self._check_keys(tuple(rows.columns))
        else:
            for row in rows:
                self.check_row(row)

    def _paths(self, row: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for key, value in row.items():
            yield (path := f"{prefix}{key}")
            if path in self._parents and isinstance(value, Mapping):
                yield from self._paths(value, f"{path}.")

    def _check(self, keys: tuple[Any, ...]) -> None:
        given = [key for key in keys if isinstance(key, str)]
        folded = {key.strip().casefold() for key in given}.intersection(self._any_case)
        unknown = [key for key in given if key not in self._known and key.strip().casefold() not in folded]
        for name in sorted(self._columns - _with_parents(given)) if unknown else ():
            for key in unknown if name.casefold() not in folded else ():
                if is_near(key, name, typos=self._typos):
                    raise InputError(
                        f"A row has the key `{key}`, and lacks the column `{name}`. Rename the key, or give "
                        f"`{name}` as None if it is missing."
                    )


def similar_names(available: Iterable[str], read: Collection[str]) -> tuple[str, ...]:
    """Return the source columns that are not read, but could be mistaken for a misspelling of one that is."""
    by_digits: dict[tuple[str, ...], list[str]] = {}
    for name in (columns := _with_parents(read)):
        by_digits.setdefault(_digits(name), []).append(name)
    others = (name for name in available if name not in columns)
    return tuple(name for name in others if any(is_near(name, column) for column in by_digits.get(_digits(name), ())))


def is_near(key: str, name: str, *, typos: bool = True) -> bool:
    """Whether two names differ only in case and punctuation, or by one letter too many, too few, wrong or misplaced."""
    first, second = _letters(key), _letters(name)
    if first == second:
        return bool(first)
    longest = max(len(first), len(second))
    # Numbered columns, and very short names, are all that close to each other.
    if not typos or longest < 4 or abs(len(first) - len(second)) > 1 or _digits(key) != _digits(name):
        return False
    return sum(block.size for block in SequenceMatcher(None, first, second).get_matching_blocks()) >= longest - 1


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _digits(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\d", name))


def _with_parents(names: Iterable[str]) -> set[str]:
    """Return the names and their parents, such as `user` for `user.age`."""
    return {name.rsplit(".", depth)[0] for name in names for depth in range(name.count(".") + 1)}
