"""Zip archives, which are read as the folders of their members."""

import io
import random
import wave
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import etl
from etl.sources.archives import member
from etl.sources.listing import list_files
from etl.sources.source_file import SourceFile
from etl.storage.store import Store
from tests.images.pictures import file_of, picture
from tests.inline import build_inline
from tests.tables import ROW, shard_bytes, spec_for, stored, write

AUDIO = {"audio": {"type": "audio", "column": "audio", "sample_rate": 16000}}
LITTER = {"__MACOSX/._a.csv": b"\0\5\26\7", "__MACOSX/._b.zip": b"\0\5", ".DS_Store": b"\0", "d/": b"", "README": b"Hi"}


def zipped(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(sink := io.BytesIO(), "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(sink.getvalue())
    return sink.getvalue()


def unzipped(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def csv(*rows):
    return ("row,word\n" + "".join(f"{row},w{row}\n" for row in rows)).encode()


def clip(length):
    with wave.open(sink := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((8000 * np.sin(np.arange(length) / 5)).astype("<i2").tobytes())
    return sink.getvalue()


def built(tmp_path, source, features=ROW, output="out"):
    return etl.Dataset(build_inline(spec_for(tmp_path, features, source, output)).uri)


def rows_of(data):
    return stored(data, by="row")["row"].to_pylist()


@pytest.mark.slow
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("kind", ["csv", "parquet", "clips", "manifest", "images"])
def test_an_archive_gives_the_shards_of_its_unpacked_folder(tmp_path, kind, method):
    clips = {f"{name}/{n}.wav": clip(800 + 100 * n) for n, name in enumerate(["yes", "no", "yes"])}
    files, features, inner = {
        "csv": ({"d/a.csv": csv(1, 2), "Köln.csv": csv(3)}, ROW, ""),
        "parquet": (
            {f"day={n}/0.parquet": write(tmp_path / "p", {"row": [n, 5]}).read_bytes() for n in (1, 2)},
            ROW | {"day": {"type": "copy", "column": "day"}},
            "",
        ),
        "clips": (clips, AUDIO | {"label": {"type": "label", "column": "folder"}}, ""),
        "images": (
            {f"{name}/{n}.png": file_of(picture(n)) for n, name in enumerate(["cat", "dog", "cat"])},
            {"image": {"type": "image", "column": "image", "size": 8}, "label": {"type": "label", "column": "label"}},
            "",
        ),
        "manifest": (clips | {"l/all.csv": b"row,audio\n1,../no/1.wav\n2,../yes/0.wav\n"}, ROW | AUDIO, "/l/all.csv"),
    }[kind]
    zipped(tmp_path / "raw.zip", files | LITTER, method)
    unzipped(tmp_path / "raw", files)
    data = built(tmp_path, f"raw.zip{inner}", features)
    assert shard_bytes(data) == shard_bytes(built(tmp_path, f"raw{inner}", features, "plain"))
    assert data.manifest.accounts.kept > 1
    assert not build_inline(spec_for(tmp_path, features, f"raw.zip{inner}")).built


@pytest.mark.parametrize(
    ("path", "rows"),
    [
        ("raw", [1, 2, 3, 4, 5, 6]),
        ("raw/a.zip/x.csv", [1]),
        ("raw/a.zip/sub", [2, 3]),
        ("raw/*.zip/x.csv", [1, 4, 6]),
        ("raw/a.zip/**/y*", [2]),
        ("raw/a.zip/sub/z.csv.zip", [3]),
        ("raw/download", [5]),
        ("raw/folder.zip/x.csv", [6]),
    ],
)
def test_a_path_may_lead_into_archives(tmp_path, path, rows):
    inner = zipped(None, {"z.csv": csv(3)})
    zipped(tmp_path / "raw" / "a.zip", {"./x.csv": csv(1), "sub\\y.csv": csv(2), "sub/z.csv.zip": inner})
    zipped(tmp_path / "raw" / "b.zip", {"x.csv": csv(4)})
    zipped(tmp_path / "raw" / ("download" if rows == [5] else "c.ZIP"), {"../w.csv": csv(5)})
    unzipped(tmp_path / "raw" / "folder.zip", {"x.csv": csv(6)})
    assert rows_of(built(tmp_path, path)) == rows


def test_a_later_build_keeps_the_members_that_a_new_archive_still_has(tmp_path):
    zipped(tmp_path / "raw.zip", {"b.csv": csv(1, 2)})
    first = built(tmp_path, "raw.zip")
    zipped(tmp_path / "raw.zip", {"a.csv": csv(3), "b.csv": csv(1, 2)})
    assert built(tmp_path, "raw.zip").manifest.segments[0].shards == first.manifest.segments[0].shards
    zipped(tmp_path / "raw.zip", {"a.csv": csv(4), "b.csv": csv(1, 2)})
    assert rows_of(built(tmp_path, "raw.zip")) == [1, 2, 4]


@pytest.mark.parametrize("folder", ["", "data/", "renamed/"])
def test_an_archive_beside_its_unpacked_files_gives_no_row_twice(tmp_path, folder):
    files = {"a.csv": csv(1), "b.csv": csv(2)}
    zipped(tmp_path / "raw" / "data.zip", files | LITTER)
    unzipped(tmp_path / "raw" / folder, files)
    assert rows_of(built(tmp_path, "raw")) == [1, 2]
    unzipped(tmp_path / "raw" / folder, {"b.csv": csv(2, 3)})
    with pytest.raises(etl.InputError, match=r"data.zip: .*a.csv lies unpacked beside it"):
        built(tmp_path, "raw")


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


STORED, DEFLATED = (zipped(None, {"a.csv": csv(*range(300))}, method) for method in (0, 8))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (flipped(DEFLATED, DEFLATED.rindex(b"PK\1\2") + 8), "`a.csv` is encrypted"),
        (zipped(None, {"a.csv": csv(1)}, zipfile.ZIP_BZIP2), "`a.csv` is compressed with bzip2"),
        (DEFLATED[:-30], "damaged or cut off"),
        (flipped(STORED, 900), "damaged, since `a.csv` does not match its checksum"),
        (flipped(DEFLATED, 600), "damaged, since `a.csv`"),
        (flipped(STORED, 1), "damaged, since `a.csv` is not where"),
        (b"", "this is no zip archive"),
        (zipped(None, {}), "has no files"),
        (zipped(None, LITTER), "no data files here"),
        (zipped(None, {"a.csv": b"1", "./a.csv": b"2"}), "two files named `a.csv`"),
        (zipped(None, {"t/_delta_log/0.json": b"", "t/0.parquet": b""}), "may hold deleted rows"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "raw.zip").write_bytes(content)
    with pytest.raises(etl.InputError, match=rf"raw.zip: .*{message}"):
        built(tmp_path, "raw.zip")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    chance = random.Random(0)
    data = b"".join(chance.choice([bytes(50_000), chance.randbytes(20_000)]) for _ in range(100))
    folder = tmp_path_factory.mktemp("large")
    for method in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        zipped(folder / f"{method}.zip", {"data": data}, method)
    return data, list_files({"train": [str(folder)]}, {}, "/nowhere")


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 4_000_000), st.integers(0, 1_500_000)), max_size=6))
def test_any_ranges_in_any_order_equal_the_unpacked_bytes(large, ranges):
    data, files = large
    member._kept_reader.cache_clear()
    for file in files:
        for start, size in ranges:
            assert file.read(start, start + size, {}) == data[start : start + size]


