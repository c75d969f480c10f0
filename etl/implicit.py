"""Implicit columns, which the data does not hold, such as `file`. A spec gets one only by naming it.

No pattern matches one, a join does not bring it along, and it is no part of a row's identity.
"""

from collections.abc import Collection, Iterable

import pyarrow as pa

IMPLICIT = {b"etl.column": b"implicit"}


class ImplicitName(str):
    """An implicit column in a list of names."""


def is_implicit(field: pa.Field) -> bool:
    return IMPLICIT.items() <= (field.metadata or {}).items()


def names_of(schema: pa.Schema) -> list[str]:
    return [ImplicitName(field.name) if is_implicit(field) else field.name for field in schema]


def explicit(names: Iterable[str]) -> list[str]:
    return [name for name in names if not isinstance(name, ImplicitName)]


def with_added(names: Iterable[str], added: Collection[str]) -> list[str]:
    """The names, and then those that rules or joins add, which take the place of implicit ones."""
    kept = (name for name in names if not (isinstance(name, ImplicitName) and name in added))
    return list(dict.fromkeys([*kept, *added]))
