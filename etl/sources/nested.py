"""Fields of structs by dotted name, such as `user.city`. Through a list of structs, the name gives a list."""

from collections.abc import Collection, Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from etl.storage.arrays import offsets_of, to_arrow

DEEPEST = 64


def depth_of(kind: pa.DataType) -> int:
    depth, level = 0, [kind]
    while level := [parent.field(i).type for parent in level for i in range(parent.num_fields)]:
        depth += 1
    return depth


def inner_fields(name: str, kind: pa.DataType) -> Iterator[tuple[str, pa.DataType]]:
    """The dotted name and type of every field within a column. `kind` must come from `schema.plain_type`."""
    if pa.types.is_list(kind):
        yield from ((path, pa.list_(inner)) for path, inner in inner_fields(name, kind.value_type))
    elif pa.types.is_struct(kind):
        for field in kind:
            yield f"{name}.{field.name}", field.type
            yield from inner_fields(f"{name}.{field.name}", field.type)


def root_of(name: str, columns: Collection[str]) -> str | None:
    """The top-level column that is `name` or contains it, or None."""
    while name not in columns:
        if "." not in name:
            return None
        name = name.rpartition(".")[0]
    return name


def roots_of(names: Iterable[str], columns: Collection[str]) -> list[str]:
    return list(dict.fromkeys(root for name in names if (root := root_of(name, columns)) is not None))


def inner_values(values: pa.Array, path: str) -> pa.Array | None:
    """The field at a dotted path within values of a plain type, or None if there is no such field."""
    if pa.types.is_list(values.type):
        offsets = offsets_of(values)
        items = inner_values(values.values.slice(offsets[0], offsets[-1] - offsets[0]), path)
        if items is None:
            return None
        return pa.ListArray.from_arrays(to_arrow(offsets - offsets[0]), items, mask=values.is_null())
    if not pa.types.is_struct(values.type) or (name := root_of(path, values.type.names)) is None:
        return None
    field = pc.struct_field(values, [values.type.names.index(name)])
    return field if name == path else inner_values(field, path[len(name) + 1 :])
