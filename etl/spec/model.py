"""The spec's keys. Each feature type and source format defines its own options."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    SerializeAsAny,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from etl.curation.options import DedupList
from etl.curation.quality.options import Quality
from etl.features.base import Feature
from etl.joins.options import AggregateList, JoinList, TableRules
from etl.options import Count, OptionError, Options, Real, Size, Whole
from etl.rows.rules import Rules, YamlText, one_or_more
from etl.spec.bucket import Bucket
from etl.spec.checks import Checks
from etl.spec.cluster import NamedCluster
from etl.spec.given import Given
from etl.spec.run_options import path_text
from etl.spec.split import TRAIN, Split, SplitName, with_train


def _rejection_limit(limit: Any) -> Any:
    if isinstance(limit, str) and re.fullmatch(r"\d+|0\.\d+", limit):  # as a variable gives it
        limit = float(limit) if "." in limit else int(limit)
    if type(limit) is float and 0 < limit < 1:
        limit = f"{limit * 100:.10f}".rstrip("0").rstrip(".") + "%"
    if isinstance(limit, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?%", limit)) and float(match[1]) <= 100:
        return f"{match[1]}%"
    if limit is None or (type(limit) is int and limit >= 0):
        return limit
    raise ValueError(f"`{limit}` is neither a number of records, such as `100`, nor a share, such as `5%`")


PathText = Annotated[str, Field(min_length=1), BeforeValidator(path_text)]
Paths = Annotated[tuple[PathText, ...], BeforeValidator(one_or_more), Field(min_length=1)]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(one_or_more), Field(min_length=1)]


class Source(Options):
    """Where the raw data is. Further keys are options of its format."""

    model_config = ConfigDict(extra="allow")

    path: Annotated[dict[SplitName, Paths], AfterValidator(with_train)] = Field(default_factory=dict)
    """A file, folder or glob, a list of these, or a mapping from split names to them. Required, unless an option of
    the format says where the data is."""
    format: str | None = None
    """Detected from the content unless given."""
    time: str | None = None
    """The column of each row's time: the moment at which its prediction is made."""
    storage_options: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """Passed to the source's fsspec filesystem, and never stored."""
    _given: Given = PrivateAttr(default_factory=Given)

    @property
    def given(self) -> Given:
        return self._given

    @model_serializer(mode="wrap")
    def _without_empty_path(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in dump(self).items() if key != "path" or value}

    @field_validator("path", mode="before")
    @classmethod
    def _by_split(cls, path: Any) -> Any:
        return path if isinstance(path, dict) else {TRAIN: path}


class Table(TableRules, Source):
    """A further table, for `join` and `aggregate`. It takes the options of `source`, and rules of its own."""

    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, table: Any) -> Any:
        return _with_path_key(table)


class SourceEntry(Rules, Source):
    """One of `sources`. It takes the options of `source`, and rules of its own, which run before the spec's."""

    model_config = ConfigDict(extra="allow")

    path: dict[SplitName, Paths] = Field(default_factory=dict)
    """As under `source`. Only one of the sources needs a `train` split."""
    weight: Annotated[Real, Field(ge=0)] | None = None
    """The source's relative share of a training epoch. All sources have a weight, or none has."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, entry: Any) -> Any:
        return _with_path_key(entry)

    @model_validator(mode="after")
    def _suits_a_source(self) -> Self:
        if self.downsample:
            raise OptionError("downsample", "it applies to all sources. Move it up, with `where: source = 'NAME'`.")
        if "source" in self.derive:
            raise OptionError("derive", "the column `source` holds the source's name. Name this one differently.")
        return self


def _with_path_key(block: Any) -> Any:
    return {"path": block} if isinstance(block, str | list | os.PathLike) else block


def _source_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"the name `{name}` goes into file names, so use only letters, digits, `_`, `.` and `-`")
    return name


class Benchmark(Source):
    """Test items. It takes the options of `source`."""

    model_config = ConfigDict(extra="allow")

    columns: ColumnNames | None = None
    """The columns that hold the items, by default all with text. Each file needs one of them."""
    name: str | None = Field(None, min_length=1)
    """The name under which its matches are counted, by default each file's name."""

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | os.PathLike) else given


class Decontaminate(Options):
    """Drop the rows that hold part of a test item."""

    column: str | None = None
    """The column to search, by default `text`. It may hold conversations or lists of text."""
    columns: ColumnNames | None = None
    """Several such columns."""
    against: Annotated[tuple[Benchmark, ...], BeforeValidator(one_or_more), Field(min_length=1)]
    """One benchmark, or a list."""
    ngram: Annotated[Count, Field(le=100)] = 13
    """How many consecutive words make a match. A shorter item matches as a whole."""
    min_words: Count = 5
    """An item with fewer words, such as `yes`, matches only a text that has no further word. `ngram` caps this."""

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.column is not None and self.columns:
            raise OptionError("columns", "give `column` or `columns`, not both.")
        return self

    @property
    def searched(self) -> tuple[str, ...]:
        return self.columns or (self.column or "text",)


