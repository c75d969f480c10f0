"""The walks against the node2vec formula."""

import numpy as np
import pytest

from etl.graph import sampling
from tests.graph.graphs import SetUpGraph, agreement, plain_graph, step_probabilities, write_edges

BIASES = [(1, 1), (0.25, 0.25), (4, 1), (0.1, 1), (1, 4), (0.25, 4), (4, 0.25)]
BIASES += [(50, 50), (1e-3, 1e3), (1e10, 1e10), (1e9, 1e-9)]
KINDS = [(False, False), (False, True), (True, False), (True, True)]


def mixed_edges(weighted):
    """A hub, a clique, leaves, triangles, loops, repeats, and a node that is a dead end if edges have directions."""
    random = np.random.default_rng(5)
    pairs = [(0, n) for n in range(1, 22)] + [(n, 0) for n in range(1, 20, 2)] + [(3, 3), (0, 0), (12, 22)]
    pairs += [(a, b) for a in range(1, 6) for b in range(1, 6) if a != b]
    pairs += random.integers(4, 17, (22, 2)).tolist()
    return [(str(a), str(b), *([round(random.lognormal(0, 1), 3)] if weighted else [])) for a, b in pairs]


def walked(tmp_path, edges, **walks):
    graph = SetUpGraph(write_edges(tmp_path / "edges.txt", edges), walks=walks)
    return graph, graph.walks()


@pytest.mark.parametrize(
    ("directed", "weighted"), [KINDS[0], KINDS[3], *(pytest.param(*own, marks=pytest.mark.slow) for own in KINDS[1:3])]
)
@pytest.mark.parametrize(("p", "q"), BIASES)
def test_steps_follow_the_formula(tmp_path, p, q, directed, weighted):
    edges = mixed_edges(weighted)
    graph, walks = walked(tmp_path, edges, length=12, per_node=3000, p=p, q=q, directed=directed)
    assert agreement(walks, graph.names, plain_graph(edges, directed=directed), p, q) > 1e-4


@pytest.mark.parametrize(("directed", "weighted"), [(False, True), (True, False)])
@pytest.mark.parametrize("fault", ["p", "q", "filter", "thresholds"])
def test_the_check_fails_a_biased_kernel(tmp_path, monkeypatch, fault, directed, weighted):
    honest = sampling.walk

    def biased(graph, directed, back, far, *rest):
        arrays = list(graph)
        if fault == "filter":  # one neighbour in 16 or so is taken for a stranger
            arrays[2] = arrays[2] & np.uint16(0xFFFE)
        if fault == "thresholds":
            arrays[4] = (arrays[4] if weighted else np.ones(len(arrays[1]))) * 0.9
            arrays[5] = (
                arrays[5] if weighted else np.repeat(arrays[1][arrays[0][:-1] % len(arrays[1])], np.diff(arrays[0]))
            )
        for array in arrays:
            array.flags.writeable = False
        honest(
            tuple(arrays), directed, back * (1.15 if fault == "p" else 1), far * (1.15 if fault == "q" else 1), *rest
        )

    monkeypatch.setattr(sampling, "walk", biased)
    edges = mixed_edges(weighted)
    graph, walks = walked(tmp_path, edges, length=12, per_node=3000, p=0.5, q=2, directed=directed)
    assert agreement(walks, graph.names, plain_graph(edges, directed=directed), 0.5, 2) < 1e-6


@pytest.mark.parametrize(("directed", "weighted"), KINDS)
@pytest.mark.parametrize(("p", "q"), [(0.5, 3), (3, 0.5)])
def test_the_fallback_alone_follows_the_formula(tmp_path, p, q, directed, weighted):
    """At these biases a walk seldom needs it, so here it draws the step after every arc."""
    edges = mixed_edges(weighted)
    graph, _ = walked(tmp_path, edges, length=2, per_node=1, p=p, q=q, directed=directed)
    arrays, offsets, names = tuple(graph.adjacency), graph.adjacency.offsets, graph.names
    lane = np.zeros(1, sampling._LANE)[0]
    plain, triples = plain_graph(edges, directed=directed), []
    for before, node in ((names.index(a), names.index(b)) for a, b in graph.arcs if plain[b]):
        lane["before"], lane["before_start"], lane["start"] = before, offsets[before], offsets[node]
        lane["before_degree"], lane["degree"] = np.diff(offsets)[[before, node]]
        drawn = [sampling._draw_directly(arrays, lane, 1 / p, 1 / q) for _ in range(600 if node else 3000)]
        triples += [(before, node, target) for target in drawn]
    assert agreement(np.array(triples), names, plain, p, q, first_steps=False) > 1e-4


