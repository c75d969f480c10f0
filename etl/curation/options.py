"""The spec's key `dedup`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from etl.options import Count, OptionError, Options, Real
from etl.rows.rules import one_or_more


class Dedup(Options):
    """Keep one row of each set of duplicates: rows with equal values, or with `near`, rows with similar text."""

    column: str | None = None
    """The one column to compare."""
    columns: Annotated[tuple[str, ...], BeforeValidator(one_or_more), Field(min_length=1)] | None = None
    """The columns to compare, or patterns such as `"*"`. A row with no value in any of them is no duplicate."""
    keep: Literal["first", "last"] = "first"
    """Which of equal rows is kept, by `order` and then in the source's order."""
    order: str | None = None
    """A column of times or numbers. A row that has no value in it is kept only if no other has one."""
    near: Annotated[Real, Field(ge=0.5, le=1)] | None = None
    """Drop a row whose text has at least this Jaccard similarity to that of an earlier row."""
    ngram: Annotated[Count, Field(le=32)] = 5
    """With `near`: texts are compared as sets of runs of so many words."""

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if (self.column is None) == (self.columns is None):
            raise OptionError("columns", 'give either `column` or `columns`. `columns: "*"` compares whole rows.')
        if self.near is None and self.ngram != type(self).model_fields["ngram"].default:
            raise OptionError("ngram", "it goes with `near`.")
        if self.near is not None and self.compares_rows:
            raise OptionError(
                "order" if self.order else "keep", "`near` keeps the first of similar rows. Remove this, or `near`."
            )
        return self

    @property
    def patterns(self) -> tuple[str, ...]:
        return self.columns or (self.column or "",)

    @property
    def named(self) -> tuple[str, ...]:
        return (*self.patterns, self.order) if self.order else self.patterns

    @property
    def key(self) -> str:
        """The option that names the columns, for messages."""
        return "columns" if self.columns else "column"

    @property
    def compares_rows(self) -> bool:
        """Whether a new row can take the place of a stored one."""
        return self.keep == "last" or self.order is not None

    @property
    def reason(self) -> str:
        """What the dropped rows are counted under."""
        named = "row" if self.patterns == ("*",) else ", ".join(self.patterns)
        return f"duplicate {named}" if self.near is None else f"near duplicate {named}"


DedupList = Annotated[tuple[Dedup, ...], BeforeValidator(one_or_more), Field(max_length=16)]
