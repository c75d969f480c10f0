"""Sources at `hf://`, against a stand-in for the Hub."""

import io
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem

import etl
from tests.hub import TOKEN, serving_hub
from tests.inline import build_inline
from tests.sources.test_zip import AUDIO, clip
from tests.tables import ROW, stored

pytestmark = pytest.mark.slow
REPO = "hf://datasets/me/rows"


@pytest.fixture
def hub():
    with serving_hub() as hub:
        yield hub


def parquet(rows, **columns):
    pq.write_table(pa.table({"row": list(rows), **columns}), sink := io.BytesIO())
    return sink.getvalue()


def spec(tmp_path, source, features=ROW, **keys):
    return {"source": source, "output": str(tmp_path / "out"), "features": features, **keys}


def built(tmp_path, source, **keys):
    return etl.Dataset(build_inline(spec(tmp_path, source, **keys)).uri)


def rows_of(data):
    return {split: stored(data, split, by="row")["row"].to_pylist() for split in data.splits}


@pytest.mark.parametrize("path", ["", "/data/", "/data/*.parquet", "@main/**/part *", "@refs/convert/parquet/data"])
def test_the_rows_are_those_that_the_library_reads(hub, tmp_path, path):
    files = {f"data/part {n}.parquet": parquet(range(10 * n, 10 * n + 10)) for n in range(4)}
    others = {"README.md": b"# Rows", ".gitattributes": b"*", "dataset_infos.json": b"{}", "rows.py": b"pass"}
    commit = hub.repository().push(files | others, "refs/convert/parquet" if "convert" in path else "main")
    data = built(tmp_path, hub.block(REPO + path))
    library = HfFileSystem(endpoint=hub.endpoint, token=False, skip_instance_cache=True)
    expected = pq.read_table(f"datasets/me/rows@{commit}/data", filesystem=library)["row"].to_pylist()
    assert rows_of(data) == {"train": sorted(expected)}
    assert len(expected) == 40
    assert list(data.manifest.snapshots["source"]["commits"].values()) == [commit]


def test_a_later_build_fetches_only_new_and_changed_files(hub, tmp_path):
    source, repository = hub.block(f"{REPO}/data"), hub.repository()
    repository.push({"data/a.parquet": parquet([1])})
    built(tmp_path, source)
    steps = [({"README.md": b"new"}, [1]), ({"data/b.parquet": parquet([2])}, [1, 2])]
    for files, rows in [*steps, ({"data/b.parquet": parquet([3])}, [1, 3])]:
        repository.push(files)
        hub.requests.clear()
        assert rows_of(built(tmp_path, source)) == {"train": rows}
        assert hub.fetched() == files.keys() - {"README.md"}


def test_the_source_and_its_tables_are_read_at_one_commit_while_others_are_pushed(hub, tmp_path):
    repository = hub.repository()

    def push():
        number = len(repository.commits)
        repository.push({"a.parquet": parquet([0], a=[number]), "b.parquet": parquet([0], b=[number])})

    push()
    hub.after_lookup = push
    features = {name: {"type": "copy", "column": name} for name in "ab"}
    joins = {"tables": {"t": hub.block(f"{REPO}@main/b.parquet")}, "join": [{"table": "t", "key": "row"}]}
    data = built(tmp_path, hub.block(f"{REPO}/a.parquet"), features=features, **joins)
    [row] = stored(data).to_pylist()
    commits = {commit for read in data.manifest.snapshots.values() for commit in read["commits"].values()}
    assert row["a"] == row["b"] < len(repository.commits) - 1
    assert commits == {list(repository.commits)[row["a"]]}


CARD = {
    "configs": [
        {"config_name": "x", "data_files": [{"split": "train", "path": "a*"}, {"split": "test", "path": ["b**"]}]}
    ]
}


@pytest.mark.parametrize(
    ("names", "card", "splits"),
    [
        (["data/train-00000-of-00001", "data/test-00000-of-00001"], {}, ["train", "test"]),
        (["dev-kit/train-00000-of-00001", "dev-kit/unsupervised-00000-of-00001"], {}, ["train", "unsupervised"]),
        (["Train/0000", "val/0000", "my_test"], {}, ["train", "validation", "test"]),
        (["a", "b"], CARD, ["train", "test"]),
        (["en-00000-of-00001", "de-00000-of-00001", "contest"], {}, ["train"] * 3),
    ],
)
def test_the_splits_of_a_repository_stay_apart(hub, tmp_path, names, card, splits):
    hub.repository(card=card).push({f"{name}.parquet": parquet([row]) for row, name in enumerate(names)})
    expected = {split: [row for row, other in enumerate(splits) if other == split] for split in splits}
    assert rows_of(built(tmp_path, hub.block(REPO))) == expected


