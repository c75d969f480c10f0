"""The spec's `split` key."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from etl.options import OptionError, Options, Real
from etl.rows.rules import YamlText, one_or_more

TRAIN = "train"
MOST_SPLITS = 64


def _split_name(name: str) -> str:
    if not (name.isascii() and name.replace("_", "a").replace("-", "a").isalnum()):
        raise ValueError(f"the split name `{name}` becomes a folder, so use only letters, digits, `_` and `-`")
    return name


def with_train(splits: dict[str, Any]) -> dict[str, Any]:
    if TRAIN not in splits:
        raise ValueError(f"one split must be named `{TRAIN}`: the statistics come from it")
    if len(splits) > MOST_SPLITS:
        raise ValueError(f"there can be at most {MOST_SPLITS} splits")
    return splits


SplitName = Annotated[str, AfterValidator(_split_name)]
Fractions = Annotated[dict[SplitName, Annotated[Real, Field(gt=0)]], AfterValidator(with_train)]
Values = Annotated[tuple[YamlText, ...], BeforeValidator(one_or_more)]


class Split(Options):
    """How the rows of the `train` source are divided: at random, by time, or by a column's value."""

    fractions: Fractions | None = None
    """Each split's share. They add up to 1. With `time`, the earliest rows go to the first."""
    by: str | None = None
    """A column whose equal values land in one split."""
    stratify: str | None = None
    """A column each of whose values is divided by the fractions, exactly."""
    time: str | None = None
    """A column of times or numbers, to divide the rows in its order."""
    cutoffs: dict[SplitName, YamlText] | None = Field(None, min_length=1, max_length=MOST_SPLITS - 1)
    """With `time`, in place of `fractions`: where each split after `train` begins."""
    gap: YamlText | None = None
    """With `time`: how long before each cut-off rows are left out, such as `7d`, or a number among numbers."""
    column: str | None = None
    """A column whose value says which split a row is in."""
    values: Annotated[dict[SplitName, Values], AfterValidator(with_train)] | None = None
    """With `column`: each split's values. Rows with any other are filtered out."""

    @field_validator("fractions")
    @classmethod
    def _whole(cls, fractions: dict[str, float] | None) -> dict[str, float] | None:
        if fractions and not math.isclose(total := sum(fractions.values()), 1, abs_tol=1e-6):
            raise ValueError(f"the fractions add up to {total:g}, not 1")
        return fractions

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        for keys in (("by", "stratify", "time", "column"), ("fractions", "cutoffs", "values")):
            if len(given := [key for key in keys if getattr(self, key) is not None]) > 1:
                raise OptionError(given[1], f"give `{given[0]}` or `{given[1]}`, not both.")
        for key, needed in (("cutoffs", "time"), ("gap", "time"), ("values", "column"), ("column", "values")):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise OptionError(key, f"it goes with `{needed}`, which is missing.")
        if not (self.fractions or self.cutoffs or self.values):
            raise OptionError("fractions", "it is missing from `split`.")
        if self.cutoffs and TRAIN in self.cutoffs:
            raise OptionError("cutoffs", f"`{TRAIN}` is what comes before the first, so it has none.")
        return self

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.fractions or self.values or (TRAIN, *(self.cutoffs or ())))

    @property
    def key(self) -> str | None:
        """Which of `by`, `stratify`, `time` and `column` is given."""
        return next((key for key in ("by", "stratify", "time", "column") if getattr(self, key) is not None), None)

    @property
    def source_column(self) -> str | None:
        """The column that decides the split."""
        return self.key and getattr(self, self.key)

    @property
    def is_random(self) -> bool:
        return self.time is None and self.column is None
