"""Read a unit's records for the features: apply the row rules, assign keys and splits, and downsample."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from etl.features.base import ColumnsFeature
from etl.features.ledger import Ledger
from etl.pipeline.context import BuildContext
from etl.pipeline.joins.attach import joined_chunks, with_keys
from etl.pipeline.prepare.identity import content_hashes, occurrences
from etl.pipeline.prepare.linked_files import LinkedFiles
from etl.pipeline.prepare.row_lists import NO_PART, RowListWriter, read_lists
from etl.pipeline.prepare.splits import SplitAssigner, strata_of
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.transforms import Columns
from etl.shuffle.keys import derived_keys, draws, mix, salt
from etl.sources.base import Request
from etl.sources.chunks import read_unit
from etl.sources.units import Chunk, Marker, RuledFormat, Unit, split_origins
from etl.spec.split import TRAIN
from etl.storage.arrays import columns_by_name, to_arrow, to_numpy
from etl.storage.records import FileRef

# Columns added to the records: the row key, the index of the split in `context.splits`, and the row's identity.
KEY, SPLIT, IDENTITY = "__key", "__split", "__identity"
# Columns that last only while a chunk is joined: the hash of a row's content, and its number among equal rows.
_HASH, _NUMBER = "__hash", "__number"


def request_of(context: BuildContext) -> Request:
    in_rules = _ruled(context)
    plain = {name for encoder in context.encoders if not encoder.needs.dictionaries for name in encoder.inputs.names}
    flat = {name for encoder in context.encoders if not encoder.needs.nested for name in encoder.inputs.names}
    schema = pa.schema([*context.schema, *_for_identity(context)], context.schema.metadata)
    return Request(
        schema,
        min(encoder.needs.chunk_bytes for encoder in context.encoders),
        frozenset(field.name for field in context.schema if field.type == pa.string()) - plain - in_rules,
        context.spec.source.storage_options,
        nested=frozenset(schema.names) - flat,
        would_read=partial(_would_read, context),
    )


class Assigned(NamedTuple):
    chunk: Chunk
    columns: Columns
    """After the rules."""
    ledger: Ledger
    keys: np.ndarray
    splits: np.ndarray
    identities: np.ndarray


class RecordReader:
    """Reads a unit in chunks, applies the rules, and gives each row its split and its shuffle key.

    The row lists of a `trial` are only staged.
    """

    def __init__(self, context: BuildContext, unit: Unit, *, trial: bool = False) -> None:
        self._context, self._unit = context, unit
        files = {file_range.number: file_range.file for file_range in unit.ranges}
        # Each file's salt and split, indexed by its number less that of the first.
        self._first = min(files)
        self._salts = np.zeros(max(files) - self._first + 1, np.uint64)
        self._splits = np.zeros(len(self._salts), np.int64)
        for number, file in files.items():
            self._salts[number - self._first] = salt(file.name, context.spec.seed)
            self._splits[number - self._first] = context.splits.index(file.split)
        self.train = context.splits.index(TRAIN) if TRAIN in context.splits else -1
        spec, exceptions = context.spec, context.boundaries.exceptions
        self._assigner = SplitAssigner(spec.split, context.column) if spec.split else None
        timed = spec.time_column if spec.retain else spec.source.time
        self._axis = None if timed is None else TimeAxis(context.column(timed))
        self._exceptions = next(read_lists(context.dataset_store, [exceptions])) if exceptions else None
        place = (context.staging, "lists/rows") if trial else (context.pending, "fitted/rows")
        self._lists = RowListWriter(*place, spec.split.stratify if spec.split else None)

    def split_request(self) -> Request:
        """A request for no more than decides the splits. Equal rows are numbered by chunk, so those must not change."""
        context, request = self._context, request_of(self._context)
        if context.joined or context.identity.kind == "numbered":
            return request
        names = {*_ruled(context), *context.identity.columns}
        schema = pa.schema(field for field in request.schema if field.name in names)
        return replace(request, schema=schema, is_partial=True)

    def row_lists(self) -> tuple[FileRef, ...]:
        """Write the lists of the rows that were read."""
        return self._lists.close()

    def assigned(self, request: Request) -> Iterator[Assigned]:
        context, identity = self._context, self._context.identity
        for chunk, raw, ledger in joined_chunks(context, self._unit, self._chunks(with_keys(context, request))):
            content, numbers = (to_numpy(raw.pop(name)) if name in raw else None for name in (_HASH, _NUMBER))
            columns = context.transforms.apply(raw, ledger, context.curation)
            self._retain(columns, ledger)
            files, positions = split_origins(chunk.origins)
            salts, splits = self._salts[files - self._first], self._splits[files - self._first]
            keys = derived_keys(salts, positions)
            hashes = identities = listed = keys if content is None else content
            if numbers is not None:
                identities = derived_keys(hashes, numbers)
                # Every file has the same few identities, and an exception is for one row.
                listed = mix(identities ^ salts)
            if self._assigner and self._assigner.split.groups:
                hashes = listed = self._assigner.groups(columns, composes=identity.kind != "position")
                numbers = None
            parts, training = np.full(len(keys), NO_PART), splits == self.train
            if self._assigner:
                parts = self._parts(self._assigner, columns, ledger, training, hashes, numbers, listed)
                parts, splits = (
                    np.where(training, parts, NO_PART),
                    np.where(training, self._assigner.splits[parts], splits),
                )
            if context.lists_rows:
                self._list(columns, ledger.kept, listed, parts, splits == self.train)
            yield Assigned(chunk, columns, ledger, keys, splits, identities)

    def chunks(self, linked_files: LinkedFiles) -> Iterator[tuple[Chunk, Ledger, Chunk]]:
        """Yield each chunk as it was read, the ledger of its dropped records, and a chunk of the records kept."""
        context, spec = self._context, self._context.spec
        unused = set(_for_identity(context).names) - context.transforms.made.keys()
        for chunk, columns, ledger, keys, splits, identities in self.assigned(request_of(context)):
            if thinning := spec.downsample:
                thinned = context.transforms.thinned(columns, ledger) & (splits == self.train)
                dropped = draws(identities, salt("downsample", spec.seed)) >= thinning.keep
                ledger.filter(thinned & dropped, "downsampled")
                columns[thinning.weight] = to_arrow(np.where(thinned, 1 / thinning.keep, 1).astype(np.float32))
                unused.discard(thinning.weight)
            if context.curation.files:
                linked_files.note_dropped(chunk.origins, columns, ledger.kept)
            columns = {name: values for name, values in columns.items() if name not in unused}
            columns |= {KEY: to_arrow(keys), SPLIT: to_arrow(splits), IDENTITY: to_arrow(identities)}
            kept = Chunk(pa.RecordBatch.from_arrays(list(columns.values()), list(columns)), chunk.origins, [])
            if not ledger.kept.all():
                kept = replace(kept, rows=kept.rows.filter(to_arrow(ledger.kept)), origins=kept.origins[ledger.kept])
            yield chunk, ledger, kept

    def _chunks(self, request: Request) -> Iterator[Chunk]:
        source, marker = self._context.format, Marker(self._context.identity_schema, self._identified)
        if isinstance(source, RuledFormat):
            return source.read_unit(self._unit, request, marker)
        return map(self._identified, read_unit(source, self._unit, request))

    def _identified(self, chunk: Chunk) -> Chunk:
        """Equal rows are numbered before the joins cut the chunk, so that no change in a table can move a row."""
        identity, rows = self._context.identity, chunk.rows
        if not identity.columns and identity.kind != "numbered":
            return chunk
        files, positions = split_origins(chunk.origins)
        salts = self._salts[files - self._first]
        hashes = content_hashes(identity, columns_by_name(rows), len(positions))
        hashes = np.where(hashes == 0, derived_keys(salts, positions), hashes)
        added = {_HASH: hashes} | ({_NUMBER: occurrences(hashes ^ salts)} if identity.kind == "numbered" else {})
        columns = [*rows.columns, *map(to_arrow, added.values())]
        return replace(chunk, rows=pa.RecordBatch.from_arrays(columns, [*rows.schema.names, *added]))

    def _retain(self, columns: Columns, ledger: Ledger) -> None:
        if self._axis:
            times = self._axis.values(columns[self._axis.name])
            ledger.reject(np.isnan(times), "missing time", self._axis.lacking)
            if (horizon := self._context.boundaries.horizon) is not None:
                ledger.filter(times < horizon, f"older than {self._context.spec.retain}")

    def _parts(
        self,
        assigner: SplitAssigner,
        columns: Columns,
        ledger: Ledger,
        training: np.ndarray,
        hashes: np.ndarray,
        numbers: np.ndarray | None,
        listed: np.ndarray,
    ) -> np.ndarray:
        split, boundaries = assigner.split, self._context.boundaries
        if split.column is not None:
            return assigner.by_value(columns[split.column], ledger, training)
        if split.time is not None:
            return assigner.by_time(columns[split.time], boundaries, ledger, training)
        parts = assigner.at_random(hashes, numbers, columns, self._context.spec.seed, boundaries)
        if exceptions := self._exceptions:
            found = exceptions.has(listed)
            parts[found] = exceptions.part[exceptions.identity.searchsorted(listed[found])]
        return parts

    def _list(
        self, columns: Columns, kept: np.ndarray, listed: np.ndarray, parts: np.ndarray, trained: np.ndarray
    ) -> None:
        stratify = self._context.spec.split and self._context.spec.split.stratify
        strata, places = strata_of(columns[stratify]) if stratify else ([""], np.zeros(len(kept), np.int32))
        self._lists.add(listed[kept], parts[kept], trained[kept], places[kept], strata)


def _for_identity(context: BuildContext) -> pa.Schema:
    """The columns that chunks have for the identity alone. Under `sources`, they go with each source's own rules."""
    return pa.schema([]) if context.spec.sources else context.identity_schema


def _ruled(context: BuildContext) -> set[str]:
    """The columns that decide which rows are kept, and in which split."""
    deciding = (name for _, name in context.spec.deciding_columns)
    return {*context.rule_inputs.names, *context.curation.columns, *deciding}


def _would_read(context: BuildContext, name: str) -> bool:
    known = [*context.schema.names, *(column for encoder in context.encoders for column in encoder.inputs.names)]
    features = list(context.spec.features.values())
    if context.closed_columns:
        features = [feature for feature in features if not isinstance(feature, ColumnsFeature)]
    return name not in known and any(name in feature.inputs([*known, name]) for feature in features)
