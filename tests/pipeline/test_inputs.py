"""A later build notices new content behind an old size and time, and a source that has largely vanished."""

import json
import os
import shutil

import pytest
import xxhash
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.pipeline.plan import inputs
from tests.audio.sounds import corpus, noise, rows_of, same, save, spec_of, write_lines
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write


def pinned(path, rows):
    path.parent.mkdir(exist_ok=True)
    path.write_text("row\n" + "".join(f"{row}\n" for row in rows))
    os.utime(path, (1_700_000_000, 1_700_000_000))


def rows(result):
    return stored(etl.Dataset(result.uri), by="row")["row"].to_pylist()


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"limit": 10}], ids=str)
@pytest.mark.parametrize("folder", ["raw", "moved"])
def test_new_content_of_the_same_size_and_time_is_built(tmp_path, folder, options):
    pinned(tmp_path / "raw/a.csv", [1, 2])
    build_inline(spec_for(tmp_path, ROW), **options)
    pinned(tmp_path / folder / "a.csv", [1, 3])
    assert rows(build_inline(spec_for(tmp_path, ROW, folder), **options)) == [1, 3]


def test_a_copy_or_a_chmod_rebuilds_nothing_and_is_compared_only_until_the_next_version(tmp_path, monkeypatch):
    pinned(tmp_path / "raw/a.csv", [1, 2])
    build_inline(spec_for(tmp_path, ROW))
    (tmp_path / "raw/a.csv").chmod(0o444)
    assert not build_inline(spec_for(tmp_path, ROW)).built
    shutil.copytree(tmp_path / "raw", tmp_path / "copy")
    pinned(tmp_path / "copy/b.csv", [3])
    spec = spec_for(tmp_path, ROW, "copy")
    result = build_inline(spec)
    assert (result.segments_kept, result.records_read, rows(result)) == (1, 1, [1, 2, 3])
    with monkeypatch.context() as patch:
        patch.setattr(inputs, "open", None, raising=False)
        assert not build_inline(spec).built
    (tmp_path / "copy/a.csv").chmod(0o644)
    pinned(tmp_path / "copy/a.csv", [1, 4])
    assert rows(build_inline(spec)) == [1, 3, 4]


def test_a_clip_with_new_content_of_the_same_size_and_time_is_built(tmp_path):
    manifest, _ = corpus(tmp_path / "raw", [0.02])
    spec, clip = spec_of(manifest, tmp_path / "out"), tmp_path / "raw/clips/0.wav"
    build_inline(spec)
    before = clip.stat()
    samples = save(clip, noise(0.02, seed=5))
    os.utime(clip, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert same(rows_of(etl.Dataset(build_inline(spec).uri))[0]["audio"], samples)


def test_a_copied_manifest_gets_the_clips_beside_the_copy(tmp_path):
    manifest, _ = corpus(tmp_path / "raw", [0.02])
    build_inline(spec_of(manifest, tmp_path / "out"))
    shutil.copytree(tmp_path / "raw", tmp_path / "copy")
    samples = save(tmp_path / "copy/clips/0.wav", noise(0.02, seed=5))
    result = build_inline(spec_of(tmp_path / "copy" / manifest.name, tmp_path / "out"))
    assert same(rows_of(etl.Dataset(result.uri))[0]["audio"], samples)


def test_each_of_many_files_gets_its_own_checksum_and_one_that_is_gone_is_named(tmp_path):
    contents = {tmp_path / f"{number}.txt": b"x" * number for number in range(70)}
    for path, content in contents.items():
        path.write_bytes(content)
    ranges = [(str(path), 0, len(content)) for path, content in contents.items()]
    assert inputs._range_checksums(ranges) == list(map(xxhash.xxh3_64_hexdigest, contents.values()))
    (tmp_path / "40.txt").unlink()
    with pytest.raises(etl.InputError, match=r"40\.txt: cannot be read"):
        inputs._range_checksums(ranges)


def days(tmp_path, count):
    files = [write(tmp_path / f"raw/{day}.parquet", {"row": range(10 * day, 10 * day + 10)}) for day in range(count)]
    build_inline(spec_for(tmp_path, ROW))
    return files


def test_losing_over_half_the_rows_stops_a_build_until_it_is_allowed(tmp_path):
    files = days(tmp_path, 10)
    for file in files[:5]:
        file.unlink()
    assert build_inline(spec_for(tmp_path, ROW)).accounts.stored == 50
    for file in files[5:8]:
        file.unlink()
    for spec in (spec_for(tmp_path, ROW), spec_for(tmp_path, ROW, seed=1)):
        with pytest.raises(etl.InputError, match=r"from 50 records in version 2 to 20.*--allow-shrink"):
            build_inline(spec)
    assert etl.Dataset(tmp_path / "out").version == 2
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, ROW)))
    assert CliRunner().invoke(app, ["build", str(tmp_path / "spec.yaml"), "--allow-shrink"]).exit_code == 0
    assert etl.Dataset(tmp_path / "out").rows("train") == 20


def test_a_changed_filter_or_path_may_keep_few_rows(tmp_path):
    days(tmp_path, 10)
    assert build_inline(spec_for(tmp_path, ROW, filter="row < 30")).accounts.stored == 30
    assert build_inline(spec_for(tmp_path, ROW, "raw/0.parquet", filter="row < 30")).accounts.stored == 10


def test_rows_that_an_unchanged_filter_now_drops_count_as_lost(tmp_path):
    spec = spec_for(tmp_path, ROW, filter="row >= 0")
    write(tmp_path / "raw/a", {"row": range(10)})
    build_inline(spec)
    write(tmp_path / "raw/a", {"row": range(-8, 2)})
    with pytest.raises(etl.InputError, match="from 10 records in version 1 to 2"):
        build_inline(spec)


def test_an_offset_that_only_a_later_manifest_has_is_applied(tmp_path):
    manifest, [samples] = corpus(tmp_path / "raw", [0.2])
    spec = spec_of(tmp_path / "raw/*.json", tmp_path / "out")
    build_inline(spec)
    segment = {"audio_filepath": "clips/0.wav", "offset": 0.1, "duration": 0.05, "n": 1}
    write_lines(manifest.with_name("more.json"), [segment])
    found = rows_of(etl.Dataset(build_inline(spec).uri))
    assert (same(found[0]["audio"], samples), same(found[1]["audio"], samples[1600:2400])) == (True, True)
