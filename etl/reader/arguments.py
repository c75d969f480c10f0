"""The types of the reader's arguments. pydantic checks them, and a bad value is an `InputError`."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AllowInfNan, Field, InstanceOf, Strict, StrictInt, TypeAdapter, ValidationError, WrapValidator

from etl.errors import InputError


def _must_be(description: str) -> WrapValidator:
    def validate(value: Any, check: Callable[[Any], Any]) -> Any:
        try:
            return check(value.tolist() if isinstance(value, np.generic | np.ndarray) else value)
        except ValidationError:
            raise ValueError(description) from None

    return WrapValidator(validate)


Integer = Annotated[StrictInt, _must_be("a whole number")]
Index = Annotated[StrictInt, Field(ge=0), _must_be("a whole number, 0 or more")]
Count = Annotated[StrictInt, Field(ge=1), _must_be("a whole number, 1 or more")]
Counts = Annotated[Count | Sequence[Count], _must_be("a whole number, 1 or more, or a list of them")]
Seconds = Annotated[float, Strict(), Field(gt=0), AllowInfNan(False), _must_be("a number of seconds above 0")]
Positive = Annotated[float, Strict(), Field(gt=0), AllowInfNan(False), _must_be("a number above 0")]
_Weight = Annotated[float, Strict(), Field(ge=0), AllowInfNan(False), _must_be("a number")]
Weights = Annotated[
    Mapping[str, _Weight] | Literal[False], _must_be("a dict from each source's name to a number, 0 or more, or False")
]
Folder = Annotated[str | InstanceOf[os.PathLike[str]], _must_be("a path")]

_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def checked(name: str, value: Any, kind: Any) -> Any:
    """Return the argument as a plain Python value. `kind` is one of the types above, or that `| None`."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"`{name}` must be {error.errors()[0]['ctx']['error']}, not {value!r}.") from None


def check_fields(options: Any) -> None:
    """Apply `checked` to every field of a dataclass, in place."""
    for field in fields(options):
        vars(options)[field.name] = checked(field.name, getattr(options, field.name), field.type)
