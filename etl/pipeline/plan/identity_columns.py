"""Choose the columns that tell rows apart. The choice rests on the source's columns, and hardly on the features, so
that datasets of one source agree on their splits."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, listed
from etl.implicit import explicit
from etl.parsing.typed import is_time
from etl.pipeline.plan.bind import Binding
from etl.pipeline.plan.comparison import Comparison
from etl.pipeline.plan.fingerprint import SPLIT
from etl.pipeline.plan.source_format import probed_sources
from etl.pipeline.prepare.identity import content_hashes
from etl.rows.transforms import RowTransforms
from etl.sources.base import Format, Probe, Probing, Request
from etl.sources.csv.format import AmbiguousValueError, Delimited
from etl.sources.listing import SourceFile
from etl.sources.nested import root_of
from etl.sources.schema import SourceSchema
from etl.sources.units import Chunk, FileRange, Unit, read_unit
from etl.spec.model import Spec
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


def listed_sources(
    found: Comparison,
    binding: Binding,
    columns: SourceSchema,
    files: Sequence[SourceFile],
    probes: Sequence[Probe],
    probing: Probing,
) -> dict[str, Listed]:
    """By name. One of `sources` is left out if none of its files is read."""
    spec = found.spec
    aside = [name for key, name in (spec.split.columns if spec.split else ()) if key in ("stratify", "column")]
    for encoder in binding.encoders:
        if spec.features[encoder.name].traits.kind in ("label", "target"):
            aside += encoder.inputs.names
    labels = _behind(binding.transforms, aside)
    if not spec.sources:
        return {"": Listed(found.snapshot.format, files, probes, probing, columns, binding.schema, labels, {})}
    return {
        name: Listed(
            own.entry.format,
            own.files,
            own.probes,
            own.probing,
            own.columns,
            own.read_for(binding.schema),
            _behind(own.transforms, labels),
            own.renamed,
        )
        for name, own in probed_sources(probes).items()
    }


def choose_identities(found: Comparison, sources: Mapping[str, Listed]) -> tuple[dict[str, Identity], list[str]]:
    """By source: its identity in the previous version, or else a new one. Also returns notes on the new ones."""
    identities, notes, by_uri = {}, [], dict[str, Identity]()
    for name in sorted(found.source_names):
        kept, own, uris = _kept_identity(found, name), sources.get(name), [file.uri for file in found.files_of(name)]
        if kept and not (own and found.reads_all(name) and _is_gone(kept, own)):
            identity = kept
        elif found.steps or not own or not _needs_identity(found, name):
            identity = Identity(kind="position" if found.steps else "unused")
        elif shared := next(filter(None, map(by_uri.get, uris)), None):
            # A row of a file that two sources read must fall into one split.
            identity = shared
        elif own.format.identity_columns:
            identity = Identity(kind="content", columns=own.format.identity_columns)
        else:
            identity = _choose(found.spec, name, own)
            if note := _splits_by_identity(found.spec) and _note(identity):
                notes.append(f"In `{name}`: {note}" if name else note)
        identities[name] = identity
        by_uri |= dict.fromkeys(uris if name and identity.kind != "unused" else (), identity)
    return {name: identities[name] for name in found.source_names}, notes


def common_identity(identities: Mapping[str, Identity]) -> Identity:
    """That of `source`. For `sources`, only the kind that lets a build follow the rows of all least well."""
    kinds = {identity.kind for identity in identities.values()}
    least_first: tuple[IdentityKind, ...] = ("position", "numbered", "content", "id", "unused")
    return identities.get("") or Identity(kind=next(kind for kind in least_first if kind in kinds))


def identity_schemas(sources: Mapping[str, Listed], identities: Mapping[str, Identity]) -> dict[str, pa.Schema]:
    """By source: the columns that are read for the identity alone. One of `sources` lists the others too."""
    return {
        name: pa.schema(field for field in _fields(own, identities[name]) if name or field.name not in own.read.names)
        for name, own in sources.items()
    }


def _is_gone(identity: Identity, source: Listed) -> bool:
    """A table's column that is renamed or dropped leaves every row at once, which would give each a new identity."""
    present = [name in source.columns.found for name in identity.columns]
    return bool(present) and not (all(present) if source.format.has_one_schema else any(present))


