"""Detect a source's format from its files."""

from collections.abc import Collection, Sequence

from etl.errors import InputError
from etl.sources.listing import SourceFile
from etl.sources.registry import FORMATS
from etl.storage.filesystems import Options

# Enough for the first block of a compressed file.
_HEAD_BYTES = 160 << 10


def format_of(files: Sequence[SourceFile], options: Options, given: Collection[str] = ()) -> str:
    """The name of the files' format. If several fit, prefer the first that has all the `given` options."""
    first = next((file for file in files if file.size_bytes), files[0])
    head = first.read(0, _HEAD_BYTES, options)
    kinds = ((name, FORMATS.get(name)) for name in FORMATS)
    fitting = ((name, kind) for name, kind in kinds if kind and kind.recognises(files, head))
    if given:
        fitting = (pair for pair in sorted(fitting, key=lambda pair: not set(given) <= pair[1].model_fields.keys()))
    if (name := next((name for name, _ in fitting), None)) is None:
        finding = "the file is in no known format" if head else "the file is empty (0 bytes)"
        raise InputError(f"{first}: {finding}. The formats are: {', '.join(FORMATS.names())}.")
    return name
