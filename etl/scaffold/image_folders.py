"""Choose the source in a folder of images: the tables that name them, or else the images themselves."""

import posixpath
from collections import Counter
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from etl.errors import InputError
from etl.scaffold.files import by_split, kind_of
from etl.scaffold.sample import Sample, spread, with_rows
from etl.sources.detect import format_of
from etl.sources.listing import SourceFile
from etl.sources.media.images import is_image, with_splits
from etl.spec.split import TRAIN

_TABLES = ("csv", "tsv", "jsonl", "parquet")
_MOST_TABLES, _TRIED_ROWS = 16, 200
# Fewer images beside a table that does not name them are its illustrations.
_FEWEST_IMAGES = 20


def read_images(path: str, files: list[SourceFile]) -> Sample | None:
    """None if the folder's data are not its images."""
    if not (images := list(filter(is_image, files))):
        return None
    tables, names = [file for file in files if kind_of(file) in _TABLES], [file.name for file in images]
    folder_format = ""
    with suppress(InputError):
        folder_format = format_of(files, {})
    if folder_format.startswith("images_"):
        held_out = {file.split for file in with_splits(images)} - {file.split for file in with_splits(tables)}
        options = (
            {"assign_splits": False} if held_out and {file.split for file in with_splits(tables)} == {TRAIN} else {}
        )
        return with_rows(Sample({TRAIN: [path]}, folder_format, files, options=options, image_names=names))
    found = [named for table in tables[:_MOST_TABLES] if (named := _table_of_images(table, names))]
    # A table of test images lacks the labels, and a sample submission has the columns of the training table.
    found = [table for table in found if "submission" not in table.files[0].name.lower()]
    if found:
        best = max(found, key=lambda table: (table.rows.num_columns, table.files[0].size_bytes))
        layout = best.format, best.rows.column_names
        alike = [table.files[0] for table in found if (table.format, table.rows.column_names) == layout]
        chosen = by_split(path, files, alike, best.format)
        return with_rows(replace(chosen, image_names=names, image_key=best.image_key))
    outweighed = sum(file.size_bytes for file in tables) > sum(file.size_bytes for file in images)
    if folder_format != "images" or outweighed or (tables and len(images) < _FEWEST_IMAGES):
        return None
    return with_rows(Sample({TRAIN: [path]}, folder_format, files))


def _table_of_images(table: SourceFile, images: list[str]) -> Sample | None:
    """A sample of the table, if one of its columns names these images, with or without their extension."""
    try:
        sample = with_rows(Sample({}, format_of([table], {}), [table]))
    except InputError:
        return None
    names = set(map(posixpath.basename, images))
    suffix = Counter(posixpath.splitext(name)[1] for name in images).most_common(1)[0][0]
    rows = sample.rows.take(spread(range(len(sample.rows)), _TRIED_ROWS))
    for ending in ("", suffix):
        for field in (field for field in rows.schema if field.type in (pa.string(), pa.int64())):
            values = [
                f"{value}{ending}".replace("\\", "/").rpartition("/")[2] for value in rows[field.name].to_pylist()
            ]
            # A class's number may be an image's name too, so a column without extensions must name many.
            is_key = not ending or (len(set(values)) > 0.9 * len(values) and 10 * len(sample.rows) > len(images))
            if is_key and 2 * sum(value in names for value in values) > len(values):
                return replace(sample, image_key=(field.name, ending) if ending else None)
    return None
