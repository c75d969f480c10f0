"""The spec's `checks` key: what must hold before a version is published."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from etl.options import Options, Real, Whole
from etl.rows.rules import YamlText


def _share(given: Any) -> Any:
    try:
        share = float(given[:-1]) / 100 if isinstance(given, str) and given.endswith("%") else float(given)
    except (TypeError, ValueError):
        share = -1
    if isinstance(given, bool) or not 0 <= share <= 1:
        raise ValueError(f"`{given}` is not a share, such as `5%` or `0.05`")
    return share


def _for_all(given: Any) -> Any:
    return given if isinstance(given, dict) else {"*": given}


def _ordered(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if None not in bounds and bounds[0] > bounds[1]:
        raise ValueError("the lower bound is above the upper one")
    return bounds


Share = Annotated[float, BeforeValidator(_share), WithJsonSchema({"type": ["number", "string"]})]
Counts = Annotated[tuple[Whole | None, Whole | None], AfterValidator(_ordered)]
Shares = Annotated[tuple[Share | None, Share | None], AfterValidator(_ordered)]
SharesByColumn = Annotated[dict[str, Share], BeforeValidator(_for_all)]


class Checks(Options):
    """Limits on the records that the build reads, or for `rows` on the whole version.

    Keys may be globs. A single value, such as `unknown: 5%`, applies to every column.
    """

    rows: Counts = (None, None)
    """The fewest and the most rows in the version; null leaves a side open."""
    records: Counts = (None, None)
    """The fewest and the most records that the build reads."""
    rejected: Share | None = None
    """The largest share of rejected records."""
    missing: SharesByColumn = Field(default_factory=dict)
    """By column: the largest share of kept records without a value."""
    unknown: SharesByColumn = Field(default_factory=dict)
    """By column of a category: the largest share of training values that get no id."""
    matched: SharesByColumn = Field(default_factory=dict)
    """By join, as the summary names it: the least share of records with a match. `*` leaves aggregates out."""
    label_rate: dict[str, dict[YamlText, Shares]] = Field(default_factory=dict)
    """By feature and value: its least and largest share of the training rows."""
    drift: Annotated[dict[str, Annotated[Real, Field(ge=0)]], BeforeValidator(_for_all)] = Field(default_factory=dict)
    """By column: how far its training values may move from the last version's. For numbers, the shift of the mean in
    deviations. For categories and labels, the share of rows that would have to change their value."""
