"""Graphs through the whole pipeline, and the example that trains on them."""

import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.features.walk import WalkEncoder
from etl.graph.adjacency import AdjacencyFile
from etl.graph.skipgram import SkipGram
from etl.pipeline.prepare import summaries
from etl.progress import LineProgress
from etl.report.inspect.verify import verify
from etl.steps import walk_rows
from etl.storage.arrays import to_arrow
from etl.storage.store import Store
from tests.environments import ROOT
from tests.graph.graphs import agreement, plain_graph, write_edges
from tests.graph.scoring import f1_scores
from tests.inline import build_inline

EXAMPLES = ROOT / "docs" / "examples"


def spec_of(path, output, **walks):
    source = {"path": str(path), "format": "edges", "walks": walks}
    return {"source": source, "output": str(output), "features": {"walk": {"type": "walk"}}}


def walks_of(data, split="train"):
    return np.concatenate([batch["walk"] for batch in data.batches(split, batch_size=4096, shuffle=False)])


def random_edges(nodes, count):
    random = np.random.default_rng(0)
    return [(f"n{a}", f"n{b}", round(random.random(), 2) + 0.1) for a, b in random.integers(nodes, size=(count, 2))]


def test_walks_names_and_frequencies(tmp_path, monkeypatch):
    monkeypatch.setattr(walk_rows, "_UNIT_BYTES", 64 << 10)
    edges, said = random_edges(30, 70), []
    spec = spec_of(
        write_edges(tmp_path / "e", edges), tmp_path / "out", length=9, per_node=1500, p=3, q=0.5, directed=True
    )
    spec["split"] = {"fractions": {"train": 0.9, "validation": 0.1}}
    result = etl.build(spec, progress=LineProgress(said.append))
    data, plain = etl.Dataset(tmp_path / "out"), plain_graph(edges, directed=True)
    names, train = data.vocabulary("walk"), walks_of(data)
    walks = np.concatenate([train, walks_of(data, "validation")])

    assert sorted(names) == sorted(plain)
    assert data.features["walk"].cardinalities == [len(names)]
    assert (walks.dtype, walks.shape[1], walks.min()) == (np.int64, 9, -1)
    assert np.bincount(walks[:, 0]).tolist() == [1500] * len(names)
    assert abs(np.corrcoef(train[:, 0], np.arange(len(train)))[0, 1]) < 0.02
    assert agreement(walks, names, plain, 3, 0.5) > 1e-4
    assert data.frequencies("walk").tolist() == np.bincount(train[train >= 0]).tolist()
    assert np.array_equal(data.transform([{"walk": walks[0].tolist()}])["walk"], walks[:1])
    assert verify(data).ok

    [forecast] = [number for number, line in enumerate(said) if line.startswith("The build will write")]
    assert f"{len(walks):,} walks, about {walks.size * 4 / 2**20:.1f} MiB" in said[forecast]
    assert said[forecast + 1].startswith("prepare")
    assert sum(size.size_bytes for size in result.splits.values()) == pytest.approx(walks.size * 4, rel=0.01)

    said.clear()
    assert not etl.build(spec, progress=LineProgress(said.append)).built
    assert said == []
    assert not (tmp_path / "out" / "_staging").exists()


def test_every_edge_record_is_accounted_for(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / "a.txt").write_text("# c\na b 1\nb a 2\nb c -1\nc c 1\nc d 0\n\nb d x\nb e 1\n")
    pq.write_table(pa.table({"a": ["e", None], "b": ["f", "f"], "weight": [1, 1]}), tmp_path / "in" / "b.parquet")
    spec = spec_of(tmp_path / "in", tmp_path / "out", per_node=2, self_loops="drop")
    result = etl.build(spec)
    assert result.accounts.model_dump(exclude={"matched", "unmatched"}) == {
        "read": 9,
        "kept": 3,
        "stored": 12,
        "filtered": {"duplicate edge, merged": 1, "self-loop": 1, "zero weight": 1},
        "rejected": {"missing node": 1, "negative weight": 1, "weight is not a number": 1},
        "counters": {"comment lines": 1, "dead ends": 2, "nodes": 6},
    }
    assert result.examples["negative weight"] == f"{tmp_path}/in/a.txt, line 4: '-1'"
    listed = pq.read_table(etl.Dataset(tmp_path / "out").rejected_files()).to_pylist()
    places = [(Path(row["file"]).name, row["unit"], row["row"]) for row in listed]
    assert places == [("a.txt", "line", 4), ("a.txt", "line", 8), ("b.parquet", "row", 1)]

    said = []
    with pytest.raises(etl.InputError, match="line 4: '-1'"):
        etl.build(spec | {"max_rejected": 0}, output=tmp_path / "strict", progress=LineProgress(said.append))
    assert not any(line.startswith("prepare") for line in said)
    assert not (tmp_path / "strict").exists()


