"""Open the source that a block of a spec describes: `source`, an entry of `sources`, or one of `tables`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from etl.errors import InputError
from etl.sources.base import Format, Location, Source
from etl.sources.detect import format_of
from etl.sources.listing import SourceFile
from etl.sources.registry import FORMATS, SOURCES
from etl.sources.selection import FileSource
from etl.sources.stored_files import Versions
from etl.spec import model
from etl.spec.problems import Problems
from etl.spec.yaml_file import KeyPath


def open_source(
    block: model.Source,
    keys: KeyPath,
    problems: Problems,
    output: str,
    *,
    folder: str = ".",
    previous: Mapping[str, Any] | None = None,
    earlier_format: Callable[[list[SourceFile]], str | None] = lambda files: None,
    versions: Versions | None = None,
) -> Source:
    """The source of the kind that the block names, or that recognises it, or else its files.

    `keys` lead to the block in the spec, and `previous` is its entry in the last manifest's `snapshots`.
    `earlier_format` gives the format in which the last version read some of these files, if it did. The blocks of one
    build share their `versions`.
    """
    if block.given.copy:  # a query or a frame, which `copied_sources` has read
        return block.given.copy
    options = block.model_extra or {}
    location = Location(block.path, options, block.storage_options, output, folder, previous or {})
    checked = partial(_checked_format, block, keys, problems)
    for name in SOURCES:
        kind = SOURCES.get(name)
        if kind and (block.format == name if block.format else kind.recognises(location)):
            return kind.open(location, checked(name))

    if not block.path:
        problems.add((*keys, "path"), f"`path` is missing from `{keys[-1]}`. A table of a catalog needs `catalog`.")
        problems.check()

    def choose_format(files: list[SourceFile]) -> Format:
        return checked(block.format or earlier_format(files) or format_of(files, block.storage_options, options))

    return FileSource(block.path, block.storage_options, output, choose_format, versions or Versions())


def snapshot_key(keys: KeyPath) -> str:
    """A block's key in a manifest's `snapshots`: `source`, `sources.NAME` or `tables.NAME`."""
    return ".".join(map(str, keys))


def _checked_format(block: model.Source, keys: KeyPath, problems: Problems, name: str) -> Format:
    kind = FORMATS.get(name)
    if kind is None:
        raise InputError(f"The dataset was built from the format `{name}`, which is not installed here.")
    checked = problems.validate(kind, block.model_extra, keys, f" for the format {name}")
    problems.check()
    assert checked is not None
    return checked