def _behind(transforms: RowTransforms, names: Iterable[str]) -> set[str]:
    return {source for name in names for source in transforms.origins.get(name, [name])}


def _needs_identity(found: Comparison, source: str) -> bool:
    spec = found.spec
    features = any(feature.traits.identity for feature in spec.features.values())
    return _splits_by_identity(spec) or bool(spec.downsample) or features or found.may_move_rows_of(source)


def _kept_identity(found: Comparison, source: str) -> Identity | None:
    if found.previous is None or (before := found.previous.predecessor(source, found.files_of(source))) is None:
        return None
    earlier, split = found.previous.identity_of(before), found.spec.split
    if earlier.kind == "position":
        # Rows of format 1 keep their splits. So do its cut-offs, unless `retain` would then leave no training rows.
        splits = split and (split.is_random or (split.moves_forward and not found.spec.retain))
        return earlier if found.is_unchanged(SPLIT) and (splits or found.spec.downsample) else None
    return earlier if earlier.kind != "unused" and _needs_identity(found, source) and found.same_parts else None


def _splits_by_identity(spec: Spec) -> bool:
    return bool(spec.split and spec.split.is_random and not spec.split.groups)


def _fields(source: Listed, identity: Identity) -> pa.Schema:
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
    return {name: kind for name, kind in kinds.items() if kind not in (None, pa.null())}


def _choose(spec: Spec, source_name: str, source: Listed) -> Identity:
    kinds, fields = _candidates(source), partial(_fields, source)
    sample = _Sample(source.format, _units(source.format, source.files, source.probes), source.probing)
    own_names = {common: name for name, common in source.renamed.items()}

    def identity(kind: IdentityKind, names: Sequence[str]) -> Identity:
        times = tuple(name for name in names if is_time(kinds[name]))
        renamed = {name: source.renamed[name] for name in names if name in source.renamed}
        return Identity(kind=kind, columns=tuple(names), times=times, renamed=renamed)

    def copies(found: Identity) -> np.ndarray:
        return np.unique(sample.hashes(found, fields(found)), return_counts=True)[1]

    # A row that takes the place of its duplicate must get the same split.
    for rule in sorted(spec.dedup, key=lambda rule: not rule.compares_rows):
        key = [own_names.get(name, name) for name in rule.patterns]
        if rule.near is None and kinds.keys() >= set(key):
            found = identity("content" if key[1:] else "id", key)
            if np.count_nonzero(hashes := sample.hashes(found, fields(found))) >= _KEYED_SHARE * len(hashes):
                return found
    exact = [name for name, kind in kinds.items() if _is_exact(kind)]
    keys = [name for name in kinds if _ID.fullmatch(name)] + [name for name in list(kinds)[:1] if _KEY.fullmatch(name)]
    # Where the identity only shows that a row has moved, an id that starts again in each file would mislead.
    for name in (name for name in keys if name in exact and _splits_by_identity(spec)):
        if (copies(found := identity("id", [name])) == 1).all():
            return found.model_copy(update={"salt": source_name})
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


def _note(identity: Identity) -> str | None:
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
    columns = dict(zip(chunk.rows.schema.names, chunk.rows.columns, strict=True))
    return content_hashes(identity, columns, len(chunk.origins))


def _sizes(chunk: Chunk) -> list[int]:
    """The bytes of each column, and then the number of rows."""
    return [*(pc.sum(pc.binary_length(column)).as_py() or 0 for column in chunk.rows.columns), len(chunk.origins)]
