"""Folders of images with `metadata` tables beside them, as Hugging Face lays them out. The tables give the records."""

import posixpath
from abc import ABC
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import pyarrow as pa

from etl.errors import InputError, listed
from etl.sources.base import Format, Part, Probe, Probing, Records, Request
from etl.sources.csv.format import Delimited
from etl.sources.lines.file import suffix_of
from etl.sources.lines.json import Json
from etl.sources.listing import SourceFile
from etl.sources.media.images import PATH_COLUMNS, is_image, path_values, split_of, with_splits
from etl.sources.parquet.format import Parquet
from etl.storage.arrays import from_values
from etl.storage.filesystems import Options

_ADDED = ("image", *PATH_COLUMNS, "split")


class ImageTable(Format, ABC):
    """Adds the columns of an image's path to a format of tables. A table's own column of the same name wins."""

    suffixes: ClassVar[tuple[str, ...]]

    file_column: str = "file_name"
    """The column with each image's path, from the table's folder."""
    assign_splits: bool = True
    """Whether tables in the folders `val` and `test` go to their own splits where the source also has `train`."""

    @classmethod
    def recognises(cls, files: Sequence[SourceFile], head: bytes) -> bool:
        return len(tables := cls._tables(files)) > 0 and 2 * sum(map(is_image, files)) >= len(files) - len(tables) > 0

    @property
    def identity_columns(self) -> tuple[str, ...]:
        """The rows of one image, such as its captions, share a split."""
        return (self.file_column,)

    def select(self, files: list[SourceFile], storage_options: Options) -> list[SourceFile]:
        if not (tables := self._tables(files)):
            raise InputError(f"{files[0]}: neither this file nor any other is named `metadata.{self.suffixes[0]}`.")
        if not self.assign_splits or any(file.split != "train" for file in files):
            return tables
        tables, images = with_splits(tables), with_splits(list(filter(is_image, files)))
        splits = {posixpath.dirname(table.uri) + "/": table.split for table in tables}
        for image in (image for image in images if image.split != "train"):
            if any(image.uri.startswith(folder) and split == "train" for folder, split in splits.items()):
                raise InputError(
                    f"{image}: its folder holds it out, and its table is not in that folder. To split rows by their "
                    "images' folders, set `assign_splits: false` under `source`, and give `split` the `column: split`."
                )
        return tables

    def skip_rules(
        self, unread: Sequence[SourceFile], selected: Sequence[SourceFile], storage_options: Options
    ) -> dict[str, str]:
        return {file.uri: "an image, which is read only if a row names it" for file in unread if is_image(file)}

    def probe_all(self, files: Sequence[SourceFile], probing: Probing) -> list[Probe]:
        probing = replace(probing, mentioned=[*probing.mentioned, self.file_column])
        probes = super().probe_all(files, probing)
        for file, probe in zip(files, probes, strict=True):
            if probe.parts and self.file_column not in probe.schema.names:
                raise InputError(
                    f"{file}: the table has no column `{self.file_column}`, only {listed(probe.schema.names)}. Name "
                    "the images' paths with `file_column` under `source`, or leave the table out with `format: images`."
                )
        own = {name for probe in probes for name in probe.schema.names}
        own |= {field.name for field in probing.known if field.type != pa.string()}
        added = tuple(name for name in _ADDED if name not in own)
        return [
            replace(
                probe,
                schema=pa.schema([*probe.schema, *((name, pa.string()) for name in added)]),
                parts=[part._replace(detail=(added, part.detail)) for part in probe.parts],
            )
            for probe in probes
        ]

    def read(self, file: SourceFile, parts: Sequence[Part], request: Request) -> Iterator[Records]:
        added = [name for name in parts[0].detail[0] if name in request.schema.names]
        fields = [field for field in request.schema if field.name not in added]
        if added and self.file_column not in request.schema.names:
            fields.append(pa.field(self.file_column, pa.string()))
        parts = [part._replace(detail=part.detail[1]) for part in parts]
        for records in super().read(file, parts, replace(request, schema=pa.schema(fields))):  # type: ignore[safe-super]
            rows = records.rows
            values = [self._added_values(file, path) for path in rows[self.file_column].to_pylist()] if added else []
            for name in added:
                rows = rows.append_column(name, from_values([row.get(name) for row in values], pa.string()))
            yield replace(records, rows=rows)

    def _added_values(self, table: SourceFile, given: object) -> dict[str, str | None]:
        if not given:
            return {}
        path = posixpath.normpath(posixpath.join(posixpath.dirname(table.name), str(given).replace("\\", "/")))
        return {"image": str(given), "split": split_of(path), **path_values(path, split_of(path) or table.split)}

    @classmethod
    def _tables(cls, files: Sequence[SourceFile]) -> list[SourceFile]:
        named = (file for file in files if file.uri.rpartition("/")[2].lower().startswith("metadata."))
        return [file for file in named if suffix_of(file) in cls.suffixes]


class DelimitedImages(ImageTable, Delimited):
    """Images with `metadata.csv`. To its columns it adds `image`, `label`, `id`, `folder`, `name` and `split`."""

    suffixes = ("csv", "tsv")


class JsonImages(ImageTable, Json):
    """Images with `metadata.jsonl`. It adds the same columns as `images_csv`."""

    suffixes = ("jsonl",)


class ParquetImages(ImageTable, Parquet):
    """Images with `metadata.parquet`. It adds the same columns as `images_csv`."""

    suffixes = ("parquet",)
    reads_together: ClassVar[bool] = False
