"""Join 5 million impressions to users, prices and 20 million events, beside DuckDB and Polars.

`--tenfold` compares our own runs at that size and at ten times it, which takes 30 GB of disk. `--windows`
compares our own runs of every aggregate over windows of an hour and of 30 days.
"""

import argparse
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks import PEERS, SMALL
from tests.benchmarks.contest import OURS, alternate, build_command, sized, timed
from tests.benchmarks.events_data import DENSE, events_folder, spec_of
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead, verdict, within
from tests.environments import environment

OUTPUT = WORK / "events-output"


def ours(folder, memory):
    return build_command(spec_of(folder, OUTPUT), "--memory", memory)


def work_done(name):
    """What a contender wrote, by row. Countries may be numbered in any way, so only their counts are compared."""
    if name.startswith(OURS):
        paths = etl.Dataset(OUTPUT).shards()
        table = pa.concat_tables(pa.ipc.open_file(pa.memory_map(path)).read_all() for path in paths)
        dense = np.concatenate([part.flatten().to_numpy() for part in table["dense"].chunks]).reshape(-1, len(DENSE))
    else:
        path = str(OUTPUT / "rows")
        table = pq.read_table(path) if name == "DuckDB" else pa.ipc.open_file(pa.memory_map(path)).read_all()
        dense = np.column_stack([table[column].to_numpy() for column in DENSE])
    ids = table["row_id"].to_numpy()
    order = np.argsort(ids)
    return {
        "row ids": ids[order],
        "shuffled": abs(np.corrcoef(ids, np.arange(len(ids)))[0, 1]) < 0.02,
        "label": table["label"].to_numpy()[order],
        "dense": dense[order],
        "countries": sorted(table["country"].value_counts().field("counts").to_pylist()),
        "history": np.concatenate([_digests(part) for part in table["history"].chunks])[order],
    }


def _digests(lists):
    """A number for each list, which depends on all its items and on their order."""
    offsets = lists.offsets.to_numpy() - lists.offsets[0].as_py()
    places = np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))
    running = np.append(0, np.cumsum((lists.flatten().to_numpy() + 1) * (places + 1) ** 3))
    return running[offsets[1:]] - running[offsets[:-1]]


def beside_peers(options):
    folder, expected = events_folder(options.rows, options.busy), {"row ids": np.arange(options.rows), "shuffled": True}
    peer = [environment("tables", PEERS), Path(__file__).with_name("events_peers.py")]
    contenders = {
        OURS: ours(folder, options.memory),
        SMALL: ours(folder, "1GiB"),
        "DuckDB": [*peer, "duckdb", folder, OUTPUT],
        "Polars": [*peer, "polars", folder, OUTPUT],
    }

    def check(name):
        for key, values in work_done(name).items():
            np.testing.assert_allclose(values, expected.setdefault(key, values), 0, 1e-4, err_msg=f"{name}: {key}")

    runs = alternate(contenders, OUTPUT, options.rounds, check, ("parquet", folder / "events"), once=["DuckDB"])
    assert options.quick or runs["Polars"].seconds < runs["DuckDB"].seconds, "DuckDB is now the peer to beat"
    met = within(runs[OURS], options.memory) & within(runs[SMALL], "1GiB")
    met &= ahead("Joining events", "Polars", runs[OURS], runs["Polars"], 1, options)
    return ahead("Joining events in 1 GiB", "Polars", runs[SMALL], runs["Polars"], 1, options) and met


def tenfold(options):
    runs = []
    for rows in (options.rows, 10 * options.rows):
        runs.append(timed(ours(events_folder(rows, options.busy), options.memory), OUTPUT))
        assert etl.Dataset(OUTPUT).manifest.accounts.stored == rows
        print(f"{rows:13,} rows{runs[-1]}  {runs[-1].stages}", flush=True)
    growth = runs[1].seconds / runs[0].seconds
    return verdict(f"{growth:.1f} times the time, at most 12", growth <= 12) & within(runs[1], options.memory)


def windows(options):
    spec, runs = spec_of(events_folder(options.rows, options.busy), OUTPUT), {}
    calls = {name: f"{name}(amount)" for name in ("sum", "avg", "stddev", "min", "max", "first", "last")}
    calls |= {"events": "count(*)", "items": "count(distinct item_id)"}
    spec |= {"tables": {"events": spec["tables"]["events"]}, "join": []}
    spec["features"] = {name: {"type": "copy", "column": name} for name in calls}
    for window in ("1h", "30d"):
        spec["aggregate"] = {"table": "events", "key": "user_id", "window": window, "columns": calls}
        runs[window] = timed(build_command(spec, "--memory", options.memory), OUTPUT)
        print(f"{window:4}{runs[window]}  {runs[window].stages}", flush=True)
    growth = runs["30d"].cpu_seconds / runs["1h"].cpu_seconds
    return verdict(f"{growth:.2f} times the CPU time, at most 2", growth <= 2) & within(runs["30d"], options.memory)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--memory", default="2GiB")
    parser.add_argument("--tenfold", action="store_true")
    parser.add_argument("--windows", action="store_true")
    parser.add_argument("--busy", action="store_true", help="give one user a third of all rows")
    options = sized(__doc__, parser, rows=(1_000_000, 5_000_000))
    # The first run compiles.
    timed(ours(events_folder(200_000), options.memory), OUTPUT)
    met = (tenfold if options.tenfold else windows if options.windows else beside_peers)(options)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
