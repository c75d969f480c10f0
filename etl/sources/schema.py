"""Unify the schemas of the source files, and cast rows to the result."""

from collections import Counter
from collections.abc import Iterable, Sequence

import pyarrow as pa

from etl.errors import InputError
from etl.implicit import IMPLICIT, ImplicitName, is_implicit
from etl.parsing.floats import needs_widening, widen_floats
from etl.parsing.words import CODES
from etl.sources.base import Probe
from etl.sources.hive import partition_type, partition_values
from etl.sources.listing import SourceFile
from etl.sources.nested import DEEPEST, depth_of, inner_fields, inner_values, root_of
from etl.storage.arrays import columns_by_name

MOST_COLUMNS = 100_000
# The metadata by which a format marks a column that may hold times outside the years 1677 to 2262.
BEYOND_NANOSECONDS = {b"etl.times": b"beyond nanoseconds"}

_EARLIER = "the dataset's last version"
_REMEDY = "Rewrite one of the files, or leave the column out of the spec."
_REMEDY_LATER = (
    "Fix the file, declare the earlier type if the format has `types`, or build with `update: refit` for new ids."
)


class SourceSchema:
    """The columns of all files, in order of first appearance. Types are unified on request, so that a clash in a
    column that no feature reads does no harm. `known` has the columns that earlier builds read."""

    def __init__(self, files: Sequence[SourceFile], schemas: Sequence[pa.Schema], known: pa.Schema = ()) -> None:
        # For each column, its types and the first file that has each.
        self._types: dict[str, dict[pa.DataType, SourceFile | str]] = {field.name: {} for field in known}
        earlier = {field.name: field.type for field in known}
        self.found: set[str] = set()
        """The columns that these files have."""
        self._repeated: dict[str, SourceFile] = {}
        self._distant_times: set[str] = set()
        implicit = {field.name for field in known if is_implicit(field)}
        held = earlier.keys() - implicit
        partitions: dict[str, dict[str | None, SourceFile]] = {}
        previous, names = None, Counter[str]()
        for file, schema in zip(files, schemas, strict=True):
            if previous is None or (schema is not previous and not schema.equals(previous, check_metadata=True)):
                previous, names = schema, Counter(schema.names)
                _check_limits(file, schema)
                for field in schema:
                    kind = plain_type(field.type)
                    inner = (pair for pair in inner_fields(field.name, kind) if pair[0] not in names)
                    for name, data_type in [(field.name, kind), *inner]:
                        self._types.setdefault(name, {}).setdefault(data_type, file)
                        self.found.add(name)
                        if BEYOND_NANOSECONDS.items() <= (field.metadata or {}).items():
                            self._distant_times.add(name)
                    (implicit if is_implicit(field) else held).add(field.name)
                    if names[field.name] > 1:
                        self._repeated.setdefault(field.name, file)
            for name, value in partition_values(file).items():
                if name not in names:
                    partitions.setdefault(name, {}).setdefault(value, file)
        self.found.update(partitions)
        self._implicit = implicit - held - partitions.keys()
        earlier = {name: kind for name, kind in earlier.items() if name not in implicit - self._implicit}
        for name, values in partitions.items():
            # Folders that were text to earlier builds stay text, even if the new ones look like numbers.
            if earlier.get(name) != pa.string():
                self._types.setdefault(name, {}).setdefault(partition_type(values), next(iter(values.values())))
        for name, kind in earlier.items():
            # A column that turns out to be text is read again in all files, which shows whether they can be text too.
            if not any(becomes_text(kind, now) for now in self._types[name]):
                self._types[name] = {kind: _EARLIER, **self._types[name]} | {kind: _EARLIER}

    @property
    def names(self) -> list[str]:
        return [ImplicitName(name) if name in self._implicit else name for name in self._types]

    def select(self, names: Iterable[str]) -> pa.Schema:
        """These columns, each with the narrowest type that holds every file's."""
        return pa.schema(
            pa.field(str(name), self._unify(name), metadata=IMPLICIT if name in self._implicit else None)
            for name in names
        )

    def _unify(self, name: str) -> pa.DataType:
        if name in self._repeated:
            raise InputError(f"{self._repeated[name]}: two columns are named `{name}`.")
        types = self._types[name]
        unified = pa.null()
        for kind, file in types.items():
            wider = widen(unified, kind)
            if wider is None:
                other = next((other for other in types if widen(other, kind) is None), next(iter(types)))
                remedy = _REMEDY_LATER if types[other] == _EARLIER else _REMEDY
                if source := getattr(file, "source", ""):
                    remedy = f"Give it one type in all sources, with `map` or `derive` under `sources.{source}`."
                raise InputError(
                    f"{file}: column `{name}` holds {kind}, but {other} in {types[other]}, and no type holds both. "
                    + remedy
                )
            unified = wider
        return _in_microseconds(unified) if name in self._distant_times and len(types) > 1 else unified


