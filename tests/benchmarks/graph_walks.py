"""Walk steps a second on one core, beside fastnode2vec. Loading the graph and compiling are left out for both."""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tests.loopback  # noqa: F401
from tests.benchmarks.contest import OURS, alternate, build_command, reading, sized, timed
from tests.benchmarks.graph_data import EDGES, LENGTH, NODES, edge_list, walks_spec
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead, verdict
from tests.environments import environment
from tests.graph.graphs import SetUpGraph

COMPARED = [(0.25, 0.25), (1, 1)]
# Plain rejection sampling would not finish most of these.
OURS_ALONE = [(4, 0.25), (0.25, 4), (1e-6, 1), (1, 1e6), (1e10, 1e10)]


def our_walks(graph, p, q):
    """Through the source's own reader, with one walk from each node."""
    source = graph.result.rows.format
    return graph.chunks(source.model_copy(update={"walks": source.walks.model_copy(update={"p": p, "q": q})}))


def our_rate(graph, p, q):
    started = time.process_time()
    steps = sum(np.count_nonzero(walks >= 0) - len(walks) for walks in our_walks(graph, p, q))
    return steps / (time.process_time() - started)


def our_returns(graph, p, q):
    walks = np.concatenate(list(our_walks(graph, p, q)))
    return (walks[:, 2:] == walks[:, :-2]).mean()


def whole_build(edges, rounds):
    output = WORK / "graph-output"
    command = build_command(walks_spec(edges, output, per_node=10, p=0.25, q=0.25), "--memory", "1GiB")

    def check(_):
        print(f"The loader gives {reading(output, 'walk', 4096) / LENGTH / 1e6:.1f} million walks a second.")

    timed(build_command(walks_spec(edge_list(1000, 3000), WORK / "graph-warm", p=0.25, q=0.25)), WORK / "graph-warm")
    peak = alternate({OURS: command}, output, rounds, check, ("edges", edges))[OURS].peak_bytes
    return verdict(f"a whole build peaks at {peak >> 20} MiB, at most 1 GiB", peak <= 1 << 30)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--edges", type=Path, help="another edge list")
    parser.add_argument("--extremes", action="store_true", help="time other values of p and q too")
    options, met = sized(__doc__, parser, nodes=(100_000, NODES)), True
    edges = options.edges or edge_list(options.nodes, options.nodes * EDGES // NODES)
    python = environment("fastnode2vec", ["fastnode2vec==0.0.7"])
    graph = SetUpGraph(edges, scratch=WORK, walks={"length": LENGTH, "per_node": 1, "p": 0.25, "q": 0.25})
    next(graph.chunks(graph.result.rows.format))
    print(f"{graph.result.notes[-1]}\nMillion steps a CPU second, medians of {options.rounds}")
    command = [python, Path(__file__).with_name("graph_peer.py"), edges, str(LENGTH)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        for p, q in COMPARED:
            rounds = []
            for _ in range(options.rounds):
                print(p, q, file=peer.stdin, flush=True)
                rounds.append([*map(float, peer.stdout.readline().split()), our_rate(graph, p, q)])
            api, kernel, returns, ours = np.median(rounds, axis=0) / [1e6, 1e6, 1, 1e6]
            # The same walks would go straight back as often.
            np.testing.assert_allclose(our_returns(graph, p, q), returns, atol=0.01)
            print(
                f"p = {p}, q = {q}: shard-etl {ours:.1f}; fastnode2vec {api:.2f} ({ours / api:.1f} times), "
                f"its kernel alone {kernel:.2f} ({ours / kernel:.1f} times)",
                flush=True,
            )
            if p != 1:
                rates = np.array(rounds).T[[3, 0]] / 1e6
                met = ahead("node2vec walks", "fastnode2vec", *rates.tolist(), 11, options, "million steps/s")
    for p, q in OURS_ALONE if options.extremes else ():
        print(f"p = {p:g}, q = {q:g}: shard-etl {our_rate(graph, p, q) / 1e6:.1f}", flush=True)
    return whole_build(edges, options.rounds) and met


if __name__ == "__main__":
    sys.exit(not main())
