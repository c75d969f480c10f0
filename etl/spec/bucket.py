"""The spec's `bucket` block."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from etl.options import Count, OptionError, Options

MOST_BUCKETS = 1000
BucketCount = Annotated[Count, Field(le=MOST_BUCKETS)]


def _is_count(given: Any) -> bool:
    return type(given) is int and 1 <= given <= MOST_BUCKETS


class Bucket(Options):
    """Group rows of similar length, so that batches need little padding."""

    feature: str = ""
    """A feature whose length varies."""
    features: tuple[str, ...] = ()
    """Two such features, in place of `feature`. Each range of the first one's lengths is divided by the second's."""
    count: BucketCount | tuple[BucketCount, BucketCount] = 30
    """The most buckets to make. With two features, the most ranges of each: by default `[30, 2]`."""

    @property
    def names(self) -> tuple[str, ...]:
        return self.features or (self.feature,)

    @property
    def counts(self) -> tuple[int, ...]:
        return self.count if isinstance(self.count, tuple) else (self.count,)

    @property
    def key(self) -> str:
        """The key that names the features, for messages."""
        return "features" if self.features else "feature"

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, given: Any) -> Any:
        """`feature` always holds the first feature, and a list of one item is that item."""
        if not isinstance(given, dict):
            return given
        if isinstance(given.get("feature"), list):
            raise OptionError("feature", "it takes one name. For two, write `features`.")
        if isinstance(count := given.get("count"), list | tuple) and len(count) == 1:
            given = given | {"count": count[0]}
        elif isinstance(count, list | tuple) and (len(count) != 2 or not all(map(_is_count, count))):
            raise OptionError("count", f"give one or two whole numbers from 1 to {MOST_BUCKETS:,}, not {list(count)}.")
        if not isinstance(names := given.get("features"), list | tuple) or not names:
            return given
        if given.get("feature", names[0]) != names[0]:
            raise OptionError("features", "give `feature` or `features`, not both.")
        return ({"count": (30, 2)} | given if names[1:] else given | {"features": ()}) | {"feature": names[0]}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.feature:
            raise OptionError("feature", "name a feature whose length varies, or two in `features`.")
        if self.features and (len(self.features) > 2 or len(set(self.features)) < 2):
            raise OptionError("features", "name two different features, such as `[audio, labels]`.")
        if len(self.counts) != len(self.names):
            wanted = "a number for each feature, such as `[30, 2]`" if self.features else "one number for one feature"
            raise OptionError("count", f"give {wanted}.")
        if self.features and (total := self.counts[0] * self.counts[1]) > MOST_BUCKETS:
            raise OptionError("count", f"that makes {total:,} buckets, and {MOST_BUCKETS:,} is the most.")
        return self
