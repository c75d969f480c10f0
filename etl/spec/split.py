"""The spec's `split` key."""

import math
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from etl.options import OptionError, Options, Real, Whole
from etl.rows.rules import YamlText, one_or_more

TRAIN, VALIDATION = "train", "validation"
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
    by: str | Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """A column, or a list of them, whose equal values land in one split."""
    stratify: str | None = None
    """A column each of whose values is divided by the fractions: exactly, or with `by` as nearly as groups allow."""
    folds: Annotated[Whole, Field(ge=2, le=MOST_SPLITS)] | None = None
    """Divides the training rows at random into so many equal folds, of which one becomes the split `validation`."""
    fold: Annotated[Whole, Field(ge=0)] = 0
    """With `folds`: which one is held out, from 0."""
    time: str | None = None
    """A column of times or numbers, to divide the rows in its order."""
    cutoffs: dict[SplitName, YamlText] | None = Field(None, min_length=1, max_length=MOST_SPLITS - 1)
    """With `time`, in place of `fractions`: where each split after `train` begins."""
    last: dict[SplitName, YamlText] | None = Field(None, min_length=1, max_length=MOST_SPLITS - 1)
    """With `time`, in place of `fractions`: how long each split after `train` is. The last ends at the newest row."""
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

    @field_validator("by")
    @classmethod
    def _distinct(cls, by: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        if not isinstance(by, tuple):
            return by
        return tuple(sorted(set(by))) if len(set(by)) > 1 else by[0]

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        exclusive = [(key, "time", "column") for key in ("by", "stratify", "folds")]
        for keys in (*exclusive, ("fractions", "cutoffs", "last", "values")):
            if len(given := [key for key in keys if getattr(self, key) is not None]) > 1:
                raise OptionError(given[1], f"give `{given[0]}` or `{given[1]}`, not both.")
        needs = {"cutoffs": "time", "last": "time", "gap": "time", "values": "column", "column": "values"}
        for key, needed in (needs | ({"fold": "folds"} if self.fold else {})).items():
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise OptionError(key, f"it goes with `{needed}`, which is missing.")
        if not (self.fractions or self.cutoffs or self.last or self.values or self.folds):
            raise OptionError("fractions", "it is missing from `split`.")
        for key in ("cutoffs", "last"):
            if TRAIN in (getattr(self, key) or ()):
                raise OptionError(key, f"`{TRAIN}` is what comes before the first, so it has none.")
        if self.folds and self.fold >= self.folds:
            raise OptionError("fold", f"{self.folds} folds are numbered 0 to {self.folds - 1}.")
        if self.folds and VALIDATION in (self.fractions or ()):
            raise OptionError("fractions", f"`{VALIDATION}` is the fold that is held out, so it has no fraction.")
        return self

    @property
    def parts(self) -> tuple[str, ...]:
        """The split of each part into which rows are divided. A part is a split, or a fold of the training rows."""
        folds = (
            [VALIDATION if number == self.fold else TRAIN for number in range(self.folds)] if self.folds else [TRAIN]
        )
        given = self.fractions or self.values or (TRAIN, *(self.cutoffs or self.last or ()))
        return tuple(part for name in given for part in (folds if name == TRAIN else [name]))

    @property
    def shares(self) -> list[float]:
        """Each part's share, if the split is random or has `fractions`."""
        counts = {name: (name == TRAIN and self.folds) or 1 for name in self.fractions or [TRAIN]}
        return [(self.fractions or {TRAIN: 1.0})[name] / count for name, count in counts.items() for _ in range(count)]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([TRAIN, VALIDATION, *self.parts] if self.folds else self.parts))

    @property
    def groups(self) -> tuple[str, ...]:
        """The columns of `by`."""
        return (self.by,) if isinstance(self.by, str) else self.by or ()

    @property
    def columns(self) -> list[tuple[str, str]]:
        """The columns that decide the split, each after the key that names it."""
        named = [(key, name) for key in ("stratify", "time", "column") if (name := getattr(self, key)) is not None]
        return [*(("by", name) for name in self.groups), *named]

    @property
    def is_random(self) -> bool:
        return self.time is None and self.column is None

    @property
    def moves_forward(self) -> bool:
        """Whether it is by time, at cut-offs that follow the data."""
        return self.time is not None and not self.cutoffs
