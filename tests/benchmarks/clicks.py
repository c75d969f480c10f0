"""Fit, encode, shuffle and write 10 million click rows, beside DuckDB and Polars."""

import argparse
import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import COUNTS, STRINGS, write_clicks
from tests.benchmarks.measure import WORK, machine, measure, median
from tests.environments import environment

FEATURES = {
    "dense": {"type": "number", "columns": ["I*"], "missing": 0, "transform": "log1p", "scale": "standard"},
    "sparse": {"type": "category", "columns": ["C*"], "min_count": 5},
    "label": {"type": "label", "column": "label"},
    "row_id": {"type": "copy", "column": "row_id"},
}
PEERS = ["duckdb==2.0.1", "polars==2.2.0"]


def contenders(source, output):
    spec = WORK / "clicks.yaml"
    spec.write_text(json.dumps({"source": str(source), "output": str(output), "features": FEATURES}))
    peer = [environment("tables", PEERS), Path(__file__).with_name("clicks_peers.py")]
    return {
        "shard-etl": [sys.executable, "-m", "etl", "build", spec, "--memory", "2GiB"],
        "duckdb": [*peer, "duckdb", source, output],
        "polars": [*peer, "polars", source, output],
    }


def work_done(name, output):
    """What a contender wrote, in a form that is the same for all: ties may be ranked either way, so of the ids only
    their counts are compared."""
    if name == "shard-etl":
        table = pa.concat_tables(
            pa.ipc.open_file(pa.memory_map(path)).read_all() for path in etl.Dataset(output).shards()
        )

        def column(key):
            feature, names = ("dense", COUNTS) if key in COUNTS else ("sparse", STRINGS)
            values = np.concatenate(
                [part.flatten().to_numpy()[names.index(key) :: len(names)] for part in table[feature].chunks]
            )
            return values if key in COUNTS else np.maximum(values - 2, 0)
    else:
        table = (
            pq.read_table(output / "rows")
            if name == "duckdb"
            else pa.ipc.open_file(pa.memory_map(str(output / "rows"))).read_all()
        )

        def column(key):
            return table[key].to_numpy()

    ids = table["row_id"].to_numpy()
    sample = np.flatnonzero(ids % 1000 == 0)
    sample = sample[np.argsort(ids[sample])]
    return {
        "every row once": np.bincount(ids).tolist() == [1] * len(ids) and len(ids),
        "shuffled": abs(np.corrcoef(ids, np.arange(len(ids)))[0, 1]) < 0.02,
        "label": table["label"].to_numpy()[sample],
        **{key: column(key)[sample] for key in COUNTS},
        **{key: np.bincount(column(key)) for key in STRINGS},
    }


def timed(command, output):
    shutil.rmtree(output, ignore_errors=True)
    output.mkdir()
    # So that nobody waits for the disk on account of the run before.
    os.sync()
    return measure(command)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    source, warm, output = WORK / f"clicks-{options.rows}", WORK / "clicks-warm", WORK / "clicks-output"
    write_clicks(source, options.rows)
    write_clicks(warm, 50_000)
    for command in contenders(warm, output).values():
        timed(command, output)

    runs, expected = {}, None
    for turn in range(options.rounds):
        for name, command in contenders(source, output).items():
            runs.setdefault(name, []).append(timed(command, output))
            print(f"round {turn + 1}  {name:10}{runs[name][-1]}", flush=True)
            if turn == 0:
                found = work_done(name, output)
                expected = expected or found | {"every row once": options.rows, "shuffled": True}
                for key, values in expected.items():
                    np.testing.assert_allclose(found[key], values, atol=1e-5, rtol=0, err_msg=f"{name}: {key}")
    shutil.rmtree(output)

    print(f"\n{options.rows:,} rows, medians of {options.rounds}; {machine()}")
    medians = {name: median(own) for name, own in runs.items()}
    for name, run in medians.items():
        print(f"{name:10}{run}  {run.seconds / medians['shard-etl'].seconds:.2f} times our time")


if __name__ == "__main__":
    main()
