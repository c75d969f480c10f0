"""A version appears whole or not at all, and bad input leaves everything as it was."""

import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pytest

import etl
from etl.pipeline.cluster.dask_executor import DaskExecutor
from etl.progress import Progress
from etl.report.inspect.verify import verify
from tests.paused import PausedBuild
from tests.tables import ROW, build, build_cramped, rejected, shard_bytes, snapshot, spec_for, stored, write

FEATURES = ROW | {"c": {"type": "category", "column": "row"}}


def staged(spec):
    """A build that has only its commit left."""
    return PausedBuild(spec, 4)


def test_an_unchanged_source_writes_nothing_and_a_changed_one_makes_a_new_version(tmp_path):
    first = build(tmp_path, FEATURES, {"row": [1, 2]})
    before = snapshot(tmp_path)
    assert not etl.build(spec_for(tmp_path, FEATURES)).built
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "out" / "_staging").exists()

    write(tmp_path / "raw" / "more.parquet", {"row": [0]})
    result = etl.build(spec_for(tmp_path, FEATURES))
    assert (result.built, result.version, result.splits["train"].rows) == (True, 2, 3)
    assert "`vocabulary_version=1`" in result.notes[0]
    old = etl.Dataset(first.uri, version=1)
    assert (old.rows("train"), old.vocabulary("c"), verify(old).ok) == (2, [None, None, None, 1, 2], True)
    assert etl.build(spec_for(tmp_path, FEATURES, seed=1)).version == 3


def test_a_copied_folder_is_a_working_dataset(tmp_path):
    expected = stored(build(tmp_path / "first", FEATURES, {"row": [5, 6]}))
    shutil.copytree(tmp_path / "first" / "out", tmp_path / "copy")
    shutil.rmtree(tmp_path / "first")
    data = etl.Dataset(tmp_path / "copy")
    assert verify(data).ok
    assert stored(data).equals(expected)
    assert data.transform({"row": 6})["c"].tolist() == [4]


def test_building_again_restores_a_deleted_shard(tmp_path):
    data = build(tmp_path, FEATURES, {"row": [1, 2]})
    Path(data.shards("train")[0]).unlink()
    assert not verify(data).ok
    build(tmp_path, FEATURES)
    assert verify(data).ok


def test_nothing_is_visible_before_the_commit_and_the_leftovers_do_not_block_a_rerun(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    with staged(spec_for(tmp_path, FEATURES)):
        with pytest.raises(etl.InputError, match="no dataset here"):
            etl.Dataset(tmp_path / "out")
        assert build(tmp_path, FEATURES).rows("train") == 2


def test_of_two_racing_builds_the_loser_fails_unless_it_built_the_same(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    first, twin, other = (staged(spec_for(tmp_path, FEATURES, seed=seed)) for seed in (0, 0, 1))
    with first, twin:
        assert first.advance(1).version == twin.advance(1).version == 1
    with pytest.raises(etl.EtlError, match="another build published version 1"), other:
        other.advance(1)
    assert verify(etl.Dataset(tmp_path / "out")).ok


def test_a_file_replaced_during_the_build_is_noticed(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1, 2]})
    run = staged(spec_for(tmp_path, FEATURES))
    write(tmp_path / "raw" / "a", {"row": [1, 2, 3]})
    with pytest.raises(etl.InputError, match="raw/a: the file changed during the build"), run:
        run.advance(1)
    assert not (tmp_path / "out" / "manifests").exists()


@pytest.mark.slow
def test_a_worker_killed_during_each_stage_changes_no_byte(client, tmp_path):
    parts = [{"row": np.arange(600_000) + n * 600_000} for n in range(2)]
    expected = shard_bytes(build(tmp_path, ROW, *parts, shard_size="1MiB"))
    killed = []

    class Killer(Progress):
        def begin(self, step, total, unit):
            if step in ("prepare", "finish"):
                cluster.client.wait_for_workers(2)
                killed.append(min(cluster.client.run(os.getpid).values()))
                threading.Timer(0.05, os.kill, [killed[-1], signal.SIGKILL]).start()

    with DaskExecutor(workers=2, memory="2GiB") as cluster:
        etl.build(spec_for(tmp_path, ROW, output="again", shard_size="1MiB"), client=cluster.client, progress=Killer())
    assert len(set(killed)) == 2
    assert shard_bytes(etl.Dataset(tmp_path / "again")) == expected


def test_secrets_reach_no_stored_file(tmp_path):
    write(tmp_path / "raw" / "a", {"row": [1]})
    spec = spec_for(tmp_path, FEATURES, storage_options={"secret": "hunter2"})
    spec["source"]["storage_options"] = {"token": "hunter2"}
    etl.build(spec)
    assert not [path for path, file in snapshot(tmp_path / "out").items() if file and b"hunter2" in file[0]]
    manifest = json.loads((tmp_path / "out" / "manifests" / "00000001.json").read_text())
    assert manifest["spec"]["features"]["c"]["min_count"] == 1


def test_a_vocabulary_that_cannot_fit_is_refused_with_the_remedy(tmp_path):
    write(tmp_path / "raw" / "a", {"row": range(50_000)})
    before = snapshot(tmp_path)
    with pytest.raises(etl.BudgetError, match=r"`row` would have 50,000 values.*Raise `min_count` or set `max_size`"):
        build_cramped(spec_for(tmp_path, FEATURES), 2_000_000)
    assert snapshot(tmp_path) == before


def truncated(folder):
    path = write(folder / "raw" / "b.parquet", {"row": range(1000)})
    path.write_bytes(path.read_bytes()[:-100])


