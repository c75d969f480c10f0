"""The `image` feature, from a build to a batch, `transform`, exports and the report."""

import base64
import io
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import etl
from etl.errors import BudgetError, EtlError, InputError
from etl.pipeline.build import run_build
from etl.report.inspect.sample import sample
from etl.spec.load import load_spec
from tests.images.pictures import (
    NAME,
    built,
    by_name,
    class_folders,
    everything,
    expected,
    file_of,
    levels,
    picture,
    put,
)
from tests.inline import PicklingExecutor

SPLIT = {"fractions": {"train": 0.5, "test": 0.5}}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return class_folders(tmp_path_factory.mktemp("photos"), 20)


@pytest.fixture(scope="module")
def datasets(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    return {way: built(photos, folder / way, {"storage": way}, split=SPLIT) for way in ("raw", "png", "jpeg")}


@pytest.mark.parametrize(("storage", "error"), [("raw", 0.01), ("png", 0.01), ("jpeg", 4)])
def test_a_batch_has_the_pixels_scaled_by_the_training_rows(datasets, storage, error):
    data = datasets[storage]
    trained = np.array([expected(picture(int(name))) for name in everything(data)["name"]])
    mean, std = (figure(trained, axis=(0, 2, 3), keepdims=True) for figure in (np.mean, np.std))
    for split in data.splits:
        batch = everything(data, split)
        wanted = np.array([expected(picture(int(name))) for name in batch["name"]])
        assert (batch["image"].dtype, batch["image"].shape[1:]) == (np.float32, (3, 12, 12))
        assert np.abs(batch["image"] * std + mean - wanted).mean() < error


def test_shards_hold_bytes_that_arrow_reads(datasets):
    row = pa.ipc.open_file(datasets["raw"].shards()[0]).read_all().slice(0, 1)
    assert row["image"].type == pa.list_(pa.list_(pa.list_(pa.uint8(), 12), 12), 3)
    assert row["image"][0].as_py() == expected(picture(int(row["name"][0].as_py()))).tolist()


@pytest.mark.parametrize("storage", ["raw", "png", "jpeg"])
def test_transform_gives_the_values_of_a_batch_for_every_form(datasets, photos, storage):
    batch = everything(data := datasets[storage], "test")
    path = next(photos.glob(f"*/{batch['name'][0]}.png"))
    loaded = Image.open(path).copy()
    with Image.open(path) as opened:
        forms = [path, str(path), path.read_bytes(), {"bytes": None, "path": path}, opened, loaded, np.asarray(loaded)]
        assert (data.transform([{"image": form} for form in forms])["image"] == batch["image"][0]).all()
    assert (data.transform(pa.table({"image": [path.read_bytes()]}))["image"] == batch["image"][0]).all()
    with pytest.raises(InputError, match="Row 1 would be rejected by a build: undecodable image"):
        data.transform([{"image": path}, {"image": b"<html>"}])
    with pytest.raises(InputError, match="Row 0: column `image`"):
        data.transform({"image": 3.5})


def test_other_sizes_and_scales(photos, tmp_path):
    features = {
        "name": NAME,
        "whole": {"type": "image", "column": "image", "size": [6, 10], "fit": "stretch", "scale": "none"},
        "wide": {"type": "image", "column": "image", "size": [6, 16], "mean": [0, 0.5, 1], "std": [1, 0.5, 0.25]},
    }
    batch = everything(built(photos, tmp_path, features=features))
    image = picture(int(batch["name"][0]))
    whole, wide = (np.asarray(image.resize(size, 2)).transpose(2, 0, 1) / 255 for size in ((10, 6), (16, 12)))
    np.testing.assert_allclose(batch["whole"][0], whole, atol=1e-6)
    np.testing.assert_allclose(
        batch["wide"][0], (wide[:, 3:9] - [[[0]], [[0.5]], [[1]]]) * [[[1]], [[2]], [[4]]], atol=1e-5
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"processor": "any"}, "the `processor` decides `size`"),
        ({"mean": [0.5] * 3}, "give both"),
        ({"mean": [124, 116, 104], "std": [58, 57, 57]}, "Divide them by 255"),
        ({"background": "clear"}, "no colour's name"),
        ({"size": 10**5}, "4096|4,096"),
    ],
)
def test_options_that_cannot_work_are_refused(photos, tmp_path, options, message):
    with pytest.raises(EtlError, match=message):
        built(photos, tmp_path, options)


