"""The rate and memory of the node2vec example's two trainers on the benchmark graph, over part of an epoch."""

import argparse
import re
import shutil
import sys

from tests.benchmarks.graph_data import LENGTH, edge_list, spec_file
from tests.benchmarks.measure import WORK, machine, measure
from tests.environments import ROOT

BATCHES = {"gensim": 600, "torch": 30}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", help="gensim or torch; by default, both")
    parser.add_argument("--keep", action="store_true", help="leave the walks for the next run")
    options = parser.parse_args()
    edges, walks, embeddings = edge_list(), WORK / "graph-walks", WORK / "graph-embeddings.parquet"
    # Built first, so that the example finds them up to date and only training is measured.
    measure([sys.executable, "-m", "etl", "build", spec_file(edges, walks, p=0.25, q=0.25)])
    example = [sys.executable, ROOT / "docs/examples/node2vec.py", edges, embeddings, "--dataset", walks]
    print(machine())
    for trainer in options.trainers or BATCHES:
        settings = f"--length {LENGTH} --p 0.25 --q 0.25 --trainer {trainer} --max-batches {BATCHES[trainer]}"
        run = measure([*example, *settings.split()])
        assert "The build will write" not in run.output
        print(f"{re.findall('.* walks a second', run.output)[-1]}; {run}", flush=True)
    embeddings.unlink()
    if not options.keep:
        shutil.rmtree(walks)


if __name__ == "__main__":
    main()