def test_the_formulas_own_example(tmp_path):
    edges = [("t", "v"), ("t", "a"), ("v", "a"), ("v", "b")]
    assert step_probabilities(plain_graph(edges), "t", "v", 4, 1) == pytest.approx({"t": 1 / 9, "a": 4 / 9, "b": 4 / 9})
    graph, walks = walked(tmp_path, edges, length=3, per_node=100_000, p=4, q=1)
    a, b, t, v = range(4)
    assert graph.names == ["a", "b", "t", "v"]
    third = walks[(walks[:, 0] == t) & (walks[:, 1] == v), 2]
    assert np.bincount(third)[[t, a, b]] / len(third) == pytest.approx([1 / 9, 4 / 9, 4 / 9], abs=0.008)


def test_a_square_at_huge_p_and_q_goes_either_way(tmp_path):
    _, walks = walked(tmp_path, [(0, 1), (1, 2), (2, 3), (3, 0)], length=30, per_node=2000, p=1e10, q=1e10)
    assert (walks[:, 2:] == walks[:, :-2]).mean() == pytest.approx(0.5, abs=0.005)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("p", "q"), [(1e-10, 1), (1, 1e10), (1e10, 1e10), (1e10, 1e-10), (1e-10, 1e10)])
def test_extreme_biases_do_not_scan_a_hub(tmp_path, p, q, weighted):
    """A scan of the hub at every other step would be 10**11 operations, and this test would not end."""
    edges = [(0, leaf, *([1 + leaf % 3] if weighted else [])) for leaf in range(1, 130_001)]
    graph, walks = walked(tmp_path, edges, length=12, per_node=1, p=p, q=q)
    assert graph.result.mapped_bytes < 130_001 * 8 + 260_000 * (26 if weighted else 6) + 1024
    assert (walks[1:, 1::2] == 0).all()
    assert (walks[1:, 2] == walks[1:, 0]).mean() == pytest.approx(float(p < q), abs=1e-3)


def test_a_dead_end_is_followed_by_minus_one(tmp_path):
    graph, walks = walked(tmp_path, ["ab", "bc"], length=5, per_node=1, p=0.5, q=2, directed=True)
    assert walks.tolist() == [[0, 1, 2, -1, -1], [1, 2, -1, -1, -1], [2, -1, -1, -1, -1]]
    assert graph.accounts.counters["dead ends"] == 1


def test_a_walk_depends_on_its_seed_node_and_number_alone(tmp_path):
    path = write_edges(tmp_path / "edges.txt", mixed_edges(True))

    def walks(per_node, length=9, seed=0, chunk_bytes=1 << 20):
        graph = SetUpGraph(path, seed=seed, walks={"length": length, "per_node": per_node, "p": 9, "q": 30})
        return graph.walks(chunk_bytes).reshape(-1, per_node, length)

    many = walks(50)
    assert (many[:, :, 0] == np.arange(len(many))[:, None]).all()
    assert np.array_equal(walks(3), many[:, :3])
    assert np.array_equal(walks(50, length=4), many[:, :, :4])
    assert np.array_equal(walks(50, chunk_bytes=300), many)
    assert (walks(50, seed=1) != many).any(axis=2).mean() > 0.9


def test_first_order_walks_equal_a_plain_loops(tmp_path):
    """This pins the random stream too, on which stored datasets rest."""

    def mix(word):
        word %= 2**64
        word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        word = (word ^ word >> 27) * 0x94D049BB133111EB % 2**64
        return word ^ word >> 31

    golden, seed, edges = 0x9E3779B97F4A7C15, 2**64 - 3, mixed_edges(False)
    graph = SetUpGraph(write_edges(tmp_path / "edges.txt", edges), seed=seed, walks={"length": 7, "per_node": 9})
    neighbours = {int(node): sorted(map(int, own)) for node, own in plain_graph(edges).items()}
    wanted = []
    for node in sorted(neighbours):
        for number in range(9):
            state = mix(mix(mix(seed + golden) + node * golden) + (number + 1) * golden)
            wanted.append([node])
            for step in range(1, 7):
                own = neighbours[wanted[-1][-1]]
                wanted[-1].append(own[mix(state + step * golden) * len(own) >> 64])
    assert graph.walks().tolist() == wanted
