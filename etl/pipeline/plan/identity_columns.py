"""Choose the columns that tell rows apart.

The choice rests on the source's columns and hardly on the features, so that datasets of one source agree on their
splits.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, listed
from etl.implicit import explicit
from etl.parsing.typed import is_time
from etl.pipeline.prepare.identity import content_hashes
from etl.sources.base import Format, Probe, Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.csv.format import AmbiguousValueError, Delimited
from etl.sources.listing import SourceFile
from etl.sources.nested import root_of
from etl.sources.pandas_index import row_numbers
from etl.sources.schema import SourceSchema
from etl.sources.units import Chunk, FileRange, Unit
from etl.spec.model import Spec
from etl.storage.arrays import columns_by_name
from etl.storage.splits import Identity, IdentityKind

T = TypeVar("T")

_ID = re.compile(r"_?id|__key__|u?uid|guid|(row|record|sample|example)_?id", re.IGNORECASE)
# Such a name is a table's own key only in its first column. Elsewhere it is another table's.
_KEY = re.compile(r".*([_ ](id|ID|Id|uuid|key)|[a-z](Id|ID))")
# Labels get corrected, and pandas numbers the rows anew whenever it writes a file.
_UNSTEADY = re.compile(r"labels?|target|y|class|index|level_0|unnamed: \d+|__index_level_\d+__|", re.IGNORECASE)
_FEW_COLUMNS, _MOST_COLUMNS = 8, 64
_SAMPLE_ROWS, _SAMPLE_FILES, _TINY_FILES, _SAMPLE_BYTES, _CHUNK_BYTES = 1 << 14, 8, 64, 32 << 20, 4 << 20
# Exact columns are enough if this share of rows is distinct in them. Equal rows are numbered once the average row has
# more copies than this, since they would otherwise upset the shares.
_DISTINCT_SHARE, _MOST_COPIES = 0.9, 2
# The key of `dedup` is enough if this share of rows has one.
_KEYED_SHARE = 0.999
# A text of this mean length is enough alone, so that correcting an answer does not move its question.
_LONG_TEXT_BYTES = 40


@dataclass(frozen=True)
class Listed:
    """The files of one source that a build reads, with their columns as they are before any rule."""

    format: Format
    files: Sequence[SourceFile]
    probes: Sequence[Probe]
    probing: Probing
    columns: SourceSchema
    read: pa.Schema
    """The columns that are read anyway."""
    labels: set[str]
    """The columns behind labels, and behind those that say which split a row is in."""
    renamed: Mapping[str, str]


def splits_by_identity(spec: Spec) -> bool:
    return bool(spec.split and spec.split.is_random and not spec.split.groups)


def identity_fields(source: Listed, identity: Identity) -> pa.Schema:
    """How the identity's columns are read. One that nothing else reads must not stop a build, so it may be text."""

    def field(name: str) -> pa.Field:
        if name in source.read.names:
            return source.read.field(name)
        kind = _type_of(source.columns, name)
        as_text = kind is None or (isinstance(source.format, Delimited) and (name in identity.times or is_time(kind)))
        return pa.field(name, pa.string() if as_text else kind)

    return pa.schema(field(name) for name in identity.columns if name in source.columns.names)


def _type_of(columns: SourceSchema, name: str) -> pa.DataType | None:
    try:
        return columns.select([name]).field(0).type
    except InputError:
        return None


def _candidates(source: Listed) -> dict[str, pa.DataType]:
    """The source's own columns, but for labels and those that say which split a row is in."""
    columns, names = source.columns, set(source.columns.names)
    kinds = {
        name: _type_of(columns, name)
        for name in explicit(columns.names)
        if not _UNSTEADY.fullmatch(name) and not ("." in name and root_of(name.rpartition(".")[0], names))
        if name not in source.labels or _ID.fullmatch(name)
    }
    numbering = row_numbers(explicit(columns.names), kinds.get)
    return {name: kind for name, kind in kinds.items() if kind not in (None, pa.null()) and name not in numbering}


