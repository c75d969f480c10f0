"""Each job at its usual size and at ten times that, under one `--memory`. The clicks take 50 GB of disk."""

import argparse
import shutil
import sys

import etl
from tests.benchmarks import chat_data, clicks_data, speech_data
from tests.benchmarks.contest import build_command, sized, timed, verdict
from tests.benchmarks.graph_data import EDGES, NODES, edge_list, walks_spec
from tests.benchmarks.measure import WORK

OUTPUT = WORK / "tenfold-output"
# For a multiple of the usual size: the spec, and the records that it has.
JOBS = {
    "clicks": lambda n: (clicks_data.spec_of(clicks_data.clicks_folder(n * 10**7), OUTPUT), n * 10**7),
    "chat": lambda n: (chat_data.spec_of(chat_data.chats_folder(n * 10**5), OUTPUT), n * 10**5),
    "speech": lambda n: (speech_data.spec_of(speech_data.speech_manifest(n * 4000), OUTPUT), n * 4000),
    "graph": lambda n: (walks_spec(edge_list(n * NODES, n * EDGES), OUTPUT, per_node=10, p=0.25, q=0.25), n * EDGES),
}


def run(job, multiple):
    spec, records = JOBS[job](multiple)
    measured = timed(build_command(spec), OUTPUT)
    assert etl.Dataset(OUTPUT).manifest.accounts.read == records
    print(f"{job:8}{records:13,} records{measured}  {measured.stages}", flush=True)
    shutil.rmtree(OUTPUT)
    return measured


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("jobs", nargs="*", help=f"of {', '.join(JOBS)}; by default, all")
    met = True
    for job in sized(__doc__, parser).jobs or JOBS:
        # The first run compiles, and fills the cache.
        _, usual, large = (run(job, multiple) for multiple in (1, 1, 10))
        growth = large.seconds / usual.seconds
        met &= verdict(f"{job}: {growth:.1f} times the time, at most 12", growth <= 12)
        met &= verdict(f"{job}: a peak of {large.peak_bytes / 2**30:.2f} GiB, at most 2", large.peak_bytes <= 2 << 30)
    return met


if __name__ == "__main__":
    sys.exit(not main())