class Pack(Options):
    """Join token sequences into rows of up to one length, so that batches need next to no padding."""

    feature: str
    """A `text` or `chat` feature."""
    length: Annotated[Count, Field(ge=2, le=1 << 24)]
    """The most tokens in a row."""
    strategy: Literal["best_fit", "concatenate"] = "best_fit"
    """Keep each sequence whole, or join them end to end and cut wherever a row is full."""


class Spec(Rules):
    """A dataset: where its rows come from, what is done to them, and where they go."""

    source: Source
    """Where the raw data is. Required, unless there are `sources`."""
    sources: dict[Annotated[str, AfterValidator(_source_name)], SourceEntry] = Field(default_factory=dict, min_length=1)
    """Several sources by name, in place of `source`. The column `source` holds each row's."""
    tables: dict[str, Table] = Field(default_factory=dict)
    """Further tables, by name."""
    quality: Quality | None = None
    decontaminate: Decontaminate | None = None
    dedup: DedupList = ()
    join: JoinList = ()
    aggregate: AggregateList = ()
    output: PathText
    """The dataset's folder."""
    storage_options: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """Passed to the output's fsspec filesystem, and never stored."""
    cluster: NamedCluster | None = Field(default=None, exclude=True, repr=False)
    """The Dask cluster to start for a build, and never stored."""
    seed: Annotated[Whole, Field(ge=0, lt=2**64)] = 0
    """Decides the shuffle and the splits."""
    retain: YamlText | None = None
    """Keep only the rows within this long of the newest, such as `30d`, by the `time` of `source` or `split`."""
    split: Split | None = None
    features: dict[str, SerializeAsAny[Feature]] = Field(min_length=1)
    """Each key is a shard column and a batch key."""
    bucket: Bucket | None = None
    pack: Pack | None = None
    update: Literal["extend", "freeze", "refit"] = "extend"
    """What later builds do to the fitted state: give ids to further values, change nothing, or start over."""
    checks: Checks = Field(default_factory=Checks)
    max_rejected: Annotated[int | str | None, BeforeValidator(_rejection_limit)] = None
    """A build that rejects more fails: a number of records, or a share such as `5%`. It replaces the default limits:
    1% that cannot be read, 10% in all, and half of any one file."""
    segment_size: Size = 1 << 40
    """About how many bytes of the source, decompressed, are shuffled together. A changed file rebuilds its segment."""
    shard_size: Size = 64 << 20
    """About how large a shard is at most."""
    block_size: Annotated[Size, Field(le=64 << 20)] = 1 << 20
    """About how large a block is: what the reader fetches with one request."""

    @field_validator("source", mode="before")
    @classmethod
    def _bare_path(cls, source: Any) -> Any:
        return _with_path_key(source)

    @model_validator(mode="after")
    def _one_grouping(self) -> Self:
        if self.bucket and self.pack:
            raise OptionError("pack", "packed rows all have about one length. Give `pack` or `bucket`, not both.")
        return self

    def block_of(self, source: str) -> Source:
        """The entry of `sources` with this name, or `source` if the name is empty."""
        return self.sources[source] if source else self.source

    @property
    def blocks(self) -> dict[tuple[str | int, ...], Source]:
        """Every source, table and benchmark, by the keys that lead to it in the spec."""
        blocks: dict[tuple[str | int, ...], Source] = {("source",): self.source}
        blocks |= {(key, name): block for key in ("sources", "tables") for name, block in getattr(self, key).items()}
        against = enumerate(self.decontaminate.against if self.decontaminate else ())
        return blocks | {("decontaminate", "against", number): block for number, block in against}

    @property
    def time_column(self) -> str | None:
        return self.source.time or (self.split.time if self.split else None)

    @property
    def deciding_columns(self) -> list[tuple[tuple[str, str], str]]:
        """The columns that decide whether a row is retained and in which split, each after the keys that name it."""
        split = [(("split", key), name) for key, name in (self.split.columns if self.split else ())]
        return [*split, (("source", "time"), self.source.time)] if self.source.time else split

    @model_validator(mode="after")
    def _retained_by_time(self) -> Self:
        if self.retain is not None and self.time_column is None:
            raise OptionError("retain", "it needs the rows' times. Name their column, as in `source: {time: at}`.")
        return self

    @model_validator(mode="after")
    def _distinct_splits(self) -> Self:
        for name in self.split.names if self.split else ():
            if name != TRAIN and name in self.source.path:
                raise OptionError("split", f"`{name}` already has a source of its own. Name this split differently.")
        return self
