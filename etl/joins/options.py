"""The spec's keys `join` and `aggregate`, and what a table has beside its files."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from etl.errors import listed
from etl.options import Count, OptionError, Options, parse_duration
from etl.rows.rules import Rules, Sql, YamlText, one_or_more

SOURCE = "source"
"""The name under which an aggregate reads the source's own rows."""
FUNCTIONS = ("count", "sum", "avg", "min", "max", "stddev", "first", "last", "list")

_NUMBER = re.compile(r"\d+(\.\d+)?")
_CALL = re.compile(r"\s*(\w+)\s*\(\s*(distinct\b)?(.*)\)\s*", re.IGNORECASE | re.DOTALL)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*\"""")


class Call(NamedTuple):
    """An aggregate as the spec writes it, such as `sum(amount)`."""

    function: str
    """One of FUNCTIONS, or `distinct`."""
    argument: str | None
    """A row expression, or None for `count(*)`."""


def parse_call(text: str) -> Call:
    """Raises ValueError."""
    match = _CALL.fullmatch(text)
    if not match or not _is_balanced(match[3]):
        raise ValueError(f"`{text}` is not one aggregate, such as `sum(amount)`. Combine aggregates with `derive`")
    function, distinct, argument = match[1].lower(), match[2], match[3].strip()
    if function not in FUNCTIONS:
        raise ValueError(f"`{text}` is no aggregate. Choose from {listed(FUNCTIONS)}")
    if distinct and function != "count":
        raise ValueError(f"`{text}`: only `count` takes `distinct`")
    if argument == "*" and function == "count" and not distinct:
        return Call(function, None)
    if argument in ("", "*"):
        raise ValueError(f"`{text}` needs a column or an expression between its parentheses")
    return Call("distinct" if distinct else function, argument)


def is_bare_number(length: str) -> bool:
    return bool(_NUMBER.fullmatch(length))


def _is_balanced(text: str) -> bool:
    depth = 0
    for character in _QUOTED.sub("", text):
        if (depth := depth + (character == "(") - (character == ")")) < 0:
            return False
    return depth == 0


def _checked_call(text: str) -> str:
    parse_call(text)
    return text


def _length(text: str) -> str:
    if not is_bare_number(text := text.strip()):
        parse_duration(text)
    return text


def _pairs(key: Any) -> Any:
    if isinstance(key, Mapping):
        return key
    pairs = [part if isinstance(part, Mapping) else {str(part): str(part)} for part in one_or_more(key) if part]
    return {ours: theirs for pair in pairs for ours, theirs in pair.items()}


def _entries(given: Any) -> Any:
    return () if given is None else one_or_more(given)


Length = Annotated[YamlText, AfterValidator(_length)]
Key = Annotated[dict[str, str], Field(min_length=1), BeforeValidator(_pairs)]


class TableRules(Rules):
    """What is done to a table's rows before they are joined."""

    time: str | None = None
    """The column of each row's time. A source row then sees only the table's past."""
    delay: Length | None = None
    """How long after its time a row becomes known, such as `10m`."""
    static: bool = False
    """The values that are used were known before all rows of the source. The table then needs no `time`, even if it has
    a column such as `updated_at`."""

    @model_validator(mode="after")
    def _suits_a_table(self) -> Self:
        if self.delay is not None and self.time is None:
            raise OptionError("delay", "it is added to a row's time, so the table needs `time` too.")
        if self.static and self.time is not None:
            raise OptionError("static", "a table with a `time` is seen only in the past. Remove one of the two.")
        if self.downsample:
            raise OptionError("downsample", "only the source's rows can be downsampled. A table takes `filter`.")
        return self


class Join(Options):
    """Add the columns of one row of a table: that of the key, or with a `time` the latest at or before the row's."""

    table: str
    """One of `tables`."""
    key: Key
    """A column, a list of columns, or a mapping from the source's columns to the table's."""
    columns: Annotated[tuple[str, ...], BeforeValidator(one_or_more)] | None = None
    """The table's columns to add, which may be globs. By default all but its key and its time."""
    prefix: str = ""
    """Put before the name of each added column."""
    max_age: Length | None = None
    """How old the table's row may be, such as `30d`."""
    unmatched: Literal["keep", "filter", "reject"] = "keep"
    """What becomes of a row without a match. If it is kept, the added columns are missing."""


class Aggregate(Options):
    """Add aggregates of a table's rows that have the key and, with a `time`, lie strictly before the row's."""

    table: str
    """One of `tables`, or `source` for the source's own rows."""
    key: Key
    """A column, a list of columns, or a mapping from the source's columns to the table's."""
    window: Length | Annotated[tuple[Length, ...], Field(min_length=1)] | None = None
    """How far back to look, such as `7d`; by default all the way. `[1d, 7d]` makes `n_1d` and `n_7d` of `n`."""
    last: Count | None = None
    """Take only so many of the latest rows that meet `where`."""
    where: Sql | None = None
    """An SQL condition that the table's rows must meet."""
    columns: dict[str, Annotated[Sql, AfterValidator(_checked_call)]] = Field(min_length=1)
    """The new columns: `count`, `count(distinct x)`, `sum`, `avg`, `min`, `max`, `stddev`, `first`, `last` or `list`
    of a row expression."""

    @model_validator(mode="before")
    @classmethod
    def _one_error_a_window(cls, given: Any) -> Any:
        window = given.get("window") if isinstance(given, Mapping) else None
        try:
            for length in () if window is None else one_or_more(window):
                _length(str(length))
        except ValueError as error:
            raise OptionError("window", f"{error}.") from None
        return given

    def by_window(self) -> list[tuple[str | None, dict[str, str]]]:
        """Each window, with the names of its columns and their aggregates."""
        if not isinstance(self.window, tuple):
            return [(self.window, self.columns)]
        return [
            (window, {f"{name}_{window.replace(' ', '')}": text for name, text in self.columns.items()})
            for window in self.window
        ]


JoinList = Annotated[tuple[Join, ...], BeforeValidator(_entries)]
AggregateList = Annotated[tuple[Aggregate, ...], BeforeValidator(_entries)]


class JoinOptions(Options):
    """The parts of a spec that decide the joined columns."""

    source: TableRules
    """The source's `time`, `map`, `function` and `derive`, and in a build its `filter`."""
    tables: dict[str, TableRules] = Field(default_factory=dict)
    join: JoinList = ()
    aggregate: AggregateList = ()
    zoned: bool | None = None
    """Whether times have a zone, if all are text and so their types do not tell."""

    @property
    def entries(self) -> list[Join | Aggregate]:
        return [*self.join, *self.aggregate]
