"""An export is complete or absent, on every store, and takes nothing that is not its own."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.storage.store import Store
from tests.environments import ROOT
from tests.exports.samples import contents
from tests.servers import fresh_root
from tests.tables import build, snapshot

# Ends its process as the `count`-th call of a Store's method begins. Tasks run in that process too.
KILLED = """
import os, signal, sys
import etl, etl.pipeline.cluster.dask_executor
from etl.storage.store import Store
from tests.inline import PicklingExecutor

uri, destination, method, count = sys.argv[1:]
calls, real = [], getattr(Store, method)

def fatal(*arguments, **options):
    calls.append(1)
    if len(calls) == int(count):
        os.kill(os.getpid(), signal.SIGKILL)
    return real(*arguments, **options)

setattr(Store, method, fatal)
etl.pipeline.cluster.dask_executor.open_executor = lambda *_: PicklingExecutor()
etl.export(uri, destination, "parquet", file_size="8KB")
"""


def names_in(folder):
    return [path.name for path in folder.iterdir()]


def rows_only(files):
    return {path: content for path, content in files.items() if path.startswith(("train/", "validation/"))}


def test_every_store_gets_the_same_bytes_and_a_rerun_writes_nothing(client, speech, store_root, tmp_path):
    etl.export(speech, tmp_path / "here", "nemo", client=client)
    remote = {"destination_options": store_root.options, "client": client}
    result, store = etl.export(speech, store_root.uri, "nemo", **remote), store_root.store
    files = {path: store.read(path) for path in store.files()}
    assert files.keys() == contents(tmp_path / "here").keys()
    assert rows_only(files) == rows_only(contents(tmp_path / "here"))
    assert any("Copy or mount" in note for note in result.notes) == (store_root.kind != "local")
    before = store.ages()
    assert etl.export(speech, store_root.uri, "nemo", **remote) == result.model_copy(update={"written": False})
    with pytest.raises(etl.InputError, match="an export of other data or with other options"):
        etl.export(speech, store_root.uri, "parquet", **remote)
    assert store.ages() == before
    store.remove("validation/audio_0.tar")
    with pytest.raises(etl.InputError, match=r"`validation/audio_0\.tar` is missing"):
        etl.export(speech, store_root.uri, "nemo", **remote)


def test_a_damaged_shard_is_named_and_leaves_nothing(table, store_root, tmp_path):
    shutil.copytree(table.uri, tmp_path / "copy")
    shard = Path(etl.Dataset(tmp_path / "copy").shards("validation")[-1])
    content = bytearray(shard.read_bytes())
    content[len(content) // 2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(etl.DatasetError, match=f"{shard.name}: block . is damaged"):
        etl.export(tmp_path / "copy", f"{store_root.uri}/a/b", "parquet", destination_options=store_root.options)
    assert store_root.store.files() == []
    assert names_in(tmp_path) == ["copy"]


def test_a_store_that_fails_while_files_are_moved_leaves_an_empty_folder(table, tmp_path, monkeypatch):
    real = Store.adopt

    def adopt(store, other, path):
        if path.startswith("validation"):
            raise etl.StoreError("no space left")
        real(store, other, path)

    monkeypatch.setattr(Store, "adopt", adopt)
    with pytest.raises(etl.StoreError, match="no space left"):
        etl.export(table, tmp_path, "parquet")
    assert names_in(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(("method", "count"), [("write", 3), ("adopt", 2), ("remove_tree", 1)])
def test_a_killed_export_is_not_taken_for_complete_and_a_rerun_finishes_it(table, tmp_path, exists, method, count):
    folder = tmp_path / "exports" / "killed"
    (folder if exists else folder.parent).mkdir(parents=True)
    killed = subprocess.run([sys.executable, "-c", KILLED, table.uri, folder, method, str(count)], cwd=ROOT)
    assert killed.returncode == -signal.SIGKILL
    assert folder.exists() == exists
    assert (folder / "_export.json").exists() == (exists and method == "remove_tree")
    assert (folder / "train").exists() == (exists and method != "write")
    with pytest.raises(etl.InputError, match="of other data or with other options"):
        etl.export(table, folder, "webdataset")

    early = {path.stat().st_ino for path in folder.parent.rglob("train/part-00000.parquet")}
    etl.export(table, folder, "parquet", file_size="8KB")
    etl.export(table, tmp_path / "whole", "parquet", file_size="8KB")
    assert early == {(folder / "train/part-00000.parquet").stat().st_ino}
    assert contents(folder).keys() == contents(tmp_path / "whole").keys()
    assert rows_only(contents(folder)) == rows_only(contents(tmp_path / "whole"))
    assert names_in(folder.parent) == ["killed"]


def test_a_bucket_that_does_not_exist_is_named(table, s3_endpoint):
    options = fresh_root("s3", s3_endpoint).options
    with pytest.raises(etl.InputError, match=r"s3://misspelled/rows: .* bucket does not exist"):
        etl.export(table, "s3://misspelled/rows", "parquet", destination_options=options)


def test_a_place_that_holds_anything_else_is_left_alone(table, tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/part-00000.parquet").write_text("mine")
    before = snapshot(tmp_path), snapshot(table.uri)
    for place, message in [
        (tmp_path, "is not empty"),
        (tmp_path / "train/part-00000.parquet", "this is a file"),
        (tmp_path / "train/part-00000.parquet/a/b", "this is a file"),
        ("memory://rows", "Give a folder or a bucket"),
        (table.uri, "the dataset's own folder"),
        (f"{table.uri}/shards/more", "the dataset's own folder"),
    ]:
        with pytest.raises(etl.InputError, match=message):
            etl.export(table, place, "parquet")
    assert (snapshot(tmp_path), snapshot(table.uri)) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--to parqet", "Did you mean `parquet`?"),
        ("--to nemo", "there is no `audio` feature"),
        ("--to webdataset --spread", "--spread goes with `--to parquet`"),
        ("--to parquet --split valid", "Did you mean `validation`?"),
        ("--to parquet --file-size 256", "Write it with a unit"),
        ("--to parquet --world-size 0", "1 or more"),
        ("--to parquet --audio-format mp3", "neither `flac` nor `wav`"),
        ("--to parquet --version 2", "there is no version 2"),
    ],
)
def test_the_command_says_what_is_wrong(table, tmp_path, arguments, message):
    done = CliRunner().invoke(app, ["export", table.uri, str(tmp_path / "new"), *arguments.split()])
    assert (done.exit_code, message in done.stderr, names_in(tmp_path)) == (2, True, [])


def test_the_command_prints_rows_and_settings(client, speech, tmp_path):
    command = ["export", speech.uri, str(tmp_path / "a (1)"), "--to", "nemo", "--split", "train"]
    done = CliRunner().invoke(app, [*command, "--scheduler", client.scheduler.address], catch_exceptions=False)
    assert f"export: {speech.rows('train')} rows" in done.stderr
    assert (tmp_path / "a (1)/nemo.yaml").read_text() in done.stdout
    assert "Note: NeMo misreads `(` in a path" in done.stdout
    again = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert (again["written"], list(again["splits"])) == (False, ["train"])
    assert again["splits"]["train"]["rows"] == speech.rows("train")


def test_a_link_does_not_hide_that_the_destination_is_in_the_dataset(table, tmp_path):
    (tmp_path / "latest").symlink_to(table.uri)
    for uri, destination in [(tmp_path / "latest", f"{table.uri}/copy"), (table, tmp_path / "latest/copy")]:
        with pytest.raises(etl.InputError, match="within the dataset's own folder"):
            etl.export(uri, destination, "parquet")


def test_splits_that_would_be_lost_or_misread(tmp_path):
    split = {"column": "n", "values": {"train": 0, "train-2": 1, "_staging": 2}}
    data = build(tmp_path, {"n": {"type": "copy", "column": "n"}}, {"n": [0, 1, 2]}, split=split)
    with pytest.raises(etl.InputError, match="no split can have that name"):
        etl.export(data, tmp_path / "copy", "parquet")
    result = etl.export(data, tmp_path / "copy", "parquet", splits=["train", "train-2"])
    card = next(YAML(typ="safe").load_all((tmp_path / "copy/README.md").read_text()))
    listed = {own["split"]: own["path"] for own in card["configs"][0]["data_files"]}
    assert (listed, result.settings) == ({"train": "train/*.parquet", "train_2": "train-2/*.parquet"}, None)
