"""Raw data too big for memory in, training-ready shards out."""

from etl.api import build, clean, export, init, plan, write_report
from etl.dataset import Dataset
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
from etl.pipeline.result import BuildResult
from etl.serving.preprocessor import Preprocessor
from etl.version import VERSION as __version__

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
    "export",
    "init",
    "plan",
    "write_report",
]
