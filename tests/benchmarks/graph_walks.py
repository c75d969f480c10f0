"""Walk steps a second on one core, beside fastnode2vec. Loading the graph and compiling are left out for both."""

import argparse
import subprocess
import time
from pathlib import Path

import numpy as np

import tests.loopback  # noqa: F401
from tests.benchmarks.graph_data import LENGTH, edge_list
from tests.benchmarks.measure import WORK, machine
from tests.environments import environment
from tests.graph.graphs import SetUpGraph

COMPARED = [(0.25, 0.25), (1, 1)]
# Plain rejection sampling would not finish most of these.
OURS_ALONE = [(4, 0.25), (0.25, 4), (1e-6, 1), (1, 1e6), (1e10, 1e10)]


def our_rate(graph, p, q):
    """Through the source's own reader, with one walk from each node."""
    source = graph.derived.format
    walker = source.model_copy(update={"walks": source.walks.model_copy(update={"p": p, "q": q})})
    started = time.process_time()
    steps = sum(np.count_nonzero(walks >= 0) - len(walks) for walks in graph.chunks(walker))
    return steps / (time.process_time() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edges", type=Path, help="another edge list")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--extremes", action="store_true", help="time other values of p and q too")
    options = parser.parse_args()
    edges = options.edges or edge_list()
    python = environment("fastnode2vec", ["fastnode2vec==0.0.7"])
    graph = SetUpGraph(edges, scratch=WORK, walks={"length": LENGTH, "per_node": 1, "p": 0.25, "q": 0.25})
    next(graph.chunks(graph.derived.format))
    print(f"{graph.derived.notes[-1]}\nMillion steps a CPU second, medians of {options.rounds}; {machine()}")
    command = [python, Path(__file__).with_name("graph_peer.py"), edges, str(LENGTH)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        for p, q in COMPARED:
            rounds = []
            for _ in range(options.rounds):
                print(p, q, file=peer.stdin, flush=True)
                rounds.append([*map(float, peer.stdout.readline().split()), our_rate(graph, p, q)])
            api, kernel, ours = np.median(rounds, axis=0) / 1e6
            print(
                f"p = {p}, q = {q}: shard-etl {ours:.1f}; fastnode2vec {api:.2f} ({ours / api:.1f} times), "
                f"its kernel alone {kernel:.2f} ({ours / kernel:.1f} times)",
                flush=True,
            )
    for p, q in OURS_ALONE if options.extremes else ():
        print(f"p = {p:g}, q = {q:g}: shard-etl {our_rate(graph, p, q) / 1e6:.1f}", flush=True)


if __name__ == "__main__":
    main()