def new_identity(spec: Spec, source: Listed) -> Identity:
    kinds, fields = _candidates(source), partial(identity_fields, source)
    sample = _Sample(source.format, _units(source.format, source.files, source.probes), source.probing)
    own_names = {common: name for name, common in source.renamed.items()}

    def identity(kind: IdentityKind, names: Sequence[str]) -> Identity:
        times = tuple(name for name in names if is_time(kinds[name]))
        renamed = {name: source.renamed[name] for name in names if name in source.renamed}
        return Identity(kind=kind, columns=tuple(names), times=times, renamed=renamed)

    def copies(found: Identity) -> np.ndarray:
        return np.unique(sample.hashes(found, fields(found)), return_counts=True)[1]

    # A row that takes the place of its duplicate must get the same split. Many rows may be parts of one recording.
    files = {getattr(feature, "column", "") for feature in spec.features.values() if feature.traits.takes_files}
    for rule in sorted(spec.dedup, key=lambda rule: not rule.compares_rows):
        key = [own_names.get(name, name) for name in rule.patterns]
        if rule.near is None and kinds.keys() >= set(key) and files.isdisjoint(rule.patterns):
            found = identity("content" if key[1:] else "id", key)
            if np.count_nonzero(hashes := sample.hashes(found, fields(found))) >= _KEYED_SHARE * len(hashes):
                return found
    exact = [name for name, kind in kinds.items() if _is_exact(kind)]
    keys = [name for name in kinds if _ID.fullmatch(name)] + [name for name in list(kinds)[:1] if _KEY.fullmatch(name)]
    # Where the identity only shows that a row has moved, an id that starts again in each file would mislead.
    for name in (name for name in keys if name in exact and splits_by_identity(spec)):
        if (copies(found := identity("id", [name])) == 1).all():
            return found
    texts = [name for name in exact[:_FEW_COLUMNS] if kinds[name] == pa.string()] if exact[1:] else []
    choices = [[name] for name in sample.long_texts(fields(identity("content", texts)))] if texts else []
    for names in filter(None, [*choices, exact[:_FEW_COLUMNS]]):
        if len(counts := copies(found := identity("content", names))) >= _DISTINCT_SHARE * counts.sum():
            return found
    names = list(kinds)[:_MOST_COLUMNS]
    while True:
        try:
            counts = copies(identity("content", names)) if names else np.array([_SAMPLE_ROWS])
            return identity("content" if counts @ counts <= _MOST_COPIES * counts.sum() else "numbered", names)
        except AmbiguousValueError as error:
            names.remove(error.column)


def _is_exact(kind: pa.DataType) -> bool:
    """Whether values of this type name something, and are not measurements, which get corrected."""
    return pa.types.is_integer(kind) or pa.types.is_temporal(kind) or kind in (pa.string(), pa.bool_())


def identity_note(identity: Identity) -> str | None:
    if identity.kind == "id":
        return f"A row's split follows its `{identity.columns[0]}`."
    if not identity.columns:
        return None
    return f"A row's split follows its values of {listed(identity.columns, 4)}. `by` under `split` can name an id."


def _units(source: Format, files: Sequence[SourceFile], probes: Sequence[Probe]) -> list[Unit]:
    """The first rows of some files from across the source."""
    filled = [(file, probe) for file, probe in zip(files, probes, strict=True) if probe.parts]
    chosen = filled[:: -(-len(filled) // (_TINY_FILES if source.tiny_files else _SAMPLE_FILES)) or 1]
    return [Unit([FileRange(0, file, probe.parts, take=_SAMPLE_ROWS // len(chosen))]) for file, probe in chosen]


@dataclass(frozen=True)
class _Sample:
    source: Format
    units: list[Unit]
    probing: Probing

    def hashes(self, identity: Identity, schema: pa.Schema) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.uint64), *self._mapped(partial(_hashes, identity), schema)])

    def long_texts(self, schema: pa.Schema) -> list[str]:
        """Those of these columns of text whose values are long."""
        *sizes, rows = np.sum([[0] * (len(schema) + 1), *self._mapped(_sizes, schema)], axis=0)
        return [name for name, size in zip(schema.names, sizes, strict=True) if size > _LONG_TEXT_BYTES * rows]

    def _mapped(self, function: Callable[[Chunk], T], schema: pa.Schema) -> list[T]:
        options, nested = self.probing.storage_options, frozenset(schema.names)
        request = Request(schema, _CHUNK_BYTES, storage_options=options, nested=nested, is_partial=True)
        task = partial(_of_chunks, function, self.source, self.units, request)
        return self.probing.run("find the rows' identity", [task])[0]


def _of_chunks(function: Callable[[Chunk], T], source: Format, units: list[Unit], request: Request) -> list[T]:
    def of_unit(unit: Unit) -> Iterator[T]:
        left = _SAMPLE_BYTES // len(units)
        for chunk in read_unit(source, unit, request):
            yield function(chunk)
            if (left := left - chunk.rows.nbytes) <= 0:
                return

    return [part for unit in units for part in of_unit(unit)]


def _hashes(identity: Identity, chunk: Chunk) -> np.ndarray:
    columns = columns_by_name(chunk.rows)
    return content_hashes(identity, columns, len(chunk.origins))


def _sizes(chunk: Chunk) -> list[int]:
    """The bytes of each column, and then the number of rows."""
    return [*(pc.sum(pc.binary_length(column)).as_py() or 0 for column in chunk.rows.columns), len(chunk.origins)]
