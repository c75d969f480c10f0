"""The columns that the shards will have, and how the reader is to batch each."""

from dataclasses import dataclass

import pyarrow as pa

from etl.features.base import Encoder
from etl.features.chunk import no_rows
from etl.features.ledger import Ledger
from etl.features.protocols import Describes, plain_column
from etl.features.state import FeatureState
from etl.pipeline.context import BuildContext
from etl.pipeline.finish.pack import packed_columns
from etl.pipeline.fit.fit import Fit
from etl.reader.tokens import UNTRAINED
from etl.storage.columns import Column, IdHistory
from etl.storage.manifest import Packing
from etl.storage.records import FileRef
from etl.vocabulary.ids import no_ids
from etl.vocabulary.rule import REFUSED


@dataclass(frozen=True)
class ShardSchema:
    schema: pa.Schema
    columns: tuple[Column, ...]
    packing: Packing | None


def shard_schema_of(context: BuildContext, fit: Fit) -> ShardSchema:
    fields, columns = [], []
    for encoder in context.encoders:
        feature = fit.features[encoder.name]
        prepared = encoder.prepare(no_rows(encoder.inputs), Ledger(0))
        prepared = prepared.flatten() if encoder.needs.splits_records else prepared
        prepared = no_ids(prepared) if encoder.vocabularies else prepared
        for name, values in encoder.finish(prepared, feature.fitted).items():
            fields.append(pa.field(name, values.type))
            described = isinstance(encoder, Describes) and encoder.describe(fields[-1], feature.fitted)
            column = described or plain_column(encoder, fields[-1])
            # A feature named like a derived batch entry, such as a classifier's `labels`, replaces that entry.
            keys = column.keys and {kind: key for kind, key in column.keys.items() if key not in context.features}
            ids = _histories(encoder, feature) if name == encoder.name else ()
            columns.append(column.model_copy(update={"keys": keys, "ids": ids}))
    columns = [_without_clashes(column, columns) for column in columns]
    if (pack := context.spec.pack) is None:
        return ShardSchema(pa.schema(fields), tuple(columns), None)
    packing = Packing(column=pack.feature, length=pack.length, columns=tuple(columns))
    return ShardSchema(*packed_columns(context, pack.feature, pa.schema(fields), columns), packing)


def _without_clashes(column: Column, columns: list[Column]) -> Column:
    """If a signal's batch keys clash with another feature's, as `attention_mask` does, give only its lengths."""
    if not column.rate or column.keys is None:
        return column
    taken = {key for other in columns if other is not column for key in (other.keys or {}).values()}
    free = column.keys and taken.isdisjoint(column.keys.values())
    return column if free else column.model_copy(update={"keys": None})


def _histories(encoder: Encoder, feature: FeatureState) -> tuple[IdHistory, ...]:
    if not encoder.vocabularies:
        return tuple(IdHistory(sizes=file.sizes, unknown=REFUSED) for file in feature.vocabularies)
    return tuple(
        IdHistory(
            sizes=file.sizes,
            unknown=UNTRAINED if rule.unknown_id == REFUSED else rule.unknown_id,
            fallbacks=FileRef(**dict(file)) if rule.unknown_ids > 1 else None,
            reassigned=FileRef(**dict(file)) if file.reassigned else None,
        )
        for rule, file in zip(encoder.vocabularies, feature.vocabularies, strict=True)
        if not rule.gives_counts
    )
