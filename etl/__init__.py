"""Raw data too big for memory in, training-ready shards out."""

from etl.api import build
from etl.dataset import Dataset
from etl.errors import BudgetError, DatasetError, EtlError, InputError, MissingExtraError, SpecError, StoreError
from etl.pipeline.result import BuildResult
from etl.version import VERSION as __version__

__all__ = [
    "BudgetError",
    "BuildResult",
    "Dataset",
    "DatasetError",
    "EtlError",
    "InputError",
    "MissingExtraError",
    "SpecError",
    "StoreError",
    "__version__",
    "build",
]
