"""Held-out edges and their negatives, against NetworkX's view of the same files."""

import re
import runpy
import sys
from collections import Counter

import networkx as nx
import numpy as np
import pyarrow.parquet as pq
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score

import etl
from etl.pipeline import build as driver
from etl.report.findings import findings
from etl.report.inspect.sample import sample
from etl.report.inspect.verify import verify
from etl.report.summary import summarize
from etl.sources.base import Request
from etl.sources.chunks import read_unit
from etl.steps import pairs as pairs_step
from tests.environments import ROOT
from tests.graph.graphs import SetUpGraph, plain_graph, write_edges

HOLDOUT = {"validation": 0.1, "test": 0.2}


def spec_of(path, output, holdout=HOLDOUT, **walks):
    source = {"path": str(path), "format": "edges", "walks": {"length": 6, "per_node": 3} | walks, "holdout": holdout}
    return {"source": source, "output": str(output), "features": {"walk": {"type": "walk"}}}


def random_edges(nodes, count, seed=0):
    """With self-loops, repeats and both directions."""
    random = np.random.default_rng(seed)
    edges = [(f"n{a}", f"n{b}", int(random.integers(1, 5))) for a, b in random.integers(nodes, size=(count, 2))]
    return [*edges, *((b, a, weight) for a, b, weight in edges[::5]), *edges[::7]]


def staged_pairs(graph):
    """By split and label: the pairs, by name."""
    names, rows, found = graph.names, graph.result.rows, {}
    for unit in rows.units[1:]:
        for chunk in read_unit(rows.format, unit, Request(rows.schema, 1 << 20)):
            for (a, b), label in zip(chunk.rows["pair"].to_pylist(), chunk.rows["label"].to_pylist(), strict=True):
                found.setdefault((unit.ranges[0].file.split, label), []).append((names[a], names[b]))
    return found


def pairs_of(data, label=1, splits=("validation", "test")):
    names = data.vocabulary("walk")
    batches = [batch for split in splits for batch in data.batches(split, batch_size=4096)]
    return {frozenset((names[a], names[b])) for batch in batches for a, b in batch["pair"][batch["label"] == label]}


