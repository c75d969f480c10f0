"""Every file that a spec names is read once, is skipped by a rule that `etl plan` shows, or stops the build."""

import gzip
import json
import os
import tarfile
from itertools import permutations

import pyarrow as pa
import pytest
from typer.testing import CliRunner

import etl
from etl.cli.main import app
from etl.storage.filesystems import open_filesystem
from tests.audio.sounds import encoded, noise, save, write_lines
from tests.inline import build_inline
from tests.servers import fresh_root
from tests.tables import ROW, spec_for, stored, write

AUDIO = {"audio": {"type": "audio", "column": "audio"}}


def text(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)


def librispeech(folder):
    save(folder / "1/2/1-2-0000.flac", noise(0.02))
    text(folder / "1/2/1-2.trans.txt", "1-2-0000 HELLO\n")
    text(folder / "SPEAKERS.TXT", "1 | F\n")


def ljspeech(folder):
    save(folder / "wavs/LJ001-0001.wav", noise(0.02))
    text(folder / "metadata.csv", "LJ001-0001|Hi there|Hi there\n")


def common_voice(folder):
    save(folder / "clips/voice_1.wav", noise(0.02))
    for name in ("validated", "other"):
        text(folder / f"{name}.tsv", "client_id\tpath\tsentence\nc\tvoice_1.wav\tHi\n")


def kaldi(folder):
    save(folder / "sound/k1.wav", noise(0.02))
    text(folder / "data/wav.scp", f"k1 {folder}/sound/k1.wav\n")
    text(folder / "data/text", "k1 hi\n")
    text(folder / "data/spk2utt", "s k1\n")


def webdataset(folder):
    save(folder / "w1.wav", noise(0.02))
    with tarfile.open(folder / "shard.tar", "w") as tar:
        tar.add(folder / "w1.wav", "w1.wav")
    (folder / "w1.wav").unlink()
    text(folder / "sizes.json", '{"shard.tar": 1}')


def clips(folder):
    save(folder / "c1.wav", noise(0.02))
    text(folder / "c1.txt", "hi\n")
    text(folder / "c1.json", "{}\n")


def manifest(folder):
    save(folder.parent.parent / "elsewhere/m1.wav", noise(0.02))
    write_lines(folder / "m.json", [{"audio": "../../elsewhere/m1.wav"}])


def parquet(folder):
    write(folder / "p.parquet", {"audio": [encoded(noise(0.02))]})


LAYOUTS = [librispeech, ljspeech, common_voice, kaldi, webdataset, clips, manifest, parquet]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_listed_are_those_used_and_those_skipped(tmp_path, layout):
    layout(tmp_path / "raw/a")
    for name in ("_SUCCESS", ".hidden/x", "README.md", "part.crc"):
        text(tmp_path / "raw" / name, "x")
    plan = etl.plan(spec_for(tmp_path, AUDIO))
    on_disk = sum(path.is_file() for path in (tmp_path / "raw").rglob("*"))
    assert plan.files_listed == on_disk == plan.files_used + sum(skipped.files for skipped in plan.skipped)
    assert build_inline(spec_for(tmp_path, AUDIO)).accounts.stored == 1


@pytest.mark.parametrize(("first", "second"), list(permutations(LAYOUTS, 2)))
def test_a_second_corpus_gives_rows_or_stops_the_build(tmp_path, first, second):
    first(tmp_path / "raw/a")
    second(tmp_path / "raw/b")
    paths = [str(tmp_path / "raw/a"), str(tmp_path / "raw/b")]
    for number, source in enumerate(["raw", paths, dict(zip(("train", "test"), paths, strict=True))]):
        try:
            accounts = build_inline(spec_for(tmp_path, AUDIO, source, f"out-{number}", max_rejected=0)).accounts
        except etl.InputError as error:
            assert "raw/" in str(error)  # noqa: PT017
        else:
            assert accounts.stored == 2


def test_a_chapter_that_lost_its_transcripts_is_named(tmp_path):
    librispeech(tmp_path / "raw")
    save(tmp_path / "raw/1/3/1-3-0000.flac", noise(0.02))
    with pytest.raises(etl.InputError, match=r"1-3-0000.flac: this gives no rows"):
        etl.plan(spec_for(tmp_path, AUDIO))


def test_a_table_about_the_clips_beside_it_is_skipped_and_shown(tmp_path):
    for number in range(2):
        save(tmp_path / f"raw/audio/{number}.wav", noise(0.02))
    text(tmp_path / "raw/meta/classes.csv", "file,class\n0.wav,dog\n1.wav,cat\n")
    (tmp_path / "spec.yaml").write_text(json.dumps(spec_for(tmp_path, AUDIO)))
    shown = CliRunner().invoke(app, ["plan", str(tmp_path / "spec.yaml")]).stdout
    assert f"skip 1 of 3 files: no part of the format clips ({tmp_path}/raw/meta/classes.csv)" in shown


def test_another_table_in_a_saved_dataset_is_named(tmp_path):
    (tmp_path / "raw").mkdir()
    for name in ("data-0.arrow", "cache-1.arrow"):
        with pa.ipc.new_stream(str(tmp_path / "raw" / name), pa.schema({"row": pa.int64()})) as sink:
            sink.write(pa.table({"row": [1]}))
    text(tmp_path / "raw/state.json", '{"_data_files": [{"filename": "data-0.arrow"}]}')
    assert [skipped.files for skipped in etl.plan(spec_for(tmp_path, ROW)).skipped] == [2]
    write(tmp_path / "raw/more.parquet", {"row": [2]})
    with pytest.raises(etl.InputError, match=r"more.parquet: this gives no rows"):
        etl.plan(spec_for(tmp_path, ROW) | {"source": {"path": str(tmp_path / "raw"), "format": "arrow"}})


