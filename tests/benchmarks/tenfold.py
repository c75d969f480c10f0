"""A job at its usual size and at ten times that, under one `--memory`. The clicks take 50 GB of disk."""

import argparse
import operator
import shutil
import sys

import etl
from tests.benchmarks import chat_data, clicks_data, speech_data
from tests.benchmarks.contest import build_command, sized, timed
from tests.benchmarks.graph_data import EDGES, NODES, edge_list, walks_spec
from tests.benchmarks.measure import WORK, median
from tests.benchmarks.results import at_most, within

OUTPUT = WORK / "tenfold-output"
# By job: the records that it usually has, and the spec for so many.
JOBS = {
    "clicks": (10**7, lambda n: clicks_data.spec_of(clicks_data.clicks_folder(n), OUTPUT)),
    "chat": (10**5, lambda n: chat_data.spec_of(chat_data.chats_folder(n), OUTPUT)),
    "speech": (4000, lambda n: speech_data.spec_of(speech_data.speech_manifest(n), OUTPUT)),
    "graph": (EDGES, lambda n: walks_spec(edge_list(n * NODES // EDGES, n), OUTPUT, per_node=10, p=0.25, q=0.25)),
}


def run(job, multiple):
    usual, spec_of = JOBS[job]
    measured = timed(build_command(spec_of(records := round(usual * multiple))), OUTPUT)
    assert etl.Dataset(OUTPUT).manifest.accounts.read == records
    print(f"{job:8}{records:13,} records{measured}  {measured.stages}", flush=True)
    shutil.rmtree(OUTPUT)
    return measured


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--job", choices=JOBS, default="clicks")
    options = sized(__doc__, parser)
    job, small = options.job, 0.1 if options.quick else 1
    # The first run compiles.
    run(job, small / 10)
    usual, large = map(
        median, zip(*([run(job, small), run(job, 10 * small)] for _ in range(options.rounds)), strict=True)
    )
    wording = "{:.1f} times the time"
    met = at_most(f"Ten times the {job}", "the usual size", large, usual, operator.truediv, wording, 11, options)
    return within(large, "2GiB") and met


if __name__ == "__main__":
    sys.exit(not main())