def steps_of(data):
    names, walks = data.vocabulary("walk"), np.concatenate([batch["walk"] for batch in data.batches(batch_size=4096)])
    steps = np.unique(walks[:, :-1][walks[:, 1:] >= 0] * len(names) + walks[:, 1:][walks[:, 1:] >= 0])
    return {frozenset((names[step // len(names)], names[step % len(names)])) for step in steps}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("directed", [False, True])
def test_every_edge_is_walked_or_held_out(tmp_path, directed, seed):
    edges = random_edges(120, 200 + 200 * seed, seed)
    walks = {"directed": directed, "duplicates": "sum", "q": 2}
    graph = SetUpGraph(write_edges(tmp_path / "e", edges), seed=seed, walks=walks, holdout=HOLDOUT | {"negatives": 2})
    whole, found = (nx.DiGraph if directed else nx.Graph)(edge[:2] for edge in edges), staged_pairs(graph)
    held = [*found["validation", 1], *found["test", 1]]
    walked = type(whole)(list(graph.arcs))

    assert all(whole.has_edge(*edge) for edge in held)
    assert len(held) + walked.number_of_edges() == whole.number_of_edges() == graph.accounts.kept
    assert (graph.accounts.read, graph.accounts.balanced) == (len(edges), True)
    assert graph.accounts.counters["edges held out for test"] == len(found["test", 1])
    gone = set(map(frozenset, held))
    assert set(map(frozenset, found["test", 1])).isdisjoint(map(frozenset, found["validation", 1]))
    plain = plain_graph(
        [edge for edge in edges if frozenset(edge[:2]) not in gone], directed=directed, duplicates="sum"
    )
    shares = {(a, b): weight / sum(near.values()) for a, near in plain.items() for b, weight in near.items()}
    assert graph.arcs == pytest.approx(shares)
    for before, after in [(whole, walked), *([(whole.reverse(), walked.reverse())] if directed else [])]:
        assert all(set(after[node]) - {node} for node in before if set(before[node]) - {node})

    negatives = [*found["validation", 0], *found["test", 0]]
    assert len(set(negatives)) == len(negatives) == 2 * len(held)
    assert not any(a == b or whole.has_edge(a, b) or whole.has_edge(b, a) for a, b in negatives)
    rank = {name: number for number, name in enumerate(graph.names)}
    assert directed or all(rank[a] < rank[b] for a, b in [*held, *negatives])


@pytest.mark.slow
def test_the_choice_follows_the_names_and_the_seed_alone(tmp_path, monkeypatch):
    edges = random_edges(6000, 30_000)
    graph = SetUpGraph(write_edges(tmp_path / "e", edges), holdout=HOLDOUT)
    found = staged_pairs(graph)
    turned = [(b, a, weight) for a, b, weight in edges[::-1]]
    monkeypatch.setattr(pairs_step, "_BLOCK_ROWS", 1000)
    options = {"task_bytes": 2 << 20, "part_bytes": 100_000, "attempts": 2, "holdout": HOLDOUT}
    cut = SetUpGraph(write_edges(tmp_path / "turned", turned), **options)
    assert min(cut.task_counts["hold out edges"], cut.task_counts["find last edges"]) > 1
    assert staged_pairs(cut) == found
    assert cut.result.state == graph.result.state

    assert len(found["test", 1]) / graph.accounts.kept == pytest.approx(0.2, abs=0.01)
    assert len(found["validation", 1]) / graph.accounts.kept == pytest.approx(0.1, abs=0.01)
    uses = Counter(name for pair in found["test", 0] for name in pair)
    assert 1e-4 < stats.chisquare([uses[name] for name in graph.names]).pvalue < 1 - 1e-4
    other = staged_pairs(SetUpGraph(tmp_path / "e", seed=1, holdout=HOLDOUT))
    assert len({*other["test", 1]} & {*found["test", 1]}) / len(found["test", 1]) == pytest.approx(0.2, abs=0.03)


def test_a_dense_graph_gives_its_last_pairs_and_then_says_so(tmp_path):
    complete = list(nx.complete_graph(20).edges)
    path = write_edges(tmp_path / "e", complete[9:])
    held = len(staged_pairs(SetUpGraph(path, holdout={"test": 0.2, "negatives": 0}))["test", 1])
    found = staged_pairs(SetUpGraph(path, holdout={"test": 0.2, "negatives": 9 / held}))
    assert {(int(a), int(b)) for a, b in found["test", 0]} == set(complete[:9])
    with pytest.raises(etl.InputError, match=f"`test` lacks {held - 9} pairs"):
        SetUpGraph(path, holdout={"test": 0.2})


@pytest.mark.slow
def test_a_graph_that_grows_and_shrinks_holds_out_no_edge_that_was_walked(tmp_path):
    edges, path = random_edges(150, 500)[:500], tmp_path / "e"
    spec, walked = spec_of(path, tmp_path / "out", per_node=40), set()
    for chosen in (edges[:150], edges[100:200], edges):
        write_edges(path, chosen)
        result, data = etl.build(spec), etl.Dataset(tmp_path / "out")
        assert not any("Train afresh" in note for note in result.notes)
        walked |= steps_of(data)
        assert pairs_of(data).isdisjoint(walked)
        etl.clean(tmp_path / "out", keep=1)
    assert verify(data).ok
    etl.build(spec | {"output": str(tmp_path / "fresh")})
    fresh = pairs_of(etl.Dataset(tmp_path / "fresh"))
    assert fresh & walked
    assert fresh - walked <= pairs_of(data)
    assert any("Train afresh" in note for note in etl.build(spec | {"seed": 1}).notes)


def test_a_rerun_takes_no_walks_of_the_graph_that_was_interrupted(tmp_path, monkeypatch):
    ring = [(n, (n + step) % 60) for n in range(60) for step in (1, 2)]
    spec = spec_of(write_edges(tmp_path / "e", ring), tmp_path / "out")
    with monkeypatch.context() as patch:
        patch.setattr(driver, "finish_segments", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            etl.build(spec)
    other = [(n, (n + step) % 60) for n in range(60) for step in (7, 11)]
    write_edges(tmp_path / "e", other)
    etl.build(spec)
    assert steps_of(etl.Dataset(tmp_path / "out")) <= {frozenset(map(str, edge)) for edge in other}


def test_training_has_walks_and_the_other_splits_pairs(tmp_path):
    result = etl.build(spec_of(write_edges(tmp_path / "e", random_edges(100, 400)), tmp_path / "out"))
    data = etl.Dataset(tmp_path / "out")
    train, test = (next(iter(data.batches(split, batch_size=1000))) for split in ("train", "test"))
    assert (data.splits, data.rows()) == (["train", "validation", "test"], 300)
    assert (list(train), list(test)) == (["walk"], ["pair", "label"])
    assert list(next(iter(data.frames("test")))) == ["pair", "label"]
    assert list(sample(data, "test", 1)[0].values) == ["pair", "label"]
    report = summarize(data, 2)
    assert list(findings(report)) == []
    assert [cell.name for cell in report.examples[0].cells] == ["walk"]
    assert (test["pair"].dtype, test["pair"].shape[1], test["label"].mean()) == (np.int64, 2, 0.5)
    assert 0 < test["label"][:20].sum() < 20
    assert result.accounts.stored == sum(map(data.rows, data.splits))
    assert data.frequencies("walk").tolist() == np.bincount(train["walk"].ravel()).tolist()
    assert np.array_equal(data.transform([{"walk": train["walk"][0].tolist()}])["walk"], train["walk"][:1])


def test_a_sample_and_its_export_have_held_out_pairs(tmp_path):
    spec = spec_of(write_edges(tmp_path / "e", random_edges(100, 400)), tmp_path / "out")
    whole, part = etl.Dataset(etl.build(spec).uri), etl.Dataset(etl.build(spec, output=tmp_path / "part", limit=90).uri)
    assert set() < pairs_of(part) < pairs_of(whole)
    etl.export(part, tmp_path / "export", "parquet")
    exported, [batch] = pq.read_table(tmp_path / "export/test"), part.batches("test", batch_size=90)
    assert [exported[name].to_pylist() for name in batch] == [entry.tolist() for entry in batch.values()]


@pytest.mark.parametrize(
    ("holdout", "keys", "message"),
    [
        ({"test": 0.6, "validation": 0.4}, {}, "less than 1"),
        ({"negatives": 2}, {}, "more than 0"),
        ({"test": 1e-9}, {}, "leaves `test` without an edge"),
        ({"test": 0.2}, {"split": {"fractions": {"train": 0.9, "test": 0.1}}}, "`source` fills `test` already"),
    ],
)
def test_faults_in_the_spec(tmp_path, holdout, keys, message):
    with pytest.raises(etl.EtlError, match=message):
        etl.build(spec_of(write_edges(tmp_path / "e", random_edges(30, 60)), tmp_path / "out", holdout) | keys)


@pytest.mark.slow
def test_workers_a_bucket_and_a_stream_give_the_same_pairs(tmp_path, client, s3_endpoint):
    from tests.servers import fresh_root

    root, spec = (
        fresh_root("s3", s3_endpoint),
        spec_of(write_edges(tmp_path / "e", random_edges(300, 900)), tmp_path / "a"),
    )
    etl.build(spec)
    etl.build(spec | {"output": root.uri, "storage_options": root.options}, client=client)
    etl.build(spec | {"output": str(tmp_path / "b")}, stream=True)
    local, remote = etl.Dataset(tmp_path / "a"), etl.Dataset(root.uri, storage_options=root.options)
    assert local.manifest.segments[0].shards == remote.manifest.segments[0].shards
    for label in (0, 1):
        assert pairs_of(etl.Dataset(tmp_path / "b"), label) == pairs_of(local, label)


@pytest.mark.slow
def test_the_example_predicts_coras_links(tmp_path, real_data, monkeypatch, capsys):
    cites = real_data / "graphs/cora/cora.cites"
    options = "--holdout 0.1 --trainer gensim --length 20 --dimensions 32 --window 5".split()  # noqa: SIM905
    monkeypatch.setattr(sys, "argv", ["node2vec.py", str(cites), str(tmp_path / "cora.parquet"), *options])
    runpy.run_path(str(ROOT / "docs/examples/node2vec.py"), run_name="__main__")
    data, whole = etl.Dataset(tmp_path / "cora.walks"), set(map(frozenset, nx.read_edgelist(cites).edges))
    held = pairs_of(data, 1, ["test"])
    assert steps_of(data) == whole - held
    assert whole.isdisjoint(pairs_of(data, 0, ["test"]))

    vectors = np.array(pq.read_table(tmp_path / "cora.parquet")["embedding"].to_pylist())
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    batch = next(iter(data.batches("test", batch_size=10_000)))
    auc = roc_auc_score(batch["label"], vectors[batch["pair"]].prod(axis=1).sum(axis=1))
    printed = re.search(rf"AUC (\S+) on {len(held)} held-out edges", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(auc, abs=1e-3)
    assert auc > 0.8
