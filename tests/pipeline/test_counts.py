from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from etl.pipeline.fit.counts import Entries, HashRange, add_up, summed
from etl.progress import Progress
from etl.storage.records import put, table_to_bytes
from etl.storage.store import Store
from etl.vocabulary.table import table_bytes
from tests.inline import InlineCluster

TASK_BYTES = 1 << 20


class Noting(InlineCluster):
    def __init__(self):
        super().__init__()
        self.steps = []

    def run(self, step, tasks, progress, weights=None, unit="tasks"):
        self.steps += [step] * bool(tasks)
        return [task() for task in tasks]


@pytest.mark.parametrize(
    ("inputs", "distinct", "steps", "most_shares"),
    [
        (2, 4000, ["add"], 2),
        (20, 4000, ["add in a sample", "add"], 1),
        (20, 15_000, ["add in a sample", "add"], 3),
        (20, 10**9, ["add in a sample", "add by range", "add"], 20),
    ],
)
def test_counts_are_exact_and_values_in_common_save_readings(tmp_path, inputs, distinct, steps, most_shares):
    rng, store, expected, files = np.random.default_rng(0), Store(tmp_path), Counter(), []
    rule = SimpleNamespace(value_type=pa.string())
    context = SimpleNamespace(
        slots=[SimpleNamespace(rule=rule)], staging=store, home=lambda _: store, task_bytes=TASK_BYTES, ahead_bytes=0
    )
    for _ in range(inputs):
        own = {f"v{n}": int(rng.integers(1, 9)) for n in rng.choice(distinct, 3000, replace=False)}
        expected.update(own)
        data = table_to_bytes(pa.record_batch({"value": list(own), "count": list(own.values())}))
        files.append(Entries.of_file(put(store, "counts/own", ".arrow", data, durable=False), len(own)))
    cluster = Noting()
    tables = add_up(context, [HashRange(0, files)], summed, "add", cluster, Progress())[0]
    found = [pair for own in tables for pair in zip(own.values().to_pylist(), own.counts().tolist(), strict=True)]
    assert sorted(found) == sorted(expected.items())
    assert cluster.steps == steps
    assert len(tables) <= most_shares
    assert max(table_bytes(own.size, own.values().nbytes) for own in tables) <= TASK_BYTES