@pytest.mark.slow
def test_shards_depend_on_the_graph_and_not_on_the_cluster_or_the_files(tmp_path, client, monkeypatch):
    edges = random_edges(3000, 9000)
    write_edges(tmp_path / "whole.txt", edges)
    (tmp_path / "parts").mkdir()
    write_edges(tmp_path / "parts" / "a", edges[:99:-1])
    pq.write_table(pa.table(list(zip(*edges[:100], strict=True)), ["b", "a", "weight"]), tmp_path / "parts" / "b")

    def built(source, output, seed=0, **cluster):
        etl.build(spec_of(tmp_path / source, tmp_path / output, p=0.25, q=4) | {"seed": seed}, **cluster)
        data = etl.Dataset(tmp_path / output)
        return [Path(shard).read_bytes() for shard in data.shards()], data.frequencies("walk").tolist()

    first = built("whole.txt", "a", client=client)
    assert built("whole.txt", "b", seed=1, client=client)[0] != first[0]
    monkeypatch.setattr(walk_rows, "_UNIT_BYTES", 1 << 20)
    assert built("parts", "c", workers=1, memory="520MiB") == first


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nodes_keep_their_ids_as_the_graph_changes(tmp_path, stream):
    """By name, every version has the walks and the held-out pairs of a fresh build."""
    edges, earlier = random_edges(40, 150), []

    def by_name(output):
        data = etl.Dataset(output)
        names = np.array([*data.vocabulary("walk"), None])
        pairs = np.concatenate([batch["pair"] for batch in data.batches("test", batch_size=99, shuffle=False)])
        counts = {name: count for name, count in zip(names, data.frequencies("walk"), strict=False) if count}
        return names[walks_of(data)].tolist(), names[pairs].tolist(), counts

    for night, tonight in enumerate([edges, [("a", "n3", 1), *edges], [edge for edge in edges if "n7" not in edge]]):
        spec = spec_of(write_edges(tmp_path / "e", tonight), tmp_path / "out", length=6, per_node=2, directed=True)
        spec["source"]["holdout"] = {"test": 0.1}
        result = build_inline(spec, stream=stream)
        build_inline(spec | {"output": str(tmp_path / f"fresh{night}")}, stream=stream)
        assert by_name(tmp_path / "out") == by_name(tmp_path / f"fresh{night}")
        names = list(etl.Dataset(tmp_path / "out").vocabulary("walk"))
        assert names[: len(earlier)] == earlier
        assert not any("afresh" in note for note in result.notes)
        earlier = names
    assert earlier[-1] == "a"
    build_inline(spec | {"update": "refit"})
    assert list(etl.Dataset(tmp_path / "out").vocabulary("walk")) == list(
        etl.Dataset(tmp_path / "fresh2").vocabulary("walk")
    )


@pytest.mark.slow
def test_a_sample_and_a_stream_hold_the_same_walks(tmp_path):
    spec, said = spec_of(write_edges(tmp_path / "e", random_edges(400, 900)), tmp_path / "all", length=100, q=2), []
    spec["source"]["walks"]["per_node"] = 80
    whole = etl.build(spec)
    sample = etl.build(spec, output=tmp_path / "few", limit=50, progress=LineProgress(said.append))
    stream = etl.build(spec, output=tmp_path / "stream", stream=True)
    walks = [sorted(map(bytes, walks_of(etl.Dataset(result.uri)))) for result in (whole, sample, stream)]
    assert (stream.accounts, walks[2]) == (whole.accounts, walks[0])
    assert stream.version > 1
    counts = [etl.Dataset(result.uri).frequencies("walk").tolist() for result in (whole, stream)]
    assert counts[0] == counts[1]
    assert len(set(walks[1]) & set(walks[0])) == sample.accounts.stored == 50
    assert any(line.startswith("The build will write 50 walks") for line in said)


