"""Fit, encode, shuffle and write 10 million click rows, and 2 million, beside DuckDB and Polars."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import COUNTS, STRINGS, clicks_folder, spec_of
from tests.benchmarks.contest import OURS, alternate, build_command, sized, timed
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead, within
from tests.environments import environment

OUTPUT, SMALL = WORK / "clicks-output", f"{OURS}, --memory 1GiB"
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
    if name.startswith(OURS):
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


def checker(rows, output):
    """For `alternate`: every contender must have done what the first did."""
    expected = {"every row once": rows, "shuffled": True}

    def check(name):
        for key, values in work_done(name, output).items():
            np.testing.assert_allclose(values, expected.setdefault(key, values), 0, 1e-5, err_msg=f"{name}: {key}")

    return check


def contest(rows, rounds, *, in_less_memory=False):
    """The median runs, and the faster peer."""
    commands = contenders(source := clicks_folder(rows), OUTPUT)
    commands |= {SMALL: [*commands[OURS], "--memory", "1GiB"]} if in_less_memory else {}
    runs = alternate(commands, OUTPUT, rounds, checker(rows, OUTPUT), ("parquet", source))
    return runs, min(("DuckDB", "Polars"), key=lambda name: runs[name].seconds)


def main():
    options = sized(__doc__, rows=(2_000_000, 10_000_000))
    for command in contenders(clicks_folder(500_000), OUTPUT).values():
        timed(command, OUTPUT)
    runs, peer = contest(options.rows, options.rounds, in_less_memory=True)
    met = [
        ahead("10 million clicks", peer, runs[OURS], runs[peer], 2.2, options),
        ahead("10 million clicks in 1 GiB", peer, runs[SMALL], runs[peer], 1.6, options),
        within(runs[OURS], "2GiB") & within(runs[SMALL], "1GiB"),
    ]
    runs, peer = contest(options.rows // 5, options.rounds)
    return ahead("2 million clicks", peer, runs[OURS], runs[peer], 1, options) and all(met)


if __name__ == "__main__":
    sys.exit(not main())