def test_splits_and_subsets_that_cannot_be_told_apart_are_refused_unless_listed(hub, tmp_path):
    hub.repository().push({"rows.parquet": parquet([0]), "test.parquet": parquet([1])})
    with pytest.raises(etl.InputError, match=r"rows.parquet \(no split\), test.parquet \(test\)"):
        built(tmp_path, hub.block(REPO))
    assert rows_of(built(tmp_path, hub.block([f"{REPO}/rows.parquet", f"{REPO}/test.parquet"]))) == {"train": [0, 1]}
    card = {"configs": [{"config_name": name, "data_dir": name} for name in ("cola", "mnli")]}
    hub.repository("me/glue", card=card).push({"cola/train.parquet": parquet([0]), "mnli/train.parquet": parquet([1])})
    with pytest.raises(etl.InputError, match="several subsets, `cola`, `mnli`"):
        built(tmp_path, hub.block("hf://datasets/me/glue"))


@pytest.mark.parametrize(
    ("access", "path", "message"),
    [
        ("gated", REPO, "me/rows: this dataset is gated. Accept its terms"),
        ("private", REPO, "me/rows: the Hub has no such dataset, or it is private"),
        ("public", "hf://datasets/me/other", "me/other: the Hub has no such dataset"),
        ("public", "hf://me/rows", "A dataset is at `hf://datasets/me/rows`"),
        ("public", "hf://datasets/rows", "addresses are like `hf://datasets/OWNER/NAME"),
        ("public", f"{REPO}@v2/data", "no branch, tag or commit `v2`"),
        ("public", f"{REPO}/date", "me/rows/date: no such file or folder"),
        ("public", f"{REPO}/date/*.csv", "no file matches"),
    ],
)
def test_what_cannot_be_reached_is_named(hub, tmp_path, access, path, message):
    hub.repository(access=access).push({"data/a.parquet": parquet([1])})
    with pytest.raises(etl.InputError, match=message):
        etl.plan(spec(tmp_path, hub.block(path)))


def test_workers_read_a_gated_dataset_with_a_token_that_is_stored_nowhere(hub, tmp_path, client):
    hub.repository(access="gated").push({f"{n}.parquet": parquet([n]) for n in range(2)})
    data = etl.Dataset(etl.build(spec(tmp_path, hub.block(REPO, TOKEN)), client=client).uri)
    assert rows_of(data) == {"train": [0, 1]}
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


def test_clips_that_rows_name_are_followed_through_commits_and_archives(hub, tmp_path):
    def push(length):
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as opened:
            opened.writestr("b.wav", clip(2 * length))
        return hub.repository().push({"a.wav": clip(length), "more.zip": archive.getvalue()})

    hub.repository().push({"rows.csv": b"row,audio\n0,a.wav\n1,more.zip/b.wav\n"})
    for length in (1600, 3200):
        commit = push(length)
        hub.requests.clear()
        described = spec(tmp_path, hub.block(f"{REPO}/rows.csv"), ROW | AUDIO)
        [batch] = etl.Dataset(build_inline(described).uri).batches(batch_size=2)
        assert sorted(batch["audio_length"].tolist()) == [length, 2 * length]
        assert {revision for action, revision, _ in hub.requests if action == "resolve"} == {commit}
        assert not build_inline(described).built


def test_init_writes_a_spec_that_builds(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    files = {f"data/{name}-00000-of-00001.parquet": name for name in ("train", "test", "unsupervised")}
    hub.repository(access="private").push(
        {name: parquet(range(30), x=[n % 7 / 2 for n in range(30)]) for name in files}
    )
    assert etl.init(f"{REPO}/data/", tmp_path / "spec.yaml").sampled_rows == 30
    data = etl.Dataset(build_inline(tmp_path / "spec.yaml").uri)
    assert len(stored(data, "test")) == len(stored(data, "unsupervised")) == 30
    assert not any(TOKEN.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
