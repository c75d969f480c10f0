"""On a disk, clips and images are staged apart from their rows. In a bucket they are not, which is the plain twin."""

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.errors import StoreError
from etl.pipeline.finish import shards
from etl.shuffle import large_values, staged
from etl.shuffle.large_values import ValueWriter, read_values
from etl.storage.draft import Draft
from etl.storage.store import Store
from tests.audio.sounds import corpus, spec_of
from tests.images.pictures import LABEL, class_folders, put
from tests.inline import build_inline

COLUMNS = [
    pa.array([[1], [], [2, 3], [4, 5, 6]], pa.list_(pa.int16())),
    pa.array([[[1, 2]], [[3, 4], [5, 6]], [], []], pa.list_(pa.list_(pa.float32(), 2))),
    pa.array([b"ab", b"cd", b"ef", b"gh"], pa.binary(2)),
    pa.array([{"n": n, "data": b"x" * (n % 3)} for n in range(4)]),
]


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_values_come_back_in_any_order_from_slices_in_several_files(tmp_path, column):
    store, parts = Store(tmp_path), []
    with ValueWriter(store, ["value"]) as writer:
        for start, stop in [(0, 1), (1, 3), (3, 4)]:
            parts.append(writer.with_places(pa.record_batch({"value": column[start:stop]}))["value"])
            files = writer.flush() if start else ()
    places, order = pa.concat_arrays(parts), [3, 0, 2, 1]
    assert read_values(store, places.take(order), column.type).equals(column.take(order))
    store.remove(files[0].path)
    with pytest.raises(StoreError, match="a staged file is gone"):
        read_values(store, places, column.type)


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_the_disk_is_asked_for_the_very_ranges_that_are_read_a_block_later(tmp_path, column, monkeypatch):
    store, asked, read = Store(tmp_path), [], []
    with ValueWriter(store, ["value"]) as writer:
        places = writer.with_places(pa.record_batch({"value": column}))
        writer.flush()
    monkeypatch.setattr(staged, "read_soon", lambda file, *span: asked.append((file.name, *span)))
    store.read_into = lambda path, start, out: read.append((store.uri(path), start, len(out))) or len(out)
    blocks, counts = [places.slice(row, 1) for row in (3, 0, 2, 1)], []
    for block in large_values.read_ahead(store, blocks, {"value": column.type}, 1):
        counts.append(len(asked))
        read_values(store, block["value"], column.type)
    assert (asked, counts) == (read, [2, 3, 4, 4])


def test_values_that_were_not_flushed_leave_no_file(tmp_path):
    with ValueWriter(Store(tmp_path), ["value"]) as writer:
        writer.with_places(pa.record_batch({"value": COLUMNS[0]}))
    assert Store(tmp_path).files() == []


def shard_names(output):
    """They hold the checksums."""
    return sorted(path.name for path in output.glob("shards/*/*.arrow"))


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    manifest, samples = corpus(tmp_path_factory.mktemp("clips"), [0.3 + n % 7 / 5 for n in range(20)])
    (manifest.parent / "clips/5.wav").unlink()
    options = {"bucket": {"feature": "audio", "count": 3}, "max_rejected": 0.5, "shard_size": "128KiB"}
    return manifest, samples, options


@pytest.mark.parametrize("audio", [{}, {"storage": "flac"}, {"log_mel": {"n_mels": 8}}], ids=str)
def test_clips_give_the_same_shards_on_a_disk_and_in_a_bucket(tmp_path, clips, audio):
    manifest, _, options = clips
    for output in (tmp_path / "disk", f"bucket://{tmp_path}/bucket"):
        build_inline(spec_of(manifest, output, audio, **options))
    assert shard_names(tmp_path / "disk") == shard_names(tmp_path / "bucket") != []


def test_images_give_the_same_shards_on_a_disk_and_in_a_bucket(tmp_path):
    photos = class_folders(tmp_path / "photos")
    put(photos / "cat/broken.png", "not an image")
    features = {"image": {"type": "image", "column": "image", "size": 128}, "label": LABEL}
    for output in (f"{tmp_path}/disk", f"bucket://{tmp_path}/bucket"):
        spec = {"source": str(photos), "output": output, "features": features, "max_rejected": 0.5}
        build_inline(spec | {"shard_size": "300KiB"})
    assert shard_names(tmp_path / "disk") == shard_names(tmp_path / "bucket")
    assert len(shard_names(tmp_path / "disk")) == 2


def test_a_clip_is_staged_once_and_a_rerun_notices_damage_to_it(tmp_path, clips, monkeypatch):
    manifest, samples, options = clips
    sizes, write = [], Draft.write

    def counted(draft, data):
        sizes.append(memoryview(data).nbytes)
        write(draft, data)

    def fail(*args, **keywords):
        raise StoreError("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Draft, "write", counted)
        patch.setattr(shards, "write_shard", fail)
        with pytest.raises(StoreError, match="full"):
            build_inline(spec_of(manifest, tmp_path / "out", **options))
    assert sum(sizes) < 1.1 * sum(clip.nbytes for clip in samples)
    [staged] = (tmp_path / "out").rglob("values-*")
    staged.write_bytes(bytes(staged.stat().st_size))
    build_inline(spec_of(manifest, tmp_path / "out", **options))
    rows = [
        row for path in etl.Dataset(tmp_path / "out").shards() for row in pa.ipc.open_file(path).read_all().to_pylist()
    ]
    assert len(rows) == 19
    assert all(np.array_equal(row["audio"], samples[row["n"]]) for row in rows)