def known_types(known: pa.Schema, probes: Sequence[Probe]) -> pa.Schema:
    """The types of the last version's columns, with text for the numbers that new files show to be codes."""
    codes = {name for probe in probes for name, options in probe.parse_options.items() if CODES in options}
    return pa.schema(field.with_type(pa.string()) if field.name in codes else field for field in known)


def becomes_text(before: pa.DataType, now: pa.DataType) -> bool:
    """Whether a column that held numbers, booleans or times holds text now."""
    return now == pa.string() and pa.types.is_primitive(before) and not pa.types.is_null(before)


def _in_microseconds(kind: pa.DataType) -> pa.DataType:
    """A plain type with microseconds in place of nanoseconds in its timestamps."""
    if pa.types.is_timestamp(kind) and kind.unit == "ns":
        return pa.timestamp("us", kind.tz)
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _in_microseconds(field.type)) for field in kind])
    if pa.types.is_map(kind):
        return pa.map_(_in_microseconds(kind.key_type), _in_microseconds(kind.item_type))
    return pa.list_(_in_microseconds(kind.value_type)) if pa.types.is_list(kind) else kind


def _check_limits(file: SourceFile, schema: pa.Schema) -> None:
    if len(schema) > MOST_COLUMNS:
        raise InputError(f"{file}: more than {MOST_COLUMNS:,} columns.")
    if deep := next((field.name for field in schema if depth_of(field.type) > DEEPEST), None):
        raise InputError(f"{file}: column `{deep}` is nested more than {DEEPEST} levels deep.")


def widen(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    """A type that holds the values of both, if there is one."""
    if pa.types.is_decimal(first) or pa.types.is_decimal(second):
        first, second = _as_decimal(first), _as_decimal(second)
    try:
        schemas = [pa.schema([("value", kind)]) for kind in (first, second)]
        return plain_type(pa.unify_schemas(schemas, promote_options="permissive").field(0).type)
    except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
        return None


def _as_decimal(kind: pa.DataType) -> pa.DataType:
    """An integer type as the decimal that holds all its values. Arrow's own promotion can be a digit short."""
    if not pa.types.is_integer(kind):
        return kind
    return pa.decimal128(len(str(2 ** (kind.bit_width - pa.types.is_signed_integer(kind)))), 0)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """`kind` without the encodings in which writers differ: dictionaries, views and 64-bit offsets."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if pa.types.is_large_string(kind) or pa.types.is_string_view(kind):
        return pa.string()
    if pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind):
        return pa.binary()
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    if pa.types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.ListViewType | pa.LargeListViewType):
        return pa.list_(plain_type(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, plain_type(field.type)) for field in kind])
    return kind


def conform(rows: pa.RecordBatch, file: SourceFile, schema: pa.Schema, dictionaries: frozenset[str]) -> pa.RecordBatch:
    """A file's rows in the source's schema: cast, with its partition values, and nulls for the columns it lacks."""
    if rows.schema.equals(schema) and len(schema):
        return rows
    given = columns_by_name(rows)
    partitions = None
    columns = []
    for field in schema:
        values = given.get(field.name)
        try:
            if values is None and (root := root_of(field.name, given)) is not None:
                values = inner_values(given[root].cast(plain_type(given[root].type)), field.name[len(root) + 1 :])
            if values is None and is_implicit(field):
                values = pa.repeat(file.name.encode(errors="replace").decode(), rows.num_rows)
            if values is None:
                partitions = partition_values(file) if partitions is None else partitions
                text = partitions.get(field.name)
                values = pa.nulls(rows.num_rows, field.type) if text is None else pa.repeat(text, rows.num_rows)
            if needs_widening(values.type) and field.type != values.type and pa.types.is_floating(field.type):
                values = widen_floats(values)
            stays_encoded = field.name in dictionaries and values.type == pa.dictionary(pa.int32(), field.type)
            columns.append(values if stays_encoded or values.type == field.type else values.cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise InputError(
                f"{file}: column `{field.name}` cannot be read as {field.type}, the type that all files share, "
                f"without changing a value: {error}"
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema.names)
