"""Images from class folders, metadata tables, table columns and tars, and what `init` makes of each."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import InputError
from tests.images.pictures import (
    LABEL,
    NAME,
    built,
    by_name,
    class_folders,
    everything,
    expected,
    file_of,
    labels,
    picture,
    put,
)
from tests.inline import build_inline
from tests.tables import stored

CLASSES = {str(number): ("cat", "dog")[number % 2] for number in range(12)}


def check_pictures(data, count=12):
    stored = by_name(data)
    assert sorted(map(int, stored)) == list(range(count))
    assert all(np.abs(image - expected(picture(int(name)))).max() < 0.01 for name, image in stored.items())


def write_table(path, rows):
    if path.suffix == ".parquet":
        path.parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        put(path, "".join(json.dumps(row) + "\n" for row in rows))
    else:
        put(path, "".join(",".join(map(str, cells)) + "\n" for cells in [rows[0], *map(dict.values, rows)]))


def write_tar(path, members):
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


def sizes(data):
    return {split: data.rows(split) for split in data.splits}


def drafted(path, folder, **options):
    """The features that `init` drafts, and the dataset that its spec builds."""
    result = etl.init(path, folder / "drafted.yaml", **options)
    build_inline(folder / "drafted.yaml")
    return result.features, etl.Dataset(folder / "datasets" / "drafted")


def test_class_folders_as_people_keep_them(tmp_path):
    photos = class_folders(tmp_path / "photos")
    for name in ("Thumbs.db", ".DS_Store", "._0.png", "0.xmp", "2.MOV", "@eaDir/0.png/SYNOPHOTO_THUMB_M.jpg"):
        put(photos / "cat" / name, b"\0\1")
    put(photos / "classes.csv", "id,name\n0,cat\n1,dog\n")
    put(photos / "cat" / "4.txt", "A cat,\r\nasleep.\r\n")
    put(photos / "Größe [1] #2" / "_DSC0042.JPG", file_of(picture(0), "JPEG"))
    put(photos / "dog" / "images" / "a b.c.jpeg", file_of(picture(0), "WEBP"))
    data = built(photos, tmp_path / "out", features={"name": NAME, "label": LABEL, "text": NAME | {"column": "text"}})
    assert labels(data) == CLASSES | {"_DSC0042": "Größe [1] #2", "a b.c": "dog"}
    batch = everything(data)
    assert [pair for pair in zip(batch["name"], batch["text"], strict=True) if pair[1]] == [("4", "A cat, asleep.")]


@pytest.mark.parametrize("names", [("train", "val", "test"), ("set/Training", "set/valid", "set/seg_test")])
def test_split_folders_give_splits_even_with_a_class_named_train(tmp_path, names):
    for number, name in enumerate(names):
        class_folders(tmp_path / "photos" / name, 4, ("train", "test_tube"), 4 * number)
    data = built(tmp_path / "photos", tmp_path / "out")
    for number, split in enumerate(("train", "validation", "test")):
        assert labels(data, split) == {str(n): ("train", "test_tube")[n % 2] for n in range(4 * number, 4 * number + 4)}


def test_a_class_named_train_is_no_split(tmp_path):
    data = built(class_folders(tmp_path / "photos", 6, ("car", "train", "test")), tmp_path / "out")
    assert sorted(labels(data).values()) == ["car", "car", "test", "test", "train", "train"]


def test_a_stray_image_does_not_merge_the_splits_and_test_images_may_lack_classes(tmp_path):
    class_folders(tmp_path / "photos" / "train")
    put(tmp_path / "photos" / "test" / "50.png", file_of(picture(50)))
    assert built(tmp_path / "photos", tmp_path / "out").rejected == {"missing label": 1}
    put(tmp_path / "photos" / "logo.png", file_of(picture(0)))
    with pytest.raises(InputError, match=r"logo\.png: this is in no split's folder"):
        built(tmp_path / "photos", tmp_path / "out")


def test_an_image_keeps_its_split_under_another_name_or_class_and_copies_share_it(tmp_path):
    photos, split = class_folders(tmp_path / "photos", 24), {"fractions": {"train": 0.5, "test": 0.5}}
    before = set(by_name(built(photos, tmp_path / "out", split=split), "test"))
    for path in list(photos.glob("cat/*.png")):
        shutil.copy(path, photos / "dog" / f"{path.stem}-copy.png")
        path.rename(photos / "dog" / f"{path.stem}-moved.png")
    after = by_name(built(photos, tmp_path / "out", split=split), "test")
    assert 4 < len(before) < 20
    assert {name.partition("-")[0] for name in after} == before


@pytest.mark.parametrize("layout", ["folders", "table"])
def test_a_later_build_notices_a_changed_image(tmp_path, layout):
    source = photos = class_folders(tmp_path / "photos")
    if layout == "table":
        rows = [
            {"image": f"photos/{label}/{name}.png", "name": name, "label": label} for name, label in CLASSES.items()
        ]
        write_table(source := tmp_path / "rows.jsonl", rows)
    assert [built(source, tmp_path / "out").version for _ in range(2)] == [1, 1]
    put(photos / "cat" / "0.png", file_of(picture(99)))
    assert np.abs(by_name(built(source, tmp_path / "out"))["0"] - expected(picture(99))).max() < 0.01


@pytest.mark.parametrize("suffix", ["csv", pytest.param("jsonl", marks=pytest.mark.slow), "parquet"])
def test_a_metadata_table_in_each_split(tmp_path, suffix):
    for split, numbers in (("train", range(12)), ("test", range(12, 16))):
        folder = class_folders(tmp_path / "photos" / split, len(numbers), first=numbers[0])
        rows = [{"file_name": f"{('cat', 'dog')[n % 2]}/{n}.png", "kg": n / 2} for n in numbers]
        write_table(folder / f"metadata.{suffix}", [*rows, {"file_name": "cat/gone.png", "kg": 1.5}])
    features = {"name": NAME, "label": LABEL, "kg": {"type": "copy", "column": "kg"}}
    data = built(tmp_path / "photos", tmp_path / "out", features=features)
    check_pictures(data)
    assert (labels(data), data.rejected) == (CLASSES, {"missing image": 2})
    batch = everything(data, "test")
    assert dict(zip(batch["name"], batch["kg"], strict=True)) == {str(n): n / 2 for n in range(12, 16)}
    features, data = drafted(tmp_path / "photos", tmp_path)
    assert [own["type"] for own in features.values()] == ["image", "number", "label"]
    assert sizes(data) == {"train": 12, "test": 4}


def test_one_metadata_table_over_split_folders_keeps_its_labels_and_the_splits(tmp_path):
    paths = [f"{'train' if n < 8 else 'test'}/{n}.png" for n in range(12)]
    for number, path in enumerate(paths):
        put(tmp_path / "photos" / path, file_of(picture(number)))
    rows = [{"file_name": path.replace("/", "\\"), "label": n % 3} for n, path in enumerate(paths)]
    write_table(tmp_path / "photos" / "metadata.csv", rows)
    with pytest.raises(InputError, match="its folder holds it out"):
        built(tmp_path / "photos", tmp_path / "out")
    _, data = drafted(tmp_path / "photos", tmp_path)
    assert (sizes(data), sorted(data.vocabulary("label"))) == ({"train": 8, "test": 4}, [0, 1, 2])


@pytest.mark.parametrize("form", ["path", "bytes", "struct"])
def test_a_column_of_images_beside_other_features(tmp_path, form):
    photos = class_folders(tmp_path / "photos")
    rows = []
    for name, label in CLASSES.items():
        path, content = f"{label}/{name}.png", (photos / label / f"{name}.png").read_bytes()
        struct = {"bytes": content if label == "cat" else None, "path": f"photos/{path}"}
        image = {"path": path, "bytes": content, "struct": struct}[form]
        rows.append({"photo": image, "name": name, "price": int(name) / 4, "label": label})
    write_table(tmp_path / "rows.parquet", [*rows, {"photo": None, "name": "none", "price": 1.0, "label": "cat"}])
    features = {"name": NAME, "price": {"type": "number", "column": "price"}}
    options = {"column": "photo", "prefix": "photos" if form == "path" else ""}
    check_pictures(data := built(tmp_path / "rows.parquet", tmp_path / "out", options, features))
    assert data.rejected == {"missing image": 1}
    features, data = drafted(tmp_path / "rows.parquet", tmp_path)
    assert [name for name, own in features.items() if own["type"] in ("image", "label")] == ["photo", "label"]
    assert sizes(data) == {"train": 12}


def test_a_path_finds_its_file_however_its_accents_are_spelled(tmp_path):
    for number, name in enumerate(["cafe\u0301 0.png", "caf\xe9 1.png"]):
        put(tmp_path / name, file_of(picture(number)))
    rows = [{"image": "caf\xe9 0.png", "name": "0"}, {"image": "cafe\u0301 1.png", "name": "1"}]
    write_table(tmp_path / "rows.parquet", rows)
    check_pictures(built(tmp_path / "rows.parquet", tmp_path / "out", features={"name": NAME}), 2)


def test_a_tar_whose_images_have_several_extensions(tmp_path):
    members = {}
    for number in range(12):
        extension, kind = [("png", "PNG"), ("BMP", "BMP")][number % 2]
        members |= {f"{number}.{extension}": file_of(picture(number), kind), f"{number}.cls": b"%d" % (number % 3)}
    write_tar(tmp_path / "part.tar", members)
    check_pictures(built(tmp_path / "part.tar", tmp_path / "out", features={"name": NAME | {"column": "id"}}))
    features, data = drafted(tmp_path / "part.tar", tmp_path)
    assert [own["column"] for own in features.values() if own["type"] in ("image", "label")] == ["image", "cls"]
    assert sizes(data) == {"train": 12}


def test_init_on_class_folders(tmp_path):
    features, data = drafted(class_folders(tmp_path / "photos"), tmp_path)
    assert features == {"image": {"type": "image", "column": "image", "size": 224}, "label": LABEL}
    assert data.vocabulary("label") == ["cat", "dog"]


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["", ".png"])
def test_init_on_a_competition_takes_the_table_that_names_the_images(tmp_path, ending):
    for folder, first in (("test_images", 50), ("train_images", 0)):
        for number in range(12):
            put(tmp_path / "data" / folder / f"im{number}.png", file_of(picture(first + number)))
    rows = [{"key": f"im{number}{ending}", "breed": f"b{number}"} for number in range(12)]
    write_table(tmp_path / "data" / "train.csv", rows)
    write_table(tmp_path / "data" / "sample_submission.csv", rows)
    features, data = drafted(tmp_path / "data", tmp_path, target="breed")
    assert next(iter(features.values()))["prefix"] == "train_images"
    assert sizes(data) == {"train": 12}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["fruit", "ripe"])
def test_init_joins_the_table_of_what_the_photos_show(tmp_path, target):
    for number in range(120):
        put(tmp_path / "data" / "photos" / f"{number}.png", file_of(picture(number % 3)))
    photos = [{"photo": f"photos/{n}.png", "product": n // 3, "ripe": "ab"[n % 2]} for n in range(120)]
    products = [{"product": n, "fruit": ["fig", "plum"][n % 2], "grams": n * n % 83 + 0.5} for n in range(40)]
    write_table(tmp_path / "data" / "photos.csv", photos)
    write_table(tmp_path / "data" / "products.csv", products)
    features, data = drafted(tmp_path / "data", tmp_path, target=target)
    assert (features["numbers"]["columns"], features["label"]["column"]) == (["products_grams"], target)
    assert ("product" in features["categories"]["columns"]) == (target == "ripe")
    train, held_out = ({*stored(data, split)["numbers"].to_pandas().map(tuple)} for split in data.splits)
    assert (sum(sizes(data).values()), train.isdisjoint(held_out)) == (120, target == "fruit")


@pytest.mark.parametrize(("start", "why"), [("http://127.0.0.1:9/", "would download"), ("gone/", "not found")])
def test_init_leaves_out_images_that_it_cannot_find(tmp_path, start, why):
    write_table(tmp_path / "rows.csv", [{"photo": f"{start}{n}.jpg", "price": n / 4} for n in range(12)])
    result = etl.init(tmp_path / "rows.csv", tmp_path / "spec.yaml")
    assert list(result.features) == ["numbers"]
    assert why in result.left_out["photo"]


def test_init_takes_a_table_and_not_the_plots_beside_it(tmp_path):
    write_table(tmp_path / "data" / "rows.csv", [{"x": n / 4, "y": n / 3} for n in range(12)])
    class_folders(tmp_path / "data", 3, ["plots"])
    assert etl.init(tmp_path / "data", tmp_path / "spec.yaml").format == "csv"


def test_class_folders_in_a_zip_and_among_several_sources(tmp_path):
    archive = shutil.make_archive(tmp_path / "photos", "zip", class_folders(tmp_path / "photos", 8))
    assert sizes(drafted(archive, tmp_path)[1]) == {"train": 8}
    sources = {"packed": archive, "loose": str(class_folders(tmp_path / "more", 4, first=8))}
    features = {"image": {"type": "image", "column": "image", "size": 12}, "name": NAME, "label": LABEL}
    build_inline({"sources": sources, "output": str(tmp_path / "out"), "features": features})
    check_pictures(data := etl.Dataset(tmp_path / "out"))
    assert labels(data) == CLASSES


def test_class_folders_in_a_bucket(tmp_path):
    photos = class_folders(tmp_path / "photos")
    check_pictures(built(f"bucket://{photos}", tmp_path / "out"))
