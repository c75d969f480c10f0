"""Look through the shards of a `text` feature for special tokens that an earlier release took from the text."""

from functools import partial

import numpy as np
import pyarrow as pa

from etl.pipeline.plan.diff import PreviousVersion
from etl.shuffle.grouping import group_by_size
from etl.sources.base import Probing
from etl.storage.arrays import offsets_of, to_numpy
from etl.storage.columns import Column
from etl.storage.inventory import all_shards
from etl.storage.manifest import Shard
from etl.storage.records import schema_from_text
from etl.storage.shard import read_blocks
from etl.storage.store import Store

_TASK_BYTES = 1 << 30


def has_misplaced_tokens(previous: PreviousVersion, name: str, probing: Probing) -> bool:
    """Whether a token that belongs at a document's start or end is stored inside one, as a doubled token is too."""
    assert previous.state is not None
    feature, manifest = previous.state.features[name], previous.manifest
    if schema_from_text(feature.inputs).field(0).type != pa.string() or not feature.assets:
        return False
    tokenizer = getattr(feature.encoder(name, previous.store), "tokenizer", None)
    if tokenizer is None or not tokenizer.control_tokens:
        return False
    ids = [*map(tokenizer.token_id, tokenizer.boundary_tokens), *tokenizer.prefix[:1], *tokenizer.suffix[-1:]]
    column = next(column for column in manifest.columns if column.name == name)
    shards = all_shards(previous.store, manifest)
    sizes = [shard.size_bytes for shard in shards]
    look = partial(_any_inside, previous.store, manifest.shard_schema, column, ids)
    if sum(sizes) <= _TASK_BYTES:
        return look(shards)
    groups = group_by_size(shards, sizes, count=sum(sizes) // _TASK_BYTES + 1)
    return any(probing.run("look for special tokens", [partial(look, group) for group in groups]))


def _any_inside(store: Store, schema: pa.Schema, column: Column, ids: list[int], shards: list[Shard]) -> bool:
    for block in (block for shard in shards for block in read_blocks(store, shard, schema)):
        rows = block[column.name]
        lengths = to_numpy(block[column.documents].flatten()) if column.documents else np.diff(offsets_of(rows))
        found, ends = np.flatnonzero(np.isin(to_numpy(rows.flatten()), ids)), np.cumsum(lengths)
        if not np.isin(found, np.append(ends - lengths, ends - 1)).all():
            return True
    return False
