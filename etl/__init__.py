"""Raw data too big for memory in, training-ready shards out."""

import importlib
from typing import TYPE_CHECKING, Any

from etl import forks as _forks  # noqa: F401  (it must see every fork)
from etl.errors import (
    BudgetError,
    CheckError,
    DatasetError,
    EtlError,
    InputError,
    MissingExtraError,
    SpecError,
    StoreError,
)
from etl.version import VERSION as __version__

if TYPE_CHECKING:
    from etl.api import build, clean, compact, export, init, pin, plan, unpin, write_report
    from etl.dataset import Dataset
    from etl.pipeline.result import BuildResult
    from etl.serving.preprocessor import Preprocessor

__all__ = [
    "BudgetError",
    "BuildResult",
    "CheckError",
    "Dataset",
    "DatasetError",
    "EtlError",
    "InputError",
    "MissingExtraError",
    "Preprocessor",
    "SpecError",
    "StoreError",
    "__version__",
    "build",
    "clean",
    "compact",
    "export",
    "init",
    "pin",
    "plan",
    "unpin",
    "write_report",
]

# Imported on use, so that a process can make its settings before any library loads. The rest is in `etl.api`.
_HOMES = {"Dataset": "dataset", "BuildResult": "pipeline.result", "Preprocessor": "serving.preprocessor"}


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"etl.{_HOMES.get(name, 'api')}"), name)
    raise AttributeError(f"module 'etl' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
