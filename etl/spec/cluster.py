"""The spec's `cluster` key. It does not affect the data, so it is never stored."""

import re
from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from etl.options import Count, Options, Whole, parse_duration


class NamedCluster(Options):
    """A Dask cluster that is started for the build, and stopped after it."""

    kind: str = Field(alias="class")
    """The cluster's class, such as `dask_jobqueue.SLURMCluster`, imported only when the build has work for it."""
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The arguments of the class."""
    workers: Count | None = None
    """How many workers to ask for. Those that end are replaced. Without it, the class and its options decide."""
    min_workers: Annotated[Whole, Field(ge=0)] | None = None
    """With it, the cluster grows and shrinks with the work, between this number and `workers`."""
    wait: str = "2h"
    """How long the build may have no worker, as when its jobs are in a queue, before it fails."""

    @property
    def wait_s(self) -> float:
        return parse_duration(self.wait)

    @model_validator(mode="after")
    def _range(self) -> Self:
        if self.min_workers is not None and (self.workers is None or self.workers < self.min_workers):
            raise ValueError("`min_workers` needs `workers`, the most to ask for, and cannot be above it")
        return self

    @field_validator("wait", mode="before")
    @classmethod
    def _duration(cls, wait: Any) -> str:
        if not parse_duration(str(wait)):
            raise ValueError("workers need some time to start. Write it like `30min` or `12h`")
        return str(wait)

    @field_validator("kind")
    @classmethod
    def _dotted(cls, name: str) -> str:
        if not re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", name):
            raise ValueError(f"`{name}` is not a class with its module, such as `dask_jobqueue.SLURMCluster`")
        return name

    @field_validator("options", mode="before")
    @classmethod
    def _mapping(cls, options: Any) -> Any:
        # pydantic's own complaint would quote what was found, which may be a secret.
        if not isinstance(options, dict):
            raise ValueError("expected keys with values")
        return options
