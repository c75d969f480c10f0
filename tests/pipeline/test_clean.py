import json
import os
import re
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.report.inspect.verify import verify
from etl.storage import heartbeat, running
from etl.storage.store import Store
from tests.inline import build_inline
from tests.paused import PausedBuild
from tests.tables import ROW, build, snapshot, spec_for, write

FEATURES = ROW | {"c": {"type": "category", "column": "row"}}


@pytest.fixture(autouse=True)
def quick_beats(monkeypatch):
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 0.05)
    monkeypatch.setattr(running, "WATCH_S", 1.5)


@pytest.fixture
def out(tmp_path):
    """Four versions. The first segment is in all of them, and the second is rebuilt in each."""
    build(tmp_path, FEATURES, {"row": [0]})
    for night in range(1, 4):
        write(tmp_path / "raw" / "latest", {"row": range(1, night + 1)})
        build(tmp_path, FEATURES)
    return tmp_path / "out"


def age(folder, days=8):
    for path in folder.rglob("*"):
        os.utime(path, (time.time() - days * 86_400,) * 2)


def files(folder):
    return {path: content[0] for path, content in snapshot(folder).items() if content}


def test_old_versions_go_and_nothing_that_is_needed_or_not_ours(out):
    mine = [
        "notes.txt",
        "shards/train/mine.arrow",
        "shards/train/copy-0123456789abcdef.arrow",
        "_staging/mine/a",
        "manifests/old.json",
    ]
    for name in mine:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text("mine")
    assert etl.clean(out, keep=1).files == 0
    age(out)
    before = files(out)
    command = [sys.executable, "-m", "etl", "clean", out, "--keep", "2", "--dry-run", "--json"]
    forecast = json.loads(subprocess.check_output(command))
    assert files(out) == before
    result = etl.clean(out, keep=2)
    assert (result.versions_removed, result.versions_kept) == ((1, 2), (3, 4))
    assert forecast["files"] == result.files == len(before) - len(files(out))
    assert all((out / name).exists() for name in mine)
    assert all(verify(etl.Dataset(out, version)).ok for version in (3, 4))
    assert len(list(out.glob("shards/train/000-*"))) == 3
    assert etl.clean(out, keep=2).files == 0


def test_a_version_stays_for_the_grace_period_after_it_was_replaced(out):
    age(out)
    os.utime(out / "manifests" / "00000004.json")
    assert etl.clean(out, keep=1).versions_kept == (3, 4)


def test_a_running_build_is_left_alone_and_a_killed_ones_staging_goes(tmp_path, out):
    write(tmp_path / "raw" / "new", {"row": [9]})
    with PausedBuild(spec_for(tmp_path, FEATURES), 4) as run:
        age(out)
        result = etl.clean(out, keep=1, grace=0)
        assert (result.files, "A build is running" in result.notes[0]) == (0, True)
        shutil.copytree(out, tmp_path / "killed", ignore=shutil.ignore_patterns(".draft-*"))
        assert run.advance(1).version == 5
    assert verify(etl.Dataset(out)).ok
    assert etl.clean(tmp_path / "killed", keep=9).staging_removed == 0
    assert etl.clean(tmp_path / "killed", keep=9, grace="0s").staging_removed == 1
    assert not (tmp_path / "killed" / "_staging").exists()


def test_what_is_no_dataset_or_is_damaged_is_refused(out, tmp_path):
    before = files(tmp_path)
    for arguments, message in [
        ({"keep": 0}, "--keep"),
        ({"grace": "soon"}, "--grace"),
        ({"uri": tmp_path / "raw"}, "no dataset"),
    ]:
        with pytest.raises(etl.InputError, match=message):
            etl.clean(**{"uri": out, "grace": 0} | arguments)
    (out / "manifests" / "00000004.json").write_text("{")
    with pytest.raises(etl.DatasetError):
        etl.clean(out, keep=1, grace=0)
    assert files(tmp_path).keys() == before.keys()


def test_versions_stay_for_a_week_and_a_dead_build_for_a_day(out):
    (staged := out / "_staging" / "0123456789abcdef" / "runs" / "a").parent.mkdir(parents=True)
    staged.write_text("rows")
    age(out, days=6)
    result = etl.clean(out, keep=1)
    assert (result.versions_removed, result.staging_removed) == ((), 1)
    age(out, days=7.1)
    assert etl.clean(out, keep=1).versions_removed == (1, 2, 3)