@pytest.mark.parametrize("link", ["folder", "file", "hard"])
def test_a_file_is_read_once_under_its_real_name(tmp_path, link):
    for day in (1, 2):
        write(tmp_path / f"raw/day{day}/p.parquet", {"row": range(100 * day, 100 * day + 100)})
    split = {"fractions": {"train": 0.5, "test": 0.5}}
    plain = etl.Dataset(build_inline(spec_for(tmp_path, ROW, output="plain", split=split)).uri)
    if link == "folder":
        (tmp_path / "raw/current").symlink_to("day2")
    elif link == "file":
        (tmp_path / "raw/a.parquet").symlink_to("day2/p.parquet")
    else:
        os.link(tmp_path / "raw/day2/p.parquet", tmp_path / "raw/latest.parquet")
    spec = spec_for(tmp_path, ROW, split=split)
    assert [(skipped.rule[:6], skipped.files) for skipped in etl.plan(spec).skipped] == [("a link", 1)]
    assert stored(etl.Dataset(build_inline(spec).uri), "test") == stored(plain, "test")


def test_one_file_in_two_splits_through_a_link_is_refused(tmp_path):
    write(tmp_path / "day/p.parquet", {"row": [1]})
    (tmp_path / "latest").symlink_to("day")
    with pytest.raises(etl.InputError, match="are one file, through a link"):
        etl.plan(spec_for(tmp_path, ROW, {"train": str(tmp_path / "day"), "test": str(tmp_path / "latest")}))


def test_equal_content_that_is_stored_once_keeps_its_partitions_and_transcripts(tmp_path):
    blob = write(tmp_path / "blob", {"row": [1]})
    for day in (1, 2):
        (tmp_path / f"raw/day={day}").mkdir(parents=True)
        (tmp_path / f"raw/day={day}/p").symlink_to(blob)
    assert build_inline(spec_for(tmp_path, ROW)).accounts.stored == 2

    text(tmp_path / "yes", "yes\n")
    for number in range(2):
        save(tmp_path / f"clips/{number}.wav", noise(0.02, number))
        (tmp_path / f"clips/{number}.txt").symlink_to(tmp_path / "yes")
    data = etl.Dataset(build_inline(spec_for(tmp_path, {"t": {"type": "copy", "column": "text"}}, "clips", "o")).uri)
    assert stored(data)["t"].to_pylist() == ["yes", "yes"]


@pytest.mark.parametrize(
    ("log", "name"),
    [
        ("_delta_log/0.json", "Delta Lake"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
    ],
)
def test_the_files_of_a_lakehouse_table_are_never_read_loose(tmp_path, log, name):
    write(tmp_path / "lake/t/data/day=1/p.parquet", {"row": [1]})
    text(tmp_path / "lake/t" / log, "{}")
    (tmp_path / "link").symlink_to(tmp_path / "lake/t/data/day=1")
    for source in ("lake", "lake/t", "lake/**/*.parquet", "lake/t/data/day=1", "lake/t/data/day=1/p.parquet", "link"):
        spec = spec_for(tmp_path, ROW, source)
        spec["source"] |= {"format": "parquet"} if source == "lake/t" else {}
        with pytest.raises(etl.InputError, match=f"lake/t: this is a {name} table"):
            etl.plan(spec)


def test_nor_are_they_in_a_bucket(tmp_path, s3_endpoint):
    root = fresh_root("s3", s3_endpoint)
    root.store.write("t/day=1/p.parquet", write(tmp_path / "p", {"row": [1]}).read_bytes())
    spec = spec_for(tmp_path, ROW) | {"source": {"path": f"{root.uri}/t/*/*.parquet", "storage_options": root.options}}
    assert etl.plan(spec).files_to_read == 1
    root.store.write("t/_delta_log/0.json", b"{}")
    with pytest.raises(etl.InputError, match="Delta Lake"):
        etl.plan(spec)


def test_an_object_with_content_encoding_gzip_gives_all_its_rows(tmp_path, s3_endpoint):
    root = fresh_root("s3", s3_endpoint)
    filesystem, path = open_filesystem(f"{root.uri}/rows.jsonl", root.options)
    lines = "".join(json.dumps({"row": row}) + "\n" for row in range(2000))
    filesystem.pipe_file(path, gzip.compress(lines.encode()), ContentEncoding="gzip")
    spec = spec_for(tmp_path, ROW) | {"source": {"path": root.uri, "storage_options": root.options}}
    assert stored(etl.Dataset(build_inline(spec).uri), by="row")["row"].to_pylist() == list(range(2000))


def test_backups_and_unfinished_downloads_add_no_rows(tmp_path):
    for name in ("a.csv", "a.csv~", "a.csv.bak", "b.csv.part", "MD5SUMS", "a.csv:Zone.Identifier"):
        text(tmp_path / "raw" / name, "row\n1\n2\n")
    assert build_inline(spec_for(tmp_path, ROW)).accounts.read == 2
    (tmp_path / "raw/a.csv.gz").write_bytes(gzip.compress(b"row\n1\n2\n"))
    with pytest.raises(etl.InputError, match="would be read twice"):
        etl.plan(spec_for(tmp_path, ROW))


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_an_empty_source_is_called_empty(tmp_path, name):
    (tmp_path / name).touch()
    features = {"id": {"type": "copy", "column": "id"}}
    with pytest.raises(etl.InputError, match=f"{name}: the file has no rows"):
        etl.build({"source": str(tmp_path / name), "output": str(tmp_path / "out"), "features": features})
