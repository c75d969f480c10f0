"""The base of every block of options in a spec, and the registries of feature types and source formats."""

import ast
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import entry_points
from itertools import pairwise
from typing import Annotated, Any, Generic, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

T = TypeVar("T")

_SIZE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)
_DURATIONS = {
    "s sec second seconds": 1,
    "m min minute minutes": 60,
    "h hour hours": 3600,
    "d day days": 86_400,
    "w week weeks": 7 * 86_400,
}


def _describe(schema: dict[str, Any], model: type[BaseModel]) -> None:
    """Describe each option by the docstring below it. Pydantic would read those at import, which doubles its time."""
    described = {}
    for ancestor in (own for own in reversed(model.__mro__) if issubclass(own, Options)):
        with suppress(OSError, TypeError):  # the class has no source file
            [definition] = ast.parse(textwrap.dedent(inspect.getsource(ancestor))).body
            for statement, below in pairwise(getattr(definition, "body", ())):
                match statement, below:
                    case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        described[name] = inspect.cleandoc(text)
    # A model with a short form is the first of two choices.
    options = schema.get("anyOf", [schema])[0]["properties"]
    for name, field in model.model_fields.items():
        if name in described and (option := options.get(field.alias or name)) is not None:
            option.setdefault("description", described[name])


class Options(BaseModel):
    """A block of options. The model gives their validation, their JSON Schema and the build's fingerprint."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        json_schema_extra=_describe,
        defer_build=True,
    )


class OptionError(ValueError):
    """An option does not fit the data. The caller that has the spec adds the file and the line of `key`."""

    def __init__(self, key: str, message: str) -> None:
        super().__init__(key, message)
        self.key = key
        self.message = message


def parse_size(size: Any) -> int:
    """Bytes, from a number or from text such as `2GiB` or `500 MB`. A bare `2G` is binary, as in Slurm and Docker."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise ValueError(f"`{size}` is not a size. Write it like `2GiB` or `500MB`")
    number, prefix, binary = match.groups()
    base = 1000 if match[0][-1] in "bB" and not binary else 1024
    return int(float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.0f} B" if unit == "B" else f"{size_bytes:.1f} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.1f} TiB"


def parse_duration(text: str) -> float:
    """Seconds, from text such as `90s`, `30min`, `12h`, `7d` or `2 weeks`. Zero needs no unit."""
    if re.fullmatch(r"[\d. ]+M", text.strip()):
        raise ValueError(f"`{text}` could be months or minutes. Write it like `30d` or `30min`")
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]*)", text.strip().lower())
    seconds = next((length for names, length in _DURATIONS.items() if match and match[2] in names.split()), None)
    if not match or (seconds is None and (match[2] or float(match[1]))):
        raise ValueError(f"`{text}` is not a length of time. Write it like `30min`, `12h` or `7d`")
    return float(match[1]) * (seconds or 0)


def no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, not `{str(value).lower()}`")
    return value


Size = Annotated[int, BeforeValidator(parse_size), Field(gt=0)]
Whole = Annotated[int, BeforeValidator(no_boolean)]
Count = Annotated[Whole, Field(gt=0)]
Real = Annotated[float, BeforeValidator(no_boolean)]


class Registry(Generic[T]):
    """Classes by name, imported on use: the built-in ones, then those that packages add through an entry point."""

    def __init__(self, group: str, built_in: dict[str, str]) -> None:
        self.group = group
        self.built_in = built_in

    def __iter__(self) -> Iterator[str]:
        """Finding the entry points opens every installed package, so it waits until the built-in names are used up."""
        yield from self.built_in
        yield from sorted(_installed_names(self.group, tuple(sys.path)) - self.built_in.keys())

    def names(self) -> list[str]:
        return list(self)

    def get(self, name: str) -> type[T] | None:
        if name in self.built_in:
            module, _, attribute = self.built_in[name].partition(":")
            return getattr(importlib.import_module(module), attribute)
        return next((point.load() for point in entry_points(group=self.group, name=name)), None)


@cache
def _installed_names(group: str, search_path: tuple[str, ...]) -> set[str]:
    """`search_path` is only the cache's key."""
    return entry_points(group=group).names


def given_options(options: Options, *leaving_out: str) -> dict[str, Any]:
    """Those that differ from their defaults, as JSON data. So a release that adds an option changes no fingerprint."""
    return options.model_dump(mode="json", exclude_defaults=True, exclude=set(leaving_out) or None)