def test_bad_images_are_counted_and_named(tmp_path):
    photos = class_folders(tmp_path / "photos")
    put(photos / "cat" / "cut.jpg", file_of(picture(0), "JPEG")[:-100])
    put(photos / "cat" / "page.jpg", "<html>Not found</html>")
    put(photos / "dog" / "large.png", file_of(picture(0, 200, 200)))
    data = built(photos, tmp_path / "out", {"max_pixels": 10_000})
    assert data.rejected == {"undecodable image": 2, "image too large": 1}
    assert sorted(map(int, by_name(data))) == list(range(12))
    details = " ".join(pq.read_table(tmp_path / "out" / "rejected")["detail"].to_pylist())
    assert all(text in details for text in ("cut.jpg: it is damaged", "page.jpg: it is not an image", "200 by 200"))


def test_an_image_that_does_not_fit_the_memory_stops_the_build(tmp_path):
    put(tmp_path / "photos" / "cat" / "scan.png", file_of(Image.new("1", (6000, 6000))))
    with pytest.raises(BudgetError, match=r"scan.png: decoding an image of 36,000,000 pixels .* --memory"):
        built(tmp_path / "photos", tmp_path / "out")


@pytest.mark.parametrize("storage", ["raw", "jpeg"])
def test_exports_and_the_report_hold_the_stored_pixels(datasets, tmp_path, storage):
    def pixels(content):
        return np.asarray(Image.open(io.BytesIO(content))).transpose(2, 0, 1)

    stored, uri = by_name(data := datasets[storage]), data.uri
    etl.export(uri, tmp_path / "parquet", to="parquet")
    table = pq.read_table(tmp_path / "parquet" / "train")
    assert b'"Image"' in table.schema.metadata[b"huggingface"]
    assert len(table) == len(stored)
    assert all(np.abs(pixels(row["image"]["bytes"]) - stored[row["name"]]).max() < 0.01 for row in table.to_pylist())

    etl.export(uri, tmp_path / "tars", to="webdataset")
    with tarfile.open(next((tmp_path / "tars" / "train").glob("*.tar"))) as tar:
        members = [tar.extractfile(own).read() for own in tar if own.name.endswith((".image.png", ".image.jpeg"))]
    assert sorted(members) == sorted(row["bytes"] for row in table["image"].to_pylist())

    etl.write_report(uri, tmp_path / "report.html")
    shown = re.findall(r'class="thumbnail"[^>]*base64,([^"]+)', (tmp_path / "report.html").read_text())
    known = {image.round().astype(np.uint8).tobytes() for image in stored.values()}
    assert len(shown) > 1
    assert {pixels(base64.b64decode(text)).tobytes() for text in shown} <= known
    assert sample(data, "train", 1)[0].values["image"].startswith("an image of shape (3, 12, 12)")


@pytest.mark.slow
def test_later_builds_refit_the_scale_once_the_images_have_drifted_and_compact(tmp_path):
    photos = class_folders(tmp_path / "photos", 4)
    before = built(photos, tmp_path / "out", {"size": 160}).features["image"].statistics
    for number in range(30):
        put(photos / "cat" / f"dark{number}.png", file_of(Image.new("L", (8, 8), number)))
    data = built(photos, tmp_path / "out", {"size": 160})
    assert data.features["image"].statistics["mean"][0] < before["mean"][0] / 2
    put(photos / "dog" / "dark30.png", file_of(Image.new("L", (8, 8), 30)))
    built(photos, tmp_path / "out", {"size": 160})
    etl.compact(tmp_path / "out", workers=1)
    batch = everything(data := etl.Dataset(tmp_path / "out"))
    assert len(data.manifest.segments) == 1
    dark = {name: image for name, image in zip(batch["name"], levels(data, batch["image"]), strict=True) if "d" in name}
    assert [np.abs(dark[f"dark{number}"] - number).max() < 0.01 for number in range(31)] == [True] * 31


@pytest.mark.slow
def test_other_workers_and_memory_give_the_same_bytes(datasets, tmp_path):
    spec = datasets["raw"].manifest.spec | {"output": str(tmp_path)}
    run_build(load_spec(spec), PicklingExecutor(workers=3, task_bytes=64 << 20))
    assert etl.Dataset(tmp_path).manifest.columns == datasets["raw"].manifest.columns
    assert [Path(path).name for path in etl.Dataset(tmp_path).shards()] == [
        Path(path).name for path in datasets["raw"].shards()
    ]


@pytest.mark.slow
def test_raw_images_are_read_without_pillow(datasets):
    code = "import sys, etl; next(iter(etl.Dataset(sys.argv[1]).batches(batch_size=2))); print('PIL' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code, datasets["raw"].uri], text=True) == "False\n"
