"""Filter 20,000 web documents by Gopher's rules and remove near duplicates, beside datatrove.

`--tenfold` compares our own runs on 100,000 documents and on a million, which takes 10 GB of disk. `--copies` builds a
million copies of one page. `--rules` times each set of quality rules alone, on the documents and on text that is made
to be slow.
"""

import argparse
import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.json

import etl
from etl.curation.quality.options import RuleSet
from etl.curation.quality.step import judge
from tests.benchmarks.contest import OURS, alternate, build_command, sized, timed
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead, verdict, within
from tests.benchmarks.web_data import copies_folder, families, spec_of, web_folder
from tests.oracles import python_of

OUTPUT, PEER, MEMORY = WORK / "web-output", "datatrove", "2GiB"
HOSTILE = ["a", ".", "(", "a.", "1-", "a-b", "[1", "\n", "a\n", " \r", "a ", "中", "😀", "'s", "use cookie"]


def ours(rows):
    return build_command(spec_of(web_folder(rows), OUTPUT), "--memory", MEMORY)


def keeps_one_of_each_family(name, rows):
    if name == OURS:
        shards = (pa.ipc.open_file(pa.memory_map(path)).read_all() for path in etl.Dataset(OUTPUT).shards())
        ids = [int(own) for shard in shards for own in shard["id"].to_pylist()]
    else:
        ids = [int(json.loads(line)["id"]) for path in OUTPUT.glob("kept/*") for line in path.read_bytes().splitlines()]
    kinds, family = families(rows)
    expected = np.flatnonzero(kinds == "original")
    text = f"{name} keeps {len(ids):,} documents, one of each of {len(expected):,} families and no other"
    return verdict(text, np.array_equal(np.sort(family[ids]), expected))


def beside_peer(options):
    folder, exact = web_folder(options.rows), {}
    peer = [python_of("datatrove"), Path(__file__).with_name("web_peer.py"), folder, OUTPUT]

    def check(name):
        exact[name] = keeps_one_of_each_family(name, options.rows)

    runs = alternate({OURS: ours(options.rows), PEER: peer}, OUTPUT, options.rounds, check, ("jsonl", folder))
    return ahead("Curating web text", PEER, runs[OURS], runs[PEER], 20, options) and exact[OURS]


def tenfold(options):
    runs, met = [], True
    for rows in (5 * options.rows, 50 * options.rows):
        runs.append(timed(ours(rows), OUTPUT))
        print(f"{rows:13,} documents{runs[-1]}  {runs[-1].stages}", flush=True)
        met &= keeps_one_of_each_family(OURS, rows)
    growth = runs[1].seconds / runs[0].seconds
    return verdict(f"{growth:.1f} times the time, at most 12", growth <= 12) & within(runs[1], MEMORY) & met


def copies(options):
    run = timed(build_command(spec_of(copies_folder(50 * options.rows), OUTPUT), "--memory", MEMORY), OUTPUT)
    print(f"{50 * options.rows:13,} copies{run}  {run.stages}", flush=True)
    [cluster, *_] = (data := etl.Dataset(OUTPUT)).manifest.duplicates.largest
    is_one = (data.rows(), cluster.rows) == (1, 50 * options.rows)
    return verdict(f"{data.rows()} kept, of a cluster of {cluster.rows:,}", is_one) & within(run, MEMORY)


def rules(options):
    texts, met = pa.json.read_json(web_folder(options.rows) / "0.jsonl")["text"].combine_chunks(), True
    for name in RuleSet.model_fields:
        print(f"{name:18}{texts.nbytes / 1e6 / cpu_seconds(name, texts):5.0f} MB a CPU second")
        growths = {
            part: cpu_seconds(name, pa.array([part * 400_000])) / cpu_seconds(name, pa.array([part * 40_000]))
            for part in HOSTILE
        }
        worst = max(growths, key=growths.get)
        text = f"Ten times as many of {worst!r} take {growths[worst]:.0f} times as long, at most 30"
        met &= verdict(text, growths[worst] <= 30)
    return met


def cpu_seconds(name, texts):
    """The least of three runs, of which the first may compile."""
    times = [time.process_time()]
    for _ in range(3):
        judge(name, texts, RuleSet.model_validate(name).named[1])
        times.append(time.process_time())
    return np.diff(times).min()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--tenfold", action="store_true")
    parser.add_argument("--copies", action="store_true")
    parser.add_argument("--rules", action="store_true")
    options = sized(__doc__, parser, rows=(2000, 20_000))
    if options.rules:
        return rules(options)
    # The first run compiles.
    timed(ours(3000), OUTPUT)
    met = (tenfold if options.tenfold else copies if options.copies else beside_peer)(options)
    shutil.rmtree(OUTPUT, ignore_errors=True)
    return met


if __name__ == "__main__":
    sys.exit(not main())
