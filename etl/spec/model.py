"""The spec's keys. Each feature type and source format defines its own options."""

import math
import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from etl.features.base import Feature
from etl.options import Count, OptionError, Options, Real, Size, Whole
from etl.spec.cluster import NamedCluster

TRAIN = "train"
MOST_SPLITS, MOST_BUCKETS = 64, 1000


def _split_name(name: str) -> str:
    if not (name.isascii() and name.replace("_", "a").replace("-", "a").isalnum()):
        raise ValueError(f"the split name `{name}` becomes a folder, so use only letters, digits, `_` and `-`")
    return name


def _path_text(path: Any) -> Any:
    return os.fspath(path) if isinstance(path, os.PathLike) else path


def _listed(paths: Any) -> Any:
    return paths if isinstance(paths, list | tuple) else [paths]


def _with_train(splits: dict[str, Any]) -> dict[str, Any]:
    if TRAIN not in splits:
        raise ValueError(f"one split must be named `{TRAIN}`: the statistics come from it")
    if len(splits) > MOST_SPLITS:
        raise ValueError(f"there can be at most {MOST_SPLITS} splits")
    return splits


def _rejection_limit(limit: Any) -> Any:
    if type(limit) is float and 0 < limit < 1:
        limit = f"{limit * 100:.10f}".rstrip("0").rstrip(".") + "%"
    if isinstance(limit, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", limit)) and float(match[1]) <= 100:
        return f"{match[1]}%"
    if limit is None or (type(limit) is int and limit >= 0):
        return limit
    raise ValueError(f"`{limit}` is neither a number of records, such as `100`, nor a share, such as `5%`")


SplitName = Annotated[str, AfterValidator(_split_name)]
PathText = Annotated[str, Field(min_length=1), BeforeValidator(_path_text)]
Paths = Annotated[tuple[PathText, ...], BeforeValidator(_listed), Field(min_length=1)]


class Source(Options):
    """Where the raw data is. Further keys are options of its format."""

    model_config = ConfigDict(extra="allow")

    path: Annotated[dict[SplitName, Paths], AfterValidator(_with_train)]
    """A file, folder or glob, a list of these, or a mapping from split names to them."""
    format: str | None = None
    """Detected from the content unless given."""
    storage_options: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """Passed to the source's fsspec filesystem, and never stored."""

    @field_validator("path", mode="before")
    @classmethod
    def _by_split(cls, path: Any) -> Any:
        return path if isinstance(path, dict) else {TRAIN: path}


class Split(Options):
    """How the rows of the `train` source are divided."""

    fractions: Annotated[dict[SplitName, Annotated[Real, Field(gt=0)]], AfterValidator(_with_train)]
    """Each split's share. They add up to 1."""
    by: str | None = None
    """A column whose equal values land in one split."""

    @field_validator("fractions")
    @classmethod
    def _whole(cls, fractions: dict[str, float]) -> dict[str, float]:
        if not math.isclose(total := sum(fractions.values()), 1, abs_tol=1e-6):
            raise ValueError(f"the fractions add up to {total:g}, not 1")
        return fractions


class Bucket(Options):
    """Group rows of similar length, so that batches need little padding."""

    feature: str
    """A feature whose length varies."""
    count: Annotated[Count, Field(le=MOST_BUCKETS)] = 30
    """The most buckets to make."""


class Pack(Options):
    """Join token sequences into rows of up to one length, so that batches need next to no padding."""

    feature: str
    """A `text` or `chat` feature."""
    length: Annotated[Count, Field(ge=2, le=1 << 24)]
    """The most tokens in a row."""
    strategy: Literal["best_fit", "concatenate"] = "best_fit"
    """Keep each sequence whole, or join them end to end and cut wherever a row is full."""


class Spec(Options):
    source: Source
    output: PathText
    """The dataset's folder."""
    storage_options: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """Passed to the output's fsspec filesystem, and never stored."""
    cluster: NamedCluster | None = Field(default=None, exclude=True, repr=False)
    """The Dask cluster to start for a build, and never stored."""
    seed: Annotated[Whole, Field(ge=0, lt=2**64)] = 0
    """Decides the shuffle and the splits."""
    split: Split | None = None
    features: dict[str, SerializeAsAny[Feature]] = Field(min_length=1)
    """Each key is a shard column and a batch key."""
    bucket: Bucket | None = None
    pack: Pack | None = None
    max_rejected: Annotated[int | str | None, BeforeValidator(_rejection_limit)] = None
    """A build that rejects more fails: a number of records, or a share such as `5%`. By default 10%, at least 10."""
    shard_size: Size = 64 << 20
    """About how large a shard is at most."""
    block_size: Annotated[Size, Field(le=64 << 20)] = 1 << 20
    """About how large a block is: what the reader fetches with one request."""

    @field_validator("source", mode="before")
    @classmethod
    def _bare_path(cls, source: Any) -> Any:
        return {"path": source} if isinstance(source, str | list | os.PathLike) else source

    @model_validator(mode="after")
    def _one_grouping(self) -> Self:
        if self.bucket and self.pack:
            raise OptionError("pack", "packed rows all have about one length. Give `pack` or `bucket`, not both.")
        return self

    @model_validator(mode="after")
    def _distinct_splits(self) -> Self:
        for name in self.split.fractions if self.split else ():
            if name != TRAIN and name in self.source.path:
                raise OptionError("split", f"`{name}` already has a source of its own. Name this split differently.")
        return self