def test_workers_share_only_the_store(store_root, client):
    Store(store_root.uri, store_root.options).write("in/ring.edgelist", b"a b\nb c\nc a\nc\n")
    spec = spec_of(f"{store_root.uri}/in", f"{store_root.uri}/out", length=4, per_node=1, directed=True)
    spec["source"] |= {"storage_options": store_root.options, "format": None}
    etl.build(spec | {"storage_options": store_root.options}, client=client)
    data = etl.Dataset(spec["output"], storage_options=store_root.options)
    assert sorted(walks_of(data).tolist()) == [[0, 1, 2, 0], [1, 2, 0, 1], [2, 0, 1, 2]]
    assert data.rejected == {"missing node": 1}
    assert not data.store.files("_staging")
    assert set(map(len, client.run(_held_copies).values())) == {0}


def _held_copies():
    from etl.graph import adjacency

    return list(adjacency._held)


def test_a_machine_fetches_one_copy_and_keeps_it_while_it_is_used(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    store = Store(f"memory://{tmp_path.name}")
    store.write("adjacency-a", np.arange(3).tobytes())
    store.write("adjacency-b", np.arange(3).tobytes())
    first, second = (AdjacencyFile(store, f"adjacency-{name}", 24, {"offsets": (0, 24)}) for name in "ab")

    def copies():
        return sorted(path.name for path in tmp_path.glob("*/adjacency-*"))

    first.mapped()
    store.remove("adjacency-a")
    assert first.mapped().offsets.tolist() == [0, 1, 2]
    (next(tmp_path.iterdir()) / "adjacency-of-a-killed-build").touch()
    second.mapped()
    assert copies() == ["adjacency-a", "adjacency-b"]
    second.release()
    assert copies() == ["adjacency-a"]
    first.release()
    assert copies() == []


@pytest.mark.slow
def test_a_graph_that_cannot_fit_is_refused_with_what_it_needs(tmp_path, client):
    spec = spec_of(
        write_edges(tmp_path / "e", [(0, n) for n in range(130_000)]), tmp_path / "out", per_node=1, length=5
    )
    with pytest.raises(etl.BudgetError, match=r"130,000 walks.*needs 8[45]\d MiB.*Raise --memory"):
        etl.build(spec, client=client, memory="641MiB")
    assert not (tmp_path / "out").exists()
    assert etl.build(spec, client=client, memory="670MiB").accounts.stored == 130_000


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"walks": {"lenght": 3}}, "unknown option `lenght` in `walks`. Did you mean `length`"),
        ({"walks": {"p": 0}}, "`p`"),
        ({"source_column": "a"}, "give both"),
        ({"weight_column": "w", "walks": {"weighted": False}}, "it would be ignored"),
        ({"path": {"train": "e", "test": "t.parquet"}}, "A graph has one source"),
        ({"path": "empty"}, "has no rows"),
        ({"path": "t.parquet", "format": "parquet"}, "Set `format: edges`"),
        ({"path": "w.parquet", "format": "parquet"}, "does not say what the ids in `walk` stand for"),
    ],
)
def test_faults_in_the_spec(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    Path("e").write_text("1 2\n")
    Path("empty").write_text("# nothing\n")
    pq.write_table(pa.table({"a": [1], "b": [2]}), "t.parquet")
    pq.write_table(pa.table({"walk": [[1, 2]]}), "w.parquet")
    with pytest.raises(etl.InputError, match=message):
        etl.build(spec_of("e", "out") | {"source": {"path": "e", "format": "edges", **source}})


@pytest.mark.parametrize("nodes", [1, 5, 300, 100_000])
@pytest.mark.parametrize("rows", [90, 20_000])
def test_visits_add_up_whether_they_are_dense_or_sparse(nodes, rows):
    encoder, random = WalkEncoder("walk", pa.schema([])), np.random.default_rng(0)
    walks = random.integers(-1, nodes, (rows, 4), np.int32)
    walks[random.random(walks.shape) < 0.3] = nodes // 2
    total = encoder.summarize(to_arrow(walks[:0]))
    for own in np.split(walks, [3, 3, 70, max(70, rows // 2)]):
        total = encoder.merge(total, encoder.summarize(to_arrow(own)))
        total = summaries.from_bytes(summaries.to_bytes({"walk": total}).to_pybytes())["walk"]
    assert encoder.count_ids(total, nodes).tolist() == np.bincount(walks[walks >= 0], minlength=nodes).tolist()


@pytest.mark.parametrize("first", [0, 1, 255, 256, 257, 511])
@pytest.mark.parametrize("second", [0, 1, 255, 256, 257])
def test_visits_carry_past_a_byte(first, second):
    encoder = WalkEncoder("walk", pa.schema([]))
    own = [encoder.summarize(to_arrow(np.full((count, 1), 2, np.int32))) for count in (first, second)]
    assert encoder.count_ids(encoder.merge(*own), 4).tolist() == [0, 0, first + second, 0]


def test_a_summary_of_listed_visits_alone_still_adds_up():
    encoder = WalkEncoder("walk", pa.schema([]))
    stored = {"nodes": np.array([0, 3], np.int32), "counts": np.array([700, 1])}
    assert encoder.count_ids(stored, 4).tolist() == [700, 0, 0, 1]
    new = encoder.summarize(to_arrow(np.array([[0, 1, -1]], np.int32)))
    assert encoder.count_ids(encoder.merge(stored, new), 4).tolist() == [701, 1, 0, 1]


def test_a_loader_resumes_with_the_same_pairs(tmp_path):
    torch = pytest.importorskip("torch")
    from etl.torch import Loader

    etl.build(spec_of(write_edges(tmp_path / "e", random_edges(20, 50)), tmp_path / "out", length=6))
    data = etl.Dataset(tmp_path / "out")
    first, second = (Loader(data, batch_size=32, transform=SkipGram(data.frequencies("walk"))) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    for ahead, resumed in zip(batches, second, strict=True):
        assert all(torch.equal(ahead[key], resumed[key]) for key in ("center", "context", "negatives"))


@pytest.fixture
def communities(tmp_path):
    """Four groups of 40 nodes with few edges between them. A node's name says nothing of its group."""
    random = np.random.default_rng(0)
    groups = random.permutation(160) % 4
    linked = np.triu(random.random((160, 160)) < np.where(groups[:, None] == groups, 0.2, 0.01), 1)
    write_edges(tmp_path / "edges.txt", [(f"n{a}", f"n{b}") for a, b in np.argwhere(linked)])
    write_edges(tmp_path / "labels.txt", [(f"n{node}", group) for node, group in enumerate(groups)])
    settings = "--length 20 --window 4 --dimensions 16 --epochs 3 --batch-size 32 --workers 1"
    return [str(tmp_path / "edges.txt"), str(tmp_path / "vectors.parquet"), *settings.split()]


def macro_f1(folder):
    return f1_scores(folder / "vectors.parquet", folder / "labels.txt", splits=1)[0][0]


@pytest.fixture
def run_example(communities, monkeypatch):
    def run(trainer):
        pytest.importorskip(trainer)
        monkeypatch.setattr(sys, "argv", ["node2vec.py", *communities, "--trainer", trainer])
        runpy.run_path(str(EXAMPLES / "node2vec.py"), run_name="__main__")

    build = etl.build
    monkeypatch.setattr(etl, "build", lambda spec, workers, **options: build(spec, **options))
    return run


@pytest.mark.slow
def test_the_example_learns_communities_with_torch(tmp_path, run_example):
    run_example("torch")
    assert macro_f1(tmp_path) > 0.9


@pytest.mark.slow
def test_gensim_draws_negatives_by_each_nodes_own_frequency(tmp_path, run_example, monkeypatch):
    models = []
    monkeypatch.setattr(
        pytest.importorskip("gensim").models.Word2Vec, "train", lambda own, *_, **__: models.append(own)
    )
    run_example("gensim")
    wanted = etl.Dataset(tmp_path / "vectors.walks").frequencies("walk") ** 0.75
    assert models[0].wv.index_to_key == list(range(160))
    assert np.diff(models[0].cum_table, prepend=0) / 2**31 == pytest.approx(wanted / wanted.sum(), rel=1e-4)


@pytest.mark.slow
def test_a_damaged_shard_ends_gensims_training_without_embeddings(tmp_path, run_example, monkeypatch):
    build = etl.build

    def build_and_damage(*arguments, **options):
        result = build(*arguments, **options)
        with Path(etl.Dataset(result.uri).shards()[0]).open("r+b") as shard:
            shard.seek(5000)
            shard.write(b"damage")
        return result

    monkeypatch.setattr(etl, "build", build_and_damage)
    with pytest.raises(etl.DatasetError):
        run_example("gensim")
    assert not (tmp_path / "vectors.parquet").exists()


@pytest.mark.slow
def test_the_sbatch_script_learns_them_with_gensim(tmp_path, communities):
    pytest.importorskip("gensim")
    slurm = {"SLURM_SUBMIT_DIR": str(EXAMPLES), "SLURM_MEM_PER_NODE": "8192", "PYTHON": sys.executable}
    command = ["bash", EXAMPLES / "node2vec.sbatch", *communities, "--trainer", "gensim"]
    done = subprocess.run(command, env=os.environ | slurm, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "gensim, epoch 3: step 50 of 50" in done.stdout
    assert macro_f1(tmp_path) > 0.9
