"""The adjacency against a dictionary of dictionaries, however little memory it is built in."""

import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.errors import BudgetError, InputError, StoreError
from etl.graph import edge_runs
from etl.graph import names as numbering
from etl.steps import walks
from tests.graph.graphs import SetUpGraph, plain_graph, write_edges

NAMES = st.sampled_from(["0", "1", "2", "10", "007", "-3", "é", "z", "a-name-of-more-than-8-bytes", str(2**70)])


def check(graph, edges, **rules):
    plain = plain_graph(edges, **rules)
    assert graph.names == sorted(plain, key=lambda name: (len(name.encode()), name.encode()))
    wanted = {(a, b): weight / sum(own.values()) for a, own in plain.items() for b, weight in own.items()}
    shares = {arc: share or 1 / len(plain[arc[0]]) for arc, share in graph.arcs.items()}
    assert shares == pytest.approx(wanted)
    accounts = graph.accounts
    assert accounts.kept == len({arc if rules.get("directed") else frozenset(arc) for arc in wanted})
    assert accounts.read == len(edges) == accounts.kept + sum(accounts.filtered.values())
    assert accounts.counters.get("dead ends", 0) == sum(not own for own in plain.values())
    assert accounts.counters.get("self-loops kept", 0) == sum(a == b for a, b in wanted)

    # An alias table holds each neighbour with just its share.
    offsets, neighbours, _, stored, thresholds, aliases = graph.adjacency
    for start, stop in zip(offsets, offsets[1:] if len(thresholds) else (), strict=False):
        own, kept = neighbours[start:stop], np.minimum(thresholds[start:stop], 1)
        given_up = np.bincount(np.searchsorted(own, aliases[start:stop]), 1 - kept, len(own))
        assert (kept + given_up) / max(1, len(own)) == pytest.approx(stored[start:stop], rel=1e-9)


@settings(max_examples=50)
@given(
    edges=st.lists(st.tuples(NAMES, NAMES, st.sampled_from([0, 0.5, 1, 3, 1e-30, 1e30])), max_size=30),
    weighted=st.booleans(),
    rules=st.fixed_dictionaries(
        {
            "directed": st.booleans(),
            "duplicates": st.sampled_from(["max", "sum"]),
            "self_loops": st.sampled_from(["keep", "drop"]),
        }
    ),
    part_bytes=st.sampled_from([40, 4096]),
)
def test_any_small_graph(tmp_path, edges, weighted, rules, part_bytes):
    edges = [edge if weighted else edge[:2] for edge in [("1", "2", 1), *edges]]
    path = write_edges(tmp_path / "edges.txt", edges)
    check(SetUpGraph(path, part_bytes=part_bytes, header=False, walks={"p": 2, **rules}), edges, **rules)


@pytest.mark.parametrize("weighted", [False, True])
def test_many_runs_ranges_and_retries_give_the_same_file(tmp_path, monkeypatch, weighted):
    monkeypatch.setattr(edge_runs, "_PAGE_NAMES", 64)
    monkeypatch.setattr(numbering, "_GROUP_ARCS", 256)
    monkeypatch.setattr(walks, "_CHUNK_BYTES", 4096)
    random = np.random.default_rng(0)
    ends = (2000 ** random.random((8000, 2))).astype(int) * 7919 % 100_003
    edges = [(str(a), str(b), *([random.random()] if weighted else [])) for a, b in ends]
    path, rules = write_edges(tmp_path / "edges.txt", edges), {"duplicates": "sum" if weighted else "max"}
    roomy = SetUpGraph(path, walks={"q": 2, **rules})
    tight = SetUpGraph(path, task_bytes=(200 if weighted else 90) << 10, attempts=2, walks={"q": 2, **rules})
    assert set(roomy.task_counts.values()) == {1}
    assert min(tight.task_counts[step] for step in ("number nodes", "sort edges", "index neighbours")) >= 4
    assert [array.tobytes() for array in tight.adjacency] == [array.tobytes() for array in roomy.adjacency]
    check(tight, edges, **rules)


@pytest.mark.parametrize(("weighted", "holdout"), [(False, None), (True, None), (True, {"test": 0.5})])
@pytest.mark.slow
def test_the_set_up_keeps_to_a_tasks_memory(tmp_path, weighted, holdout):
    ends = np.random.default_rng(0).integers(150_000, size=(250_000, 2 + weighted)) + 1
    path = write_edges(tmp_path / "edges.txt", ends.tolist())
    SetUpGraph(write_edges(tmp_path / "warm.txt", (ends[:99] % 20 + 1).tolist()), walks={"q": 2}, holdout=holdout)
    tracemalloc.start()
    try:
        graph = SetUpGraph(path, task_bytes=16 << 20, part_bytes=1 << 30, walks={"q": 2}, holdout=holdout)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert graph.task_counts["index neighbours"] > 1
    assert peak < 16 << 20


def test_a_node_too_large_for_a_task_is_refused(tmp_path):
    path = write_edges(tmp_path / "star.txt", [(0, leaf) for leaf in range(50_000)])
    with pytest.raises(BudgetError, match=r"One node of the graph is in up to [56]\d,\d+ edges.*Raise --memory"):
        SetUpGraph(path, task_bytes=1 << 20)


def test_equal_weights_take_no_room(tmp_path):
    graph = SetUpGraph(write_edges(tmp_path / "edges.txt", [(0, 1, 2.5), (1, 2, 2.5)]))
    assert [len(array) for array in graph.adjacency] == [4, 4, 0, 0, 0, 0]


def test_huge_weights_are_walked_and_an_overflowing_sum_is_refused(tmp_path):
    path = write_edges(tmp_path / "edges.txt", [(0, 1, 1e308), (0, 1, 1e308), (0, 2, 1.5e308)])
    assert SetUpGraph(path, walks={"p": 2}).arcs["0", "1"] == pytest.approx(0.4)
    with pytest.raises(InputError, match="add up to more than"):
        SetUpGraph(path, walks={"duplicates": "sum"})


def test_a_cut_off_adjacency_is_never_walked(tmp_path):
    graph = SetUpGraph(write_edges(tmp_path / "edges.txt", [(0, 1)]))
    [path] = [path for path in graph.staging.files() if "adjacency" in path]
    graph.staging.write(path, b"\0" * 8)
    with pytest.raises(StoreError, match="gone or cut off"):
        graph.walks()


@pytest.mark.parametrize(
    ("name", "directed", "read", "nodes", "edges", "loops"),
    [
        ("karate/karate.edgelist", False, 78, 34, 77, 0),
        ("cora/cora.cites", True, 5429, 2708, 5429, 0),
        ("cora/cora.cites", False, 5429, 2708, 5278, 0),
        ("snap/as20graph.txt", False, 26_467, 6474, 13_895, 1323),
        ("blogcatalog/edges.txt", False, 333_983, 10_312, 333_983, 0),
    ],
)
def test_real_graphs(real_data, name, directed, read, nodes, edges, loops):
    graph = SetUpGraph(real_data / "graphs" / name, walks={"directed": directed})
    accounts, counters = graph.accounts, Counter(graph.accounts.counters)
    assert (accounts.read, counters["nodes"], accounts.kept, counters["self-loops kept"]) == (read, nodes, edges, loops)
    assert not graph.bad
