"""The rate and memory of the node2vec example's two trainers on the benchmark graph, over part of an epoch."""

import argparse
import re
import shutil
import sys

from tests.benchmarks.graph_data import LENGTH, edge_list, spec_file
from tests.benchmarks.measure import WORK, machine, measure
from tests.environments import ROOT

BATCHES = {"gensim": 200, "torch": 20}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainers", nargs="*", help="gensim or torch; by default, both")
    options = parser.parse_args()
    edges, walks, embeddings = edge_list(), WORK / "graph-walks", WORK / "graph-embeddings.parquet"
    # Built first, so that the example finds them up to date and only training is measured. More walks a node would
    # make the epoch longer, and change neither the rate nor the memory.
    measure([sys.executable, "-m", "etl", "build", spec_file(edges, walks, per_node=1, p=0.25, q=0.25)])
    example = [sys.executable, ROOT / "docs/examples/node2vec.py", edges, embeddings, "--dataset", walks]
    print(machine())
    for trainer in options.trainers or BATCHES:
        settings = f"--length {LENGTH} --per-node 1 --p 0.25 --q 0.25 --max-batches {BATCHES[trainer]}"
        run = measure([*example, *settings.split(), "--trainer", trainer])
        assert "The build will write" not in run.output
        print(f"{re.findall('.* walks a second', run.output)[-1]}; {run}", flush=True)
    embeddings.unlink()
    shutil.rmtree(walks)


if __name__ == "__main__":
    main()
