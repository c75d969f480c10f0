"""The spec's `cluster` key. It does not affect the data, so it is never stored."""

import re
from typing import Any

from pydantic import Field, field_validator

from etl.options import Count, Options


class NamedCluster(Options):
    """A Dask cluster that is started for the build, and stopped after it."""

    kind: str = Field(alias="class")
    """The cluster's class, such as `dask_jobqueue.SLURMCluster`, imported only when the build has work for it."""
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    """The arguments of the class."""
    workers: Count | None = None
    """How many workers to ask for. Without it, the class and its options decide."""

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
