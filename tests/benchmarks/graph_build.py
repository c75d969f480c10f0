"""The time and memory of whole graph builds: 6.9 million walks of 40, from graphs of two sizes."""

import argparse
import os
import re
import shutil
import sys
from pathlib import Path

import etl
from etl.options import parse_size
from tests.benchmarks.graph_data import EDGES, NODES, edge_list, spec_file
from tests.benchmarks.measure import WORK, machine, measure

# Nodes, edges, walks a node, p and q, and the budget.
CASES = {
    "first-order": (NODES, EDGES, 10, 1, "1GiB"),
    "second-order": (NODES, EDGES, 10, 0.25, "1GiB"),
    "more-edges": (NODES, 10 * EDGES, 10, 0.25, "1152MiB"),
    "more-of-both": (10 * NODES, 10 * EDGES, 1, 0.25, "2GiB"),
}


def build(edges, per_node, bias, memory):
    """The measurement, and what the build said beforehand."""
    output, log = WORK / "graph-output", WORK / "graph-progress.txt"
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    spec = spec_file(edges, output, per_node=per_node, p=bias, q=bias)
    run = measure(["sh", "-c", 'exec "$@" 2>"$0"', log, sys.executable, "-m", "etl", "build", spec, "--memory", memory])
    data = etl.Dataset(output)
    assert data.rows() == per_node * data.features["walk"].cardinalities[0]
    shutil.rmtree(output)
    return run, re.search(r"The build will write.*", log.read_text())[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; by default, all")
    parser.add_argument("--edges", type=Path, help="another edge list for the first two")
    options = parser.parse_args()
    build(edge_list(1000, 3000), 2, 0.25, "1GiB")
    print(machine())
    for name in options.cases or CASES:
        nodes, count, per_node, bias, memory = CASES[name]
        edges = options.edges if options.edges and count == EDGES else edge_list(nodes, count)
        run, forecast = build(edges, per_node, bias, memory)
        # The measurement leaves file-backed pages out, so the adjacency is added, whole and once.
        mapped = parse_size(re.search(r"of which (.*) is mapped", forecast)[1])
        peak = run.peak_bytes + mapped
        print(f"\n{name}, --memory {memory}: {forecast}\n{run.stages}")
        print(f"{run.seconds:.1f} s, {run.cpu_seconds:.1f} CPU s, {peak >> 20} MiB with the adjacency", flush=True)
        if peak > parse_size(memory):
            sys.exit("That is over the budget.")


if __name__ == "__main__":
    main()
