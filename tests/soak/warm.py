"""What the process that forks the soak's victims imports, so that a new one starts at once."""

import deltalake  # noqa: F401
import polars  # noqa: F401
import pyiceberg.catalog.sql  # noqa: F401

import tests.soak.trials  # noqa: F401
