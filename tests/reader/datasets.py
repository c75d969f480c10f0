"""Datasets written straight through the storage layer, and ways to read them, for the reader's tests and benchmarks."""

import json
from itertools import zip_longest

import numpy as np
import pyarrow as pa

from etl.reader.batches import Batches
from etl.storage.columns import describe
from etl.storage.manifest import Buckets, Manifest, NamedSource, Segment, publish_manifest, with_shards
from etl.storage.records import schema_to_text
from etl.storage.shard import write_shard
from etl.storage.store import Store


def numbered(rows, first=0):
    """A table whose `id` counts up."""
    return pa.table({"id": np.arange(first, first + rows)})


def sequences(lengths, first=0):
    """A table whose list `x` repeats the row's `id` plus one."""
    lists = [[row + 1] * length for row, length in enumerate(lengths, first)]
    return numbered(len(lists), first).append_column("x", pa.array(lists, pa.list_(pa.int32())))


def write_shards(store, table, *, split="train", edges=None, block_rows=4, shard_blocks=3):
    """The table's rows, in their order, as shards. With `edges`, they are bucketed by the length of `x`."""
    ragged = [field.name for field in table.schema if describe("", "", field.type).layout == "ragged"]
    groups = [table]
    if edges is not None:
        bucket_of = np.searchsorted(edges, [len(row) for row in table["x"].to_pylist()])
        groups = [table.filter(pa.array(bucket_of == bucket, pa.bool_())) for bucket in range(len(edges) + 1)]
    shards = []
    for bucket, group in enumerate(groups):
        for number, start in enumerate(range(0, len(group), block_rows * shard_blocks)):
            part = group.slice(start, block_rows * shard_blocks).combine_chunks()
            place = {"split": split, "bucket": bucket, "number": number}
            sizes = {"rows": len(part), "block_rows": block_rows}
            blocks = part.to_batches(block_rows)
            shards.append(write_shard(store, blocks, schema=table.schema, ragged=ragged, **place, **sizes))
    return shards


def publish(store, schema, segments, *, version=1, edges=None, changes=None, names=(), **fields):
    """A version with these lists of shards. `changes` overrides parts of the columns' descriptions, by name."""
    columns = [describe(field.name, field.name, field.type) for field in schema]
    manifest = Manifest(
        version=version,
        splits=("train", "validation"),
        arrow_schema=schema_to_text(schema),
        columns=[column.model_copy(update=(changes or {}).get(column.name, {})) for column in columns],
        buckets=None if edges is None else Buckets(column="x", edges=edges),
        segments=[with_shards(store, Segment(source=name), shards) for shards, name in zip_longest(segments, names)],
        **fields,
    )
    assert publish_manifest(store, manifest)


def make(place, *tables, version=1, edges=None, changes=None, **layout):
    """A dataset with a segment for each table, at a path or in a Store. Returns its URI."""
    store = place if isinstance(place, Store) else Store(place)
    segments = [write_shards(store, table, edges=edges, **layout) for table in tables]
    publish(store, tables[0].schema, segments, version=version, edges=edges, changes=changes)
    return store.root


def make_sources(place, sources, *, weights=None, version=1, edges=None, **layout):
    """A dataset whose `sources` map a name to a table for each of its segments. Returns its URI."""
    store = place if isinstance(place, Store) else Store(place)
    tables = [(name, table) for name, own in sources.items() for table in own]
    segments = [write_shards(store, table, edges=edges, **layout) for _, table in tables]
    named = {name: NamedSource(weight=weights and weights[name]) for name in sources}
    names = [name for name, _ in tables]
    publish(store, tables[0][1].schema, segments, version=version, edges=edges, names=names, sources=named)
    return store.root


def ids(batches):
    return [row for batch in batches for row in batch["id"][: batch.real_rows].tolist()]


def job(uri, world_size, state=None, **options):
    """A reader for each rank, resumed from a state that has been through JSON."""
    readers = [Batches(uri, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    if state is not None:
        for reader in readers:
            reader.load_state_dict(json.loads(json.dumps(state)))
    return readers


def lockstep(readers):
    """Each step's batches, one a rank. It fails if one rank ends before another."""
    return zip(*readers, strict=True)


def global_batches(steps):
    return [sorted(ids(step)) for step in steps]
