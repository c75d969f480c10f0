"""The source formats. A package adds its own through the entry point group `etl.sources`."""

from etl.options import Registry
from etl.sources.base import Format

# Detection tries them in this order.
FORMATS: Registry[Format] = Registry(
    "etl.sources",
    {
        "parquet": "etl.sources.parquet:Parquet",
        "edges": "etl.sources.edges:Edges",
        "json": "etl.sources.json:Json",
    },
)
