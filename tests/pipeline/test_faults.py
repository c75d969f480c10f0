"""Every operation on the store fails in turn. The last version stays whole, and a rerun gives the same bytes."""

import errno
import threading
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

import etl
from etl.features.copy import CopyEncoder
from etl.pipeline.finish import shards as shard_writing
from etl.pipeline.prepare import prepare
from etl.storage import claims, heartbeat, store
from etl.storage.draft import Draft
from etl.storage.filesystems import store_errors
from tests.inline import Bucket, build_inline
from tests.paused import PausedBuild
from tests.pipeline.nightly import Night
from tests.tables import shard_bytes, snapshot, write

ON_DISK = {
    store.Store: ["read", "size", "files", "remove", "remove_tree", "adopt", "sync_folders"],
    Draft: ["__init__", "publish", "link"],
}
IN_BUCKET = {Bucket: ["cat_file", "pipe_file", "put_file", "cp_file", "find", "info", "rm_file"]}


@pytest.fixture
def night(tmp_path, monkeypatch):
    monkeypatch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_rows=60))
    monkeypatch.setattr(heartbeat, "INTERVAL_S", 1000)
    return Night(tmp_path, files=2, rows=60)


class Saboteur:
    """Fails the operation with this number `after` it has had its effect, or it and all `onwards` before that."""

    def __init__(self, patch, operations, number, manner):
        self.struck, self._left, self._manner = False, count(number, -1), manner
        self._within = threading.local()
        for owner, names in operations.items():
            for name in names:
                patch.setattr(owner, name, self._wrapped(getattr(owner, name)))

    def _wrapped(self, operation):
        def call(*arguments, **options):
            if getattr(self._within, "another", False):
                return operation(*arguments, **options)
            left, self._within.another = next(self._left), True
            try:
                if left > 0 or (left < 0 and self._manner != "onwards"):
                    return operation(*arguments, **options)
                self.struck = True
                with store_errors("the store"):
                    if self._manner == "after":
                        operation(*arguments, **options)
                    raise OSError(errno.ENOSPC, "No space left on device")
            finally:
                self._within.another = False

        return call


@pytest.mark.slow
@pytest.mark.parametrize("manner", ["after", "onwards"])
@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_each_operation_fails_in_turn(night, place, manner):
    outcomes = set()
    for number in count():
        spec = night.fresh()
        spec["output"] = "bucket://" * (place == "bucket") + spec["output"]
        with pytest.MonkeyPatch.context() as patch:
            saboteur = Saboteur(patch, ON_DISK if place == "disk" else IN_BUCKET, number, manner)
            try:
                published = build_inline(spec).built
            except etl.StoreError as error:
                published = "No space left on device" not in str(error)
            except etl.EtlError as error:
                published = "another build published version 2" not in str(error)
        version = night.whole_version()
        assert version == 2 or not published, number
        outcomes.add((published, version))
        assert build_inline(spec).built == (version == 1)
        assert night.whole_version() == 2
        if not saboteur.struck:
            break
    print(f"{number} operations")
    assert number > 60
    assert {(False, 1), (True, 2)} <= outcomes


def broken_off(spec, stages, **options):
    """What a store that goes away after so many stages leaves."""
    PausedBuild(spec, stages, **options).fail(etl.StoreError("gone"))


def counted(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given, **named: calls.append(1) or original(*given, **named))
    return calls


@pytest.mark.parametrize(("stages", "units", "shards"), [(1, 2, 2), (2, 0, 2), (3, 0, 2), (4, 0, 0)])
def test_a_rerun_does_only_the_work_that_is_missing(night, monkeypatch, stages, units, shards):
    broken_off(night.fresh(), stages)
    read, written = counted(monkeypatch, prepare, "RecordReader"), counted(monkeypatch, shard_writing, "write_shard")
    build_inline(night.spec("out"))
    assert (len(read), len(written), night.whole_version()) == (units, shards, 2)
    assert not (night.folder / "out" / "_staging").exists()


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_staged_files_that_a_power_cut_has_holed_are_made_again(night, stages):
    broken_off(night.fresh(), stages)
    staged = [path for path in sorted((night.folder / "out" / "_staging").rglob("*")) if path.is_file()]
    for path in [path for path in staged if path.parent.name != "checkpoints"][::2]:
        path.write_bytes(bytes(path.stat().st_size))
    build_inline(night.spec("out"))
    assert night.whole_version() == 2


def test_a_rerun_reads_again_only_a_file_that_has_changed_since(night, monkeypatch):
    broken_off(night.fresh(), 4)
    write(night.folder / "raw" / "02", {"row": [1001], "c": [1], "y": [1], "items": [[1]]})
    read = counted(monkeypatch, prepare, "RecordReader")
    assert (build_inline(night.spec("out")).records_read, len(read)) <= (61, 2)
    again = build_inline(night.fresh("again"))
    assert shard_bytes(etl.Dataset(night.folder / "out")) == shard_bytes(etl.Dataset(again.uri))


def test_a_stream_that_died_goes_on_from_its_last_segment(night):
    whole = etl.Dataset(build_inline(night.spec("whole"), stream=True).uri)
    broken_off(night.spec("out"), 10, stream=True)
    before = snapshot(night.folder / "out" / "manifests")
    result = build_inline(night.spec("out"), stream=True)
    data = etl.Dataset(result.uri)
    assert (data.version, shard_bytes(data)) == (whole.version, shard_bytes(whole))
    assert result.records_read == sum(segment.accounts.read for segment in data.manifest.segments[2:])
    assert len(before) == 2
    assert data.manifest.build == etl.Dataset(result.uri, version=1).manifest.build


@pytest.mark.parametrize("checks", [{}, {"records": [10**6, None]}, {"rows": [10**6, None]}])
def test_a_twin_that_wins_or_fails_its_checks_leaves_the_other_build_its_files(night, checks):
    with PausedBuild(night.fresh(), 2) as slow:
        with pytest.raises(etl.CheckError) if checks else nullcontext():
            build_inline(night.spec("out") | {"checks": checks})
        assert slow.advance(20).version == 2
    assert night.whole_version() == 2
    assert not Path(night.folder, "out", "_staging").exists()


def test_a_build_that_seemed_dead_and_lost_its_staging_to_the_winner_says_so(night, monkeypatch):
    monkeypatch.setattr(claims, "is_beating_here", lambda beat: False)
    with PausedBuild(night.fresh(), 2) as slow:
        build_inline(night.spec("out"))
        with pytest.raises(etl.EtlError, match="another build published version 2"):
            slow.advance(2)
    assert night.whole_version() == 2
    assert not Path(night.folder, "out", "_staging").exists()