def test_a_range_fetches_little_of_the_archive(large, monkeypatch):
    (data, (plain, deflated)), fetched, read = large, [], SourceFile.read
    assert deflated.read(len(data) - 9, len(data), {}) == data[-9:]
    monkeypatch.setattr(member, "_MOST_CHECKED_BYTES", 1 << 20)
    monkeypatch.setattr(SourceFile, "read", lambda *given: fetched.append(len(found := read(*given))) or found)
    for file in (plain, deflated):
        fetched.clear()
        assert file.read(1_200_000, 1_200_100, {}) == data[1_200_000:1_200_100]
        assert sum(fetched) < file.member.stored_bytes * 0.6


@pytest.mark.slow
def test_init_finds_the_splits_in_an_archive(tmp_path):
    rows = b"x,y\n" + b"".join(b"%d.5,%d\n" % (n % 9, n % 2) for n in range(40))
    zipped(tmp_path / "raw.zip", {"train_1.csv": rows, "train_2.csv": rows, "test.csv": rows} | LITTER)
    etl.init(tmp_path / "raw.zip", tmp_path / "spec.yaml", target="y")
    data = etl.Dataset(build_inline(tmp_path / "spec.yaml").uri)
    assert len(stored(data, "test")) == 40
    assert data.manifest.accounts.kept == 120


@pytest.mark.slow
def test_init_finds_the_class_folders_in_an_archive(tmp_path):
    names = [f"pets/{split}/{kind}" for split in ("train", "test") for kind in ("cat", "dog") for _ in range(3)]
    zipped(tmp_path / "raw.zip", {f"{name}/{n}.png": file_of(picture(n)) for n, name in enumerate(names)} | LITTER)
    etl.init(tmp_path / "raw.zip", tmp_path / "spec.yaml")
    data = etl.Dataset(build_inline(tmp_path / "spec.yaml").uri)
    assert sorted(stored(data, "test")["label"].to_pylist()) == [0, 0, 0, 1, 1, 1]


def test_an_archive_and_the_clips_that_its_rows_name_are_read_in_any_store(tmp_path, store_root):
    store = Store(store_root.uri, store_root.options)
    store.write("raw.zip", zipped(None, {"rows.csv": b"row,audio\n1,a/b.wav\n", "a/b.wav": clip(800)}))
    source = {"path": store.uri("raw.zip/rows.csv"), "storage_options": store_root.options}
    spec = spec_for(tmp_path, ROW | AUDIO) | {"source": source}
    [batch] = etl.Dataset(build_inline(spec).uri).batches(batch_size=1)
    assert batch["audio_length"].tolist() == [800]
    assert not build_inline(spec).built