def damaged_page(folder):
    path = write(folder / "raw" / "b.parquet", {"row": range(1000)}, compression="none", write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)


def foreign_output(folder, name="notes.txt"):
    (folder / "out" / name).parent.mkdir(parents=True)
    (folder / "out" / name).write_text("mine")


def only(folder, columns=None):
    (folder / "raw" / "a.parquet").unlink()
    if columns is not None:
        write(folder / "raw" / "a.parquet", columns)


BAD_INPUTS = {
    "no such path": (lambda f: (f / "raw").rename(f / "Raw1"), "raw: no such file or folder. Did you mean `Raw1`?"),
    "no files": (only, "raw: the folder has no files"),
    "only markers": (lambda f: (f / "raw" / "a.parquet").rename(f / "raw" / "_SUCCESS"), "only markers such as _SUCC"),
    "no rows": (lambda f: only(f, {"row": pa.array([], pa.int64())}), "a.parquet: the file has no rows"),
    "truncated": (truncated, "b.parquet: the file is truncated"),
    "damaged page": (damaged_page, "b.parquet: the Parquet file is damaged"),
    "empty file": (lambda f: (f / "raw" / "b.parquet").touch(), "b.parquet: the file is empty"),
    "other file": (lambda f: (f / "raw" / "b.bin").write_text("something else"), "b.bin: not a Parquet file"),
    "broken link": (lambda f: (f / "raw" / "b").symlink_to("gone"), "raw/b: cannot be read: a link to nothing"),
    "unknown column": (lambda f: only(f, {"Row": [1]}), "the source has no column `row`. Did you mean `Row`?"),
    "repeated column": (lambda f: only(f, pa.table([[1], [2]], ["row", "row"])), "two columns are named `row`"),
    "type clash": (lambda f: write(f / "raw" / "b", {"row": ["x"]}), "raw/b: column `row` holds string, but int64 in"),
    "lossy widening": (lambda f: write(f / "raw" / "b", {"row": [0.5]}), "a.parquet: column `row` cannot be read as"),
    "delta table": (lambda f: write(f / "raw" / "_delta_log" / "0.json", {"x": [1]}), "no Delta Lake table here"),
    "foreign output": (foreign_output, "holds something other than a dataset (notes.txt)"),
    "foreign shards": (lambda f: foreign_output(f, "shards/train/0.arrow"), "holds something other than a dataset"),
    "output is a file": (lambda f: (f / "out").touch(), "out: this is a file"),
}


@pytest.mark.parametrize("case", BAD_INPUTS)
def test_bad_input_is_named_and_touches_nothing(tmp_path, case):
    spoil, message = BAD_INPUTS[case]
    write(tmp_path / "raw" / "a.parquet", {"row": [1, 2**60 + 1]})
    spoil(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(etl.InputError) as caught:
        etl.build(spec_for(tmp_path, FEATURES))
    assert message in str(caught.value)
    assert snapshot(tmp_path) == before


def test_a_failed_build_leaves_the_last_version_as_it_was(tmp_path):
    build(tmp_path, FEATURES, {"row": [1, 2]})
    damaged_page(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(etl.InputError, match="damaged"):
        build(tmp_path, FEATURES)
    assert snapshot(tmp_path) == before


def test_a_file_name_need_not_be_utf8(tmp_path):
    path = write(tmp_path / "raw" / "a", {"row": [1, None]})
    path.rename(path.with_name(os.fsdecode(b"caf\xe9")))
    data = build(tmp_path, {"y": {"type": "label", "column": "row"}})
    assert (data.rows(), [row["file"] for row in rejected(data)]) == (1, [f"{tmp_path}/raw/caf\\xe9"])


@pytest.mark.parametrize(
    ("options", "message"), [({"limit": 1.5}, "whole number"), ({"output": "memory://x"}, "share")]
)
def test_arguments_that_cannot_work_are_refused(tmp_path, options, message):
    write(tmp_path / "raw" / "a", {"row": [1]})
    with pytest.raises(etl.InputError, match=message):
        etl.build(spec_for(tmp_path, ROW), **options)


@pytest.mark.slow
def test_an_interrupted_build_leaves_no_version_and_no_process(tmp_path):
    write(tmp_path / "raw" / "a", {"row": np.arange(3_000_000)})
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, FEATURES)))
    command = [sys.executable, "-m", "etl", "build", tmp_path / "spec.yaml", "--workers", "1"]
    # A shell ignores Ctrl-C in its background jobs, and the tests may be one.
    heeding = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with psutil.Popen(
        command, stderr=subprocess.PIPE, text=True, start_new_session=True, preexec_fn=heeding
    ) as process:
        assert process.stderr.readline().startswith("prepare")
        workers = process.children(recursive=True)
        # Ctrl-C reaches the whole process group.
        os.killpg(process.pid, signal.SIGINT)
        said = process.stderr.read()
        assert (process.wait(), "Traceback" in said, said.endswith("Interrupted.\n")) == (1, False, True), said
    assert workers
    assert [left for left in psutil.wait_procs(workers, 20)[1] if left.status() != psutil.STATUS_ZOMBIE] == []
    # A unit that was finished in time stays, for the rerun.
    assert {path.name for path in (tmp_path / "out").glob("*")} <= {"_staging"}
    subprocess.run(command, check=True, capture_output=True)
    assert np.array_equal(stored(etl.Dataset(tmp_path / "out"), by="row")["row"], np.arange(3_000_000))
    assert not (tmp_path / "out" / "_staging").exists()
