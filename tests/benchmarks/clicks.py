"""Fit, encode, shuffle and write 10 million click rows, beside DuckDB and Polars."""

import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import COUNTS, STRINGS, clicks_folder, spec_of
from tests.benchmarks.contest import OURS, ahead, alternate, build_command, sized, timed
from tests.benchmarks.measure import WORK
from tests.environments import environment

PEERS = ["duckdb==2.0.1", "polars==2.2.0", "pyarrow==27.0.0"]


def contenders(source, output):
    peer = [environment("tables", PEERS), Path(__file__).with_name("clicks_peers.py")]
    return {
        OURS: build_command(spec_of(source, output)),
        "DuckDB": [*peer, "duckdb", source, output],
        "Polars": [*peer, "polars", source, output],
    }


def work_done(name, output):
    """What a contender wrote, in a form that is the same for all: ties may be ranked either way, so of the ids only
    their counts are compared."""
    if name == OURS:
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
            if name == "DuckDB"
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


def main():
    # One contender's rounds differ by more than the margin over the required figure, so three are too few.
    options, output = sized(__doc__, rows=(2_000_000, 10_000_000), rounds=(1, 7)), WORK / "clicks-output"
    source, expected = clicks_folder(options.rows), {}
    for command in contenders(clicks_folder(500_000), output).values():
        timed(command, output)

    def check(name):
        found = work_done(name, output)
        for key, values in (found | {"every row once": options.rows, "shuffled": True}).items():
            np.testing.assert_allclose(
                found[key], expected.setdefault(key, values), atol=1e-5, rtol=0, err_msg=f"{name}: {key}"
            )

    runs = alternate(contenders(source, output), output, options.rounds, check, ("parquet", source))
    peer = min(("DuckDB", "Polars"), key=lambda name: runs[name].seconds)
    small = timed([*contenders(source, output)[OURS], "--memory", "1GiB"], output)
    print(f"once     {OURS + ', --memory 1GiB':28}{small}")
    shutil.rmtree(output)
    return ahead("Build clicks", peer, runs[peer].seconds / runs[OURS].seconds, 1.5, options)


if __name__ == "__main__":
    sys.exit(not main())
