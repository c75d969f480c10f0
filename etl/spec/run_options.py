"""The options of a run, defined once for `etl.build`, `etl.plan`, `etl.export`, the commands and the flows."""

import inspect
import os
from collections.abc import Callable
from typing import Annotated, Any, Self, TypeVar, get_type_hints

from pydantic import BeforeValidator, Field, ValidationError, WrapValidator
from pydantic.fields import FieldInfo

from etl.errors import InputError, suggest
from etl.options import Count, Options, parse_duration, parse_size

Function = TypeVar("Function", bound=Callable[..., Any])

CLUSTER_OPTIONS = ("workers", "memory", "scheduler", "stall_timeout")
STALL_TIMEOUT = "5min"


def must_be(requirement: str) -> WrapValidator:
    """A validator that states `requirement` in place of pydantic's message."""

    def validate(value: Any, handler: Callable[[Any], Any]) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"must be {requirement}, not {value!r}") from None

    return WrapValidator(validate)


def path_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _size_text(size: Any) -> str:
    parse_size(size)
    return str(size)


def _timeout_text(timeout: Any) -> str:
    if parse_duration(str(timeout)) < 1:
        raise ValueError(f"must be 1s or more, not {timeout!r}")
    return str(timeout)


Positive = Annotated[Count, must_be("a whole number, 1 or more")]
SizeText = Annotated[str, BeforeValidator(_size_text)]
TimeoutText = Annotated[str, BeforeValidator(_timeout_text)]
Location = Annotated[str, BeforeValidator(path_text)]


class CallOptions(Options):
    """Options that are both keywords and flags. A field's `title` is its placeholder in `--help`."""

    @classmethod
    def checked(cls, **values: Any) -> Self:
        """Validate `values`. Raises TypeError for an unknown keyword, and InputError with every invalid flag."""
        for name in values.keys() - cls.model_fields.keys():
            raise TypeError(f"There is no keyword argument `{name}`. {suggest(name, cls.model_fields)}")
        try:
            return cls(**values)
        except ValidationError as error:
            lines = []
            for problem in error.errors():
                place = "".join(f"{flag_of(str(name))}: " for name in problem["loc"][:1])
                finding = problem["msg"].removeprefix("Value error, ")
                lines.append(place + finding + ("" if finding.endswith((".", "?")) else "."))
            raise InputError("\n".join(lines)) from None

    @classmethod
    def as_keywords(
        cls, *names: str, annotate: Callable[[str, Any, FieldInfo], Any] = lambda name, kind, field: kind
    ) -> Callable[[Function], Function]:
        """Show the fields `names`, or all, in place of a function's `**options`, for `help`, typer and Prefect."""

        def decorate(function: Function) -> Function:
            signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
            fields = {name: cls.model_fields[name] for name in names or cls.model_fields}
            kinds = get_type_hints(cls)
            added = [
                inspect.Parameter(name, keyword, default=field.default, annotation=annotate(name, kinds[name], field))
                for name, field in fields.items()
            ]
            positional = [parameter for parameter in signature.parameters.values() if parameter.kind < keyword]
            keywords = [parameter for parameter in signature.parameters.values() if parameter.kind == keyword]
            function.__signature__ = signature.replace(parameters=positional + added + keywords)  # type: ignore[attr-defined]
            function.__annotations__ |= {parameter.name: parameter.annotation for parameter in added}
            return function

        return decorate


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


class RunOptions(CallOptions):
    """Where a build runs and how much it builds. None of these is stored with the dataset."""

    source: Location | None = Field(
        None, title="PATH", description="Read this, not the spec's source. NAME=PATH replaces one of `sources`."
    )
    output: Location | None = Field(None, title="URI", description="Write here, not to the spec's output.")
    workers: Positive | None = Field(
        None, title="N", description="Local worker processes. By default, as cores and memory allow."
    )
    memory: SizeText | None = Field(
        None, title="SIZE", description="For all processes, such as 2GiB. By default, half the machine's."
    )
    scheduler: str | None = Field(None, title="ADDRESS", description="Run on this Dask cluster.")
    stall_timeout: TimeoutText | None = Field(
        None,
        title="TIME",
        description=f"Retry a task after so long without progress; fail the third time. {STALL_TIMEOUT} by default.",
    )
    limit: Positive | None = Field(None, title="ROWS", description="Build a sample from across the source.")
    stream: bool = Field(False, description="Commit segments as they are built.")
    allow_shrink: bool = Field(
        False,
        description="Publish even if most of the last version's records, or of those that `last` holds out, are gone.",
    )
