"""Iceberg tables. pyiceberg reads the catalog and the manifests, and tells the columns and files of a snapshot."""

from typing import Any, ClassVar, Self

from pydantic import Field, model_validator

from etl.errors import InputError, require
from etl.options import OptionError, Whole
from etl.sources.base import Location
from etl.sources.lake.format import TableFormat
from etl.sources.lake.logs import ICEBERG_LOG, ICEBERG_METADATA, starts_with_table
from etl.sources.lake.source import TableSource, TableVersion


class Iceberg(TableFormat):
    """An Iceberg table, named by a catalog, by its folder or by a metadata file. It needs the `iceberg` extra."""

    instead_of_path: ClassVar[tuple[str, ...]] = ("table",)

    table: str | None = None
    """Its name in the catalog, such as `shop.orders`."""
    catalog: str | None = None
    """The catalog's name in pyiceberg's configuration, by default that of its default catalog."""
    catalog_options: dict[str, Any] = Field(default_factory=dict, exclude=True, repr=False)
    """The catalog's properties, such as `uri` and `token`, on top of that configuration. They are never stored."""
    version: Whole | str | None = Field(None, exclude=True)
    """The id of the snapshot to read, or a tag or a branch. By default the current snapshot."""

    @model_validator(mode="after")
    def _catalog_has_table(self) -> Self:
        if self.table is None and (self.catalog or self.catalog_options):
            raise OptionError("table", "name the table to look up in the catalog, such as `shop.orders`.")
        return self


class IcebergSource(TableSource):
    @classmethod
    def recognises(cls, location: Location) -> bool:
        names_file = any(ICEBERG_METADATA.search(path) for paths in location.paths.values() for path in paths)
        has_catalog = "catalog" in location.options or "catalog_options" in location.options
        return has_catalog or names_file or starts_with_table(location, ICEBERG_LOG)

    @classmethod
    def open(cls, location: Location, options: Any) -> Self:
        if location.paths and options.table is not None:
            raise InputError("`path` and `table` each name an Iceberg table. Give only one of them.")
        return cls(location, options)

    def load(self, path: str | None) -> TableVersion:
        require("pyiceberg", "iceberg")
        from etl.sources.lake.iceberg_files import table_version
        from etl.sources.lake.iceberg_tables import at_path, in_catalog

        given, storage = self.options, self.location.storage_options
        if path:
            return table_version(at_path(path, storage), given.version)
        return table_version(in_catalog(given.catalog, given.catalog_options, given.table, storage), given.version)
