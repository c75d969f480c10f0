"""What the reader's benchmarks share: click-like rows, and runs in a process of their own."""

import json
import sys
import tempfile

import numpy as np
import pyarrow as pa

from etl.storage.arrays import to_arrow
from etl.storage.shard import write_shard
from tests.benchmarks.measure import WORK, measure
from tests.environments import ROOT
from tests.reader.datasets import publish

BATCH = 4096
# 13 float32, 26 int32 and an int64.
ROW_BYTES = 164
BLOCK_ROWS = (1 << 20) // ROW_BYTES


def click_block(rows, rng):
    return pa.record_batch(
        {
            "dense": to_arrow(rng.random((rows, 13), dtype=np.float32)),
            "sparse": to_arrow(rng.integers(0, 1000, (rows, 26), dtype=np.int32)),
            "label": to_arrow(rng.integers(0, 2, rows)),
        }
    )


def click_shards(store, rows, shard_blocks=64):
    """The schema, and shards in blocks of 1 MiB."""
    rng = np.random.default_rng(0)
    schema, shards = click_block(1, rng).schema, []
    for number, first in enumerate(range(0, rows, BLOCK_ROWS * shard_blocks)):
        count = min(BLOCK_ROWS * shard_blocks, rows - first)
        blocks = (click_block(min(BLOCK_ROWS, count - at), rng) for at in range(0, count, BLOCK_ROWS))
        place = {"split": "train", "bucket": 0, "number": number}
        shards.append(write_shard(store, blocks, schema=schema, rows=count, block_rows=BLOCK_ROWS, **place))
    return schema, shards


def write_clicks(store, rows, shard_blocks=64):
    schema, shards = click_shards(store, rows, shard_blocks)
    publish(store, schema, [shards])
    return store.root


def scratch():
    """A folder on the repository's disk, since /tmp may be memory."""
    WORK.mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryDirectory(dir=WORK)


def measured(*arguments, python=sys.executable):
    """Run Python, and return the JSON on the last line that it prints."""
    return json.loads(measure([python, *map(str, arguments)], cwd=ROOT).output.splitlines()[-1])
