"""A synthetic click log, shaped like Criteo's: a label, 13 counts and 26 hashed strings, with missing values."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.measure import WORK

FEATURES = {
    "dense": {"type": "number", "columns": ["I*"], "missing": 0, "transform": "log1p", "scale": "standard"},
    "sparse": {"type": "category", "columns": ["C*"], "min_count": 5},
    "label": {"type": "label", "column": "label"},
    "row_id": {"type": "copy", "column": "row_id"},
}
COUNTS = [f"I{n}" for n in range(1, 14)]
STRINGS = [f"C{n}" for n in range(1, 27)]
# How many values each string column can take.
DOMAINS = [
    *(1500, 600, 10_000_000, 2_000_000, 300, 24, 12_000, 600, 3, 90_000, 5700, 8_000_000, 3200),
    *(27, 15_000, 5_000_000, 10, 5600, 2200, 4, 7_000_000, 18, 15, 290_000, 100, 140_000),
]
GROUP_ROWS, FILE_ROWS = 250_000, 1_000_000
_HEX = np.frombuffer(b"0123456789abcdef", np.uint8)


def spec_of(source, output):
    return {"source": str(source), "output": str(output), "features": FEATURES}


def clicks_folder(rows):
    """Written on first use."""
    folder = WORK / f"clicks-{rows}"

    def write(start):
        if not (path := folder / f"part-{start // FILE_ROWS:05}.parquet").exists():
            table = clicks_table(start, min(rows, start + FILE_ROWS))
            pq.write_table(table, hidden := folder / f".{start}", row_group_size=GROUP_ROWS)
            hidden.rename(path)

    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, range(0, rows, FILE_ROWS)))
    return folder


def clicks_table(start, stop):
    rng, rows = np.random.default_rng(start), stop - start
    table = {"row_id": np.arange(start, stop), "label": rng.binomial(1, 0.25, rows).astype(np.int8)}
    for n, name in enumerate(COUNTS):
        counts = np.exp(rng.normal(1 + n % 4, 1.5, rows)).astype(np.int64)
        table[name] = pa.array(counts, mask=rng.random(rows) < n % 4 / 10)
    for n, (name, domain) in enumerate(zip(STRINGS, DOMAINS, strict=True)):
        # Log-uniform ranks follow Zipf's law. An odd multiplier scatters them over 32 bits without collisions.
        codes = np.floor((domain + 1.0) ** rng.random(rows)).astype(np.uint32) * np.uint32(0x85EBCA6B) + np.uint32(n)
        digits = _HEX[codes[:, None] >> np.arange(28, -1, -4, dtype=np.uint32) & 15]
        table[name] = pa.array(digits.view("S8")[:, 0], mask=rng.random(rows) < n % 3 * 0.03).cast(pa.string())
    return pa.table(table)
