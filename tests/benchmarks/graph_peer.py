"""fastnode2vec, in its own environment. For each line `p q` on standard input, it prints its steps a CPU second.

One figure is through its API, which gives names a walk at a time. The other calls its private kernel from a compiled
loop, which is as fast as it can be made. A third is the share of its steps that go straight back.
"""

import sys
import time

import numba
import numpy as np
from fastnode2vec import Graph
from fastnode2vec.graph import _random_walk


@numba.njit
def compiled(offsets, neighbours, length, p, q, starts):
    steps = 0
    for start in starts:
        steps += len(_random_walk(offsets, neighbours, length, p, q, start)) - 1
    return steps


def through_api(p, q, starts):
    return sum(len(graph.generate_random_walk(length, p, q, start)) - 1 for start in starts.tolist())


def kernel_alone(p, q, starts):
    return compiled(graph.indptr, graph.indices, length, p, q, starts)


def returns(p, q):
    walks = np.array([_random_walk(graph.indptr, graph.indices, length, p, q, start) for start in starts[::4]])
    return (walks[:, 2:] == walks[:, :-2]).mean()


def rate(walker, p, q):
    walker(p, q, starts[:1])
    started = time.process_time()
    return walker(p, q, starts) / (time.process_time() - started)


with open(sys.argv[1]) as lines:  # noqa: PTH123
    graph = Graph(map(str.split, lines), directed=False, weighted=False, verbose=False)
length, starts = int(sys.argv[2]), np.arange(0, len(graph.node_names), 8)
for line in sys.stdin:
    p, q = map(float, line.split())
    print(rate(through_api, p, q), rate(kernel_alone, p, q), returns(p, q), flush=True)
