from collections import Counter
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest

from etl.pipeline.fit.counts import Entries, HashRange, add_up, summed
from etl.progress import Progress
from etl.storage.store import Store
from tests.inline import PicklingExecutor

TASK_BYTES = 1 << 20


@pytest.mark.parametrize(
    ("inputs", "distinct", "most_ranges"), [(2, 4000, 2), (20, 4000, 1), (20, 15_000, 2), (20, 10**9, 20)]
)
def test_counts_are_exact_in_few_ranges_that_each_fit_a_task(tmp_path, inputs, distinct, most_ranges):
    rng, store, expected, files = np.random.default_rng(0), Store(tmp_path), Counter(), []
    rule = SimpleNamespace(value_type=pa.string())
    context = SimpleNamespace(
        vocabularies=[SimpleNamespace(rule=rule)],
        staging=store,
        store_for=lambda _: store,
        task_bytes=TASK_BYTES,
        ahead_bytes=0,
    )
    for _ in range(inputs):
        counts = {f"v{n}": int(rng.integers(1, 9)) for n in rng.choice(distinct, 3000, replace=False)}
        expected.update(counts)
        batch = pa.record_batch({"value": list(counts), "count": list(counts.values())})
        files.append(Entries.write(store, "counts/input", batch))
    tables = add_up(context, [HashRange(0, files)], summed, "add", PicklingExecutor(), Progress())[0]
    found = [pair for table in tables for pair in zip(table.values().to_pylist(), table.counts().tolist(), strict=True)]
    assert sorted(found) == sorted(expected.items())
    assert len(tables) <= most_ranges
    assert max(table.size_bytes for table in tables) <= TASK_BYTES
