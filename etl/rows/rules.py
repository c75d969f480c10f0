"""The spec's keys for what happens to a row before the features see it."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, WithJsonSchema, field_validator

from etl.options import Options, Real
from etl.rows.function import RowFunction, name_of
from etl.rows.mapping import Scalar


def as_yaml_text(value: Any) -> Any:
    """A value that a spec lists, as the text that it has in YAML."""
    return str(value).lower() if isinstance(value, bool) else value if isinstance(value, dict | list) else str(value)


def one_or_more(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


def _sql(value: Any) -> Any:
    if value is None:
        raise ValueError("write an SQL expression here, or remove the key")
    return value


def _callable(call: Any) -> Any:
    if not (callable(call) or (isinstance(call, str) and ":" in call.strip(":"))):
        raise ValueError("name a function as `file.py:name` or `module:name`")
    return call


def _scalar(value: Any) -> Any:
    if not isinstance(value, Scalar):
        raise ValueError("a new value is text, a number, a boolean or null")
    return value


YamlText = Annotated[str, BeforeValidator(as_yaml_text), WithJsonSchema({"type": ["string", "number", "boolean"]})]
Sql = Annotated[YamlText, Field(min_length=1), BeforeValidator(_sql)]
Call = Annotated[
    str | RowFunction, PlainValidator(_callable), PlainSerializer(name_of), WithJsonSchema({"type": "string"})
]


class Function(Options):
    """A Python function from an Arrow record batch to further or changed columns, with as many rows."""

    call: Call
    """`file.py:name` or `module:name`. In a dict, it may be the function itself."""
    columns: tuple[str, ...] | None = Field(None, min_length=1)
    """The source columns that it is given, by default all."""
    files: Annotated[tuple[str, ...], BeforeValidator(one_or_more)] = ()
    """Files, folders or patterns that it reads. A change in them rebuilds the rows."""


class Downsample(Options):
    """Keep only a share of some training rows, and give the kept rows a larger weight to make up for the others."""

    where: Sql | None = None
    """The rows to thin out, by default all."""
    keep: Annotated[Real, Field(gt=0, le=1)]
    """The share of them that is kept."""
    weight: str = Field("weight", min_length=1)
    """The batch key of the rows' weights: 1 / `keep` for those, and 1 for all others."""


class Rules(Options):
    """The rules for rows, in the order in which they apply."""

    map: dict[str, dict[YamlText, Annotated[Any, BeforeValidator(_scalar)]]] = Field(default_factory=dict)
    """By column: values, and what replaces each."""
    function: Function | None = None
    derive: dict[str, Sql] = Field(default_factory=dict)
    """Further or changed columns, each an SQL expression that may use those before it."""
    filter: Annotated[tuple[Sql, ...], BeforeValidator(one_or_more)] = ()
    """SQL conditions that a row must meet."""
    downsample: Downsample | None = None

    @field_validator("function", mode="before")
    @classmethod
    def _bare_name(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, Mapping | Function) else {"call": given}

    def dumped_rules(self, *keys: str) -> dict[str, Any]:
        return self.model_dump(mode="json", include=set(keys or Rules.model_fields), exclude_defaults=True)
