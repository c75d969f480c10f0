"""Give a column one type in all of a spec's `sources`, where their formats hold the same values in different forms."""

from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa

from etl.sources.lines.json_types import as_text
from etl.sources.schema import becomes_text, widen

Types = dict[str, pa.DataType]

_FILE_FIELDS = {pa.string(): "path", pa.binary(): "bytes"}


def common_types(sources: Sequence[Mapping[str, pa.DataType]], files: Collection[str]) -> list[Types]:
    """Each source's columns, with types that can be unified if any can. Those in `files` hold clips or the like.

    A path or a file's bytes become a struct of both. Any other value becomes text if a source has text there.
    """
    kinds: dict[str, set[pa.DataType]] = {}
    for name, kind in (pair for columns in sources for pair in columns.items() if pair[1] != pa.null()):
        kinds.setdefault(name, set()).add(kind)

    def common(name: str, kind: pa.DataType) -> pa.DataType:
        if len(found := kinds.get(name, set())) < 2:
            return kind
        if name in files:
            return _as_file(kind)
        clash = all(map(_is_json, found)) and any(widen(kind, other) is None for other in found)
        return pa.string() if (clash or pa.string() in found) and is_written_as_text(kind) else kind

    return [{name: common(name, kind) for name, kind in columns.items()} for columns in sources]


def in_common_form(values: pa.Array, kind: pa.DataType) -> pa.Array:
    """The values in a form that can be cast to their common type."""
    if pa.types.is_struct(kind) and values.type in _FILE_FIELDS:
        return pa.StructArray.from_arrays([values], [_FILE_FIELDS[values.type]], mask=values.is_null())
    if kind == pa.string() and _is_json(values.type):
        return pa.array(map(as_text, values.to_pylist()), kind)
    return values


def is_written_as_text(kind: pa.DataType) -> bool:
    """Whether values of this type become text beside another source's: a list or a struct as JSON."""
    return becomes_text(kind, pa.string()) or _is_json(kind)


def is_other_form(before: pa.DataType, now: pa.DataType) -> bool:
    """Whether a list, a struct or a file only comes in its common form now."""
    return (now == pa.string() and _is_json(before)) or widen(_as_file(before), now) == now


def _as_file(kind: pa.DataType) -> pa.DataType:
    return pa.struct([(_FILE_FIELDS[kind], kind)]) if kind in _FILE_FIELDS else kind


def _is_json(kind: pa.DataType) -> bool:
    return pa.types.is_nested(kind) and not _has_bytes(kind)


def _has_bytes(kind: pa.DataType) -> bool:
    return kind == pa.binary() or any(_has_bytes(kind.field(number).type) for number in range(kind.num_fields))