def test_a_pinned_version_stays_whole_until_its_last_pin_goes(out):
    def run(*arguments):
        return CliRunner().invoke(app, [arguments[0], str(out), *arguments[1:]])

    assert "Pinned version 2" in run("pin", "--version", "2", "--name", "paper").output
    assert etl.pin(out, 1, name="live").pins == {"live": 1, "paper": 2}
    assert etl.pin(out, 2, name="live").removed == {"live": 1}
    result = etl.clean(out, keep=1, grace=0)
    assert (result.versions_kept, "version 2" in result.notes[0]) == ((2, 4), True)
    assert verify(etl.Dataset(out, 2)).ok
    assert etl.Dataset(out, 2).vocabulary("c")[3:] == [0, 1]

    for arguments, message in [
        (("pin", "--version", "1"), "no version 1"),
        (("pin", "--name", "../up"), "--name"),
        (("unpin",), "say which pin"),
        (("unpin", "--name", "papr"), "paper: 2"),
    ]:
        refused = run(*arguments)
        assert (refused.exit_code, message in refused.output) == (2, True)
    assert etl.unpin(out, name="live").pins == {"paper": 2}
    assert etl.clean(out, keep=1, grace=0).files == 0
    assert "No version is pinned now" in run("unpin").output
    assert etl.clean(out, keep=1, grace=0).versions_kept == (4,)
    assert etl.pin(out).pins == {"version-4": 4}


def test_a_version_that_is_pinned_during_a_clean_up_stays(out, monkeypatch):
    remove_all = Store.remove_all

    def pin_first(store, paths):
        etl.pin(out, 2)
        remove_all(store, paths)

    monkeypatch.setattr(Store, "remove_all", pin_first)
    assert etl.clean(out, keep=1, grace=0).versions_kept == (2, 4)
    assert verify(etl.Dataset(out, 2)).ok


@pytest.mark.slow
@pytest.mark.parametrize(
    ("split", "kinds"),
    [
        ({"stratify": "c"}, {"fitted/rows", "fitted/exceptions", "fitted/departed"}),
        ({"time": "at"}, {"fitted/times", "inputs/expired", "inputs/joins", "inputs/keys"}),
    ],
)
def test_what_stays_is_what_the_kept_version_names(tmp_path, split, kinds):
    def night(day):
        """Adds a file, and takes two rows from the one before."""
        for number, count in ((max(day - 1, 0), 38), (day, 40)):
            rows = np.arange(count) + 40 * number
            write(tmp_path / "raw" / f"{number}", {"row": rows, "c": rows % 3, "at": rows})
        return build_inline(spec)

    write(tmp_path / "prices" / "all", {"row": range(999), "price": range(999)})
    keys = {"tables": {"prices": str(tmp_path / "prices")}, "join": [{"table": "prices", "key": "row"}]}
    spec = spec_for(tmp_path, FEATURES | {"price": {"type": "copy", "column": "price"}}, retain="100", **keys)
    spec["source"]["time"], spec["split"], out = (
        "at",
        split | {"fractions": {"train": 0.7, "test": 0.3}},
        tmp_path / "out",
    )
    for day in range(5):
        night(day)
    before = {str(path.relative_to(out)) for path in files(out)}
    etl.clean(out, keep=1, grace=0)
    left = {str(path.relative_to(out)) for path in files(out)}
    manifest = (out / "manifests/00000005.json").read_text()
    state = (out / json.loads(manifest)["fit"]["path"]).read_text()
    assert left == {"manifests/00000005.json", *re.findall(r'"path": "([a-z]+/[^"]+)"', manifest + state)}
    assert kinds <= {path.partition("-")[0] for path in before - left}
    assert not build_inline(spec).built


def test_one_copy_of_a_growing_vocabulary_stays(tmp_path):
    for night in range(4):
        write(tmp_path / "raw" / f"{night}", {"row": [night]})
        out = build_inline(spec_for(tmp_path, FEATURES)).uri
    etl.clean(out, keep=1, grace=0)
    assert len(list(tmp_path.glob("out/fitted/vocabulary-*"))) == 1
    write(tmp_path / "raw" / "4", {"row": [4]})
    assert build_inline(spec_for(tmp_path, FEATURES)).segments_kept == 4
    assert verify(etl.Dataset(out)).ok
