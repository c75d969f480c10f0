"""An 8 GB Parquet file with a single row group, built by two workers under `--memory 2GiB`."""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.measure import WORK, machine, measure

_CHUNK_ROWS, _NUMBERS, _TEXT_BYTES = 100_000, 12, 120
FEATURES = {
    "numbers": {"type": "number", "columns": ["x*"]},
    "kinds": {"type": "category", "columns": ["kind"], "min_count": 2},
    "label": {"type": "label", "column": "label"},
    "text": {"type": "copy", "column": "text"},
}


def write_giant(path, size_bytes):
    """One row group of at least this size. The same chunk stands for all its rows, so writing needs little memory."""
    rng = np.random.default_rng(0)
    letters = rng.integers(97, 123, (_CHUNK_ROWS, _TEXT_BYTES), np.uint8)
    columns = {f"x{i}": rng.normal(size=_CHUNK_ROWS) for i in range(_NUMBERS)}
    columns["kind"], columns["label"] = rng.zipf(1.3, _CHUNK_ROWS), rng.integers(0, 2, _CHUNK_ROWS)
    columns["text"] = pa.array(letters.view(f"S{_TEXT_BYTES}")[:, 0]).cast(pa.string())
    chunk = pa.record_batch(columns)
    table = pa.Table.from_batches([chunk] * -(-size_bytes // chunk.nbytes))
    options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
    pq.write_table(table, path, row_group_size=table.num_rows, **options)
    if pq.read_metadata(path).num_row_groups != 1:
        raise RuntimeError("the writer cut the row group")
    return table.num_rows


def build_and_measure(source, output, workers, memory):
    spec = source.with_suffix(".yaml")
    spec.write_text(json.dumps({"source": str(source), "output": str(output), "features": FEATURES}))
    return measure(
        [sys.executable, "-m", "etl", "build", spec, "--workers", str(workers), "--memory", memory, "--json"]
    )


def main():
    folder = WORK / "giant"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        source = folder / "giant.parquet"
        rows = write_giant(source, 8 * 10**9)
        run = build_and_measure(source, folder / "out", workers=2, memory="2GiB")
        stored = json.loads(run.output)["splits"]["train"]["rows"]
        print(f"{source.stat().st_size / 1e9:.1f} GB in one row group, {stored:,} of {rows:,} rows stored; {machine()}")
        print(
            f"{run}: {run.peak_bytes / 2**31:.0%} of the budget, {run.peak_resident_bytes / 2**31:.0%} with libraries"
        )
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
