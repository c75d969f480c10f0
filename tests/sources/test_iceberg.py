"""Iceberg tables give the rows of pyiceberg's own scan."""

import shutil
import traceback
from datetime import date, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyiceberg.transforms import BucketTransform, DayTransform
from pyiceberg.types import LongType, StringType

import etl
from tests.inline import build_inline
from tests.sources.lakes import (
    add_delta,
    add_iceberg,
    add_iceberg_file,
    assert_builds,
    catalog_properties,
    copying,
    delete_by_position,
    iceberg_table,
)
from tests.tables import stored, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Delete operation did not match")]


def numbered(first, stop):
    return pa.table({"row": np.arange(first, stop), "word": [f"w{n % 7}" for n in range(first, stop)]})


def with_rows(folder, *parts):
    table = iceberg_table(folder, parts[0].schema)
    for rows in parts:
        table.append(rows)
    return table


def test_a_table_is_named_by_catalog_folder_or_metadata_file_and_may_be_moved(tmp_path, monkeypatch):
    table = with_rows(tmp_path / "lake", numbered(0, 9))
    table.delete("row < 3")
    for key, value in catalog_properties(tmp_path / "lake").items():
        monkeypatch.setenv(f"PYICEBERG_CATALOG__PROD__{key.upper()}", value)
    expected = table.scan().to_arrow()
    data = assert_builds({"format": "iceberg", "catalog": "prod", "table": "shop.orders"}, expected, tmp_path / "a")
    assert data.manifest.snapshots["source"]["version"] == table.current_snapshot().snapshot_id
    assert_builds(table.metadata_location, expected, tmp_path / "b")
    assert_builds(table.location(), expected, tmp_path / "c")
    shutil.move(tmp_path / "lake/shop/orders", tmp_path / "moved")
    assert not build_inline(copying(str(tmp_path / "moved"), ["row", "word"], tmp_path / "c")).built
    assert_builds(str(tmp_path / "moved"), expected, tmp_path / "d")
    assert etl.init(tmp_path / "moved", spec=tmp_path / "moved.yaml", target="word").sampled_rows == 6


def test_version_takes_a_snapshot_a_tag_or_a_branch(tmp_path):
    table = with_rows(tmp_path, numbered(0, 3))
    first = table.current_snapshot().snapshot_id
    table.manage_snapshots().create_tag(first, "v1").create_branch(first, "audit").commit()
    table.append(numbered(3, 5), branch="audit")
    table.update_schema().rename_column("word", "name").commit()
    renamed = numbered(0, 5).rename_columns(["row", "name"])
    for version, expected in [(first, numbered(0, 3)), ("v1", numbered(0, 3)), ("audit", renamed)]:
        assert_builds({"path": table.location(), "version": version}, expected, tmp_path / "out")
    with pytest.raises(etl.InputError, match=r"no snapshot, tag or branch `7`\. It has `main`, `v1`"):
        etl.plan(copying({"path": table.location(), "version": 7}, ["row"], tmp_path / "out"))


def test_columns_are_found_by_id_after_any_change_of_schema_or_partitions(tmp_path):
    def rows(first, **columns):
        times = {"at": [datetime(2024, 1, first + 1, 5), None], "day": [date(2024, 1, 1), None]}
        return pa.table({"row": [first, first + 1], **times, **columns})

    tags = pa.array([[("k", {"x": 1, "y": 2})], []], pa.map_(pa.string(), pa.struct({"x": "int64", "y": "int64"})))
    columns = {"a": [1, 2], "b": [3, 4], "gone": ["x", "y"], "narrow": pa.array([1, None], pa.int32())}
    table = with_rows(tmp_path, rows(0, **columns, deep=[{"x": 1, "y": 2}, None], tags=tags))
    assert_builds(table.location(), table.scan().to_arrow().select(["row", "a", "gone"]), tmp_path / "out")
    table.update_schema().rename_column("a", "c").delete_column("gone").delete_column("deep.x").commit()
    table.update_schema().rename_column("b", "a").add_column("gone", StringType()).commit()
    table.update_schema().update_column("narrow", LongType()).add_column(("deep", "x"), LongType()).commit()
    table.update_schema().rename_column("tags.value.x", "z").commit()
    with table.update_spec() as spec:
        spec.add_identity("day").add_field("at", DayTransform()).add_field("row", BucketTransform(2))
    renamed = pa.map_(pa.string(), pa.struct({"y": "int64", "z": "int64"}))
    table.append(rows(2, a=[5, 6], gone=["new", None], tags=pa.array([[("j", {"z": 3})], []], renamed)))
    expected = table.scan().to_arrow()
    assert expected.sort_by("row")["gone"].to_pylist() == [None, None, "new", None]
    assert_builds(table.location(), expected.select(["row", "a", "gone"]), tmp_path / "out")
    assert_builds(table.location(), expected, tmp_path / "all")


def test_files_without_field_ids_follow_the_name_mapping(tmp_path):
    table = iceberg_table(tmp_path, numbered(0, 1).schema)
    table.add_files([str(write(tmp_path / "elsewhere.parquet", numbered(0, 4)))])
    table.update_schema().rename_column("word", "name").commit()
    assert_builds(table.location(), table.scan().to_arrow(), tmp_path / "out")
    table.transaction().remove_properties("schema.name-mapping.default").commit_transaction()
    with pytest.raises(etl.InputError, match=r"elsewhere\.parquet: the file has no field ids"):
        build_inline(copying(table.location(), ["row"], tmp_path / "out"))


@pytest.mark.parametrize("suffix", ["parquet", "puffin"])
def test_position_deletes_and_deletion_vectors(tmp_path, suffix):
    table = with_rows(tmp_path, numbered(0, 200), numbered(200, 210), numbered(210, 212))
    assert_builds(table.location(), numbered(0, 212), tmp_path / "out")
    files = {task.file.record_count: task.file.file_path for task in table.scan().plan_files()}
    delete_by_position(table, tmp_path / f"a.{suffix}", {files[200]: [0, 64, 199], files[2]: [0, 1]})
    delete_by_position(table, tmp_path / f"b.{suffix}", {files[10]: [4]})
    table.append(numbered(212, 215))
    assert assert_builds(table.location(), table.scan().to_arrow(), tmp_path / "out").rows("train") == 209


@pytest.mark.parametrize(
    ("content", "file_format", "message"),
    [("EQUALITY_DELETES", "PARQUET", "equality deletes"), ("DATA", "ORC", "in the format ORC")],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, content, file_format, message):
    table = with_rows(tmp_path, numbered(0, 2))
    add_iceberg_file(table, write(tmp_path / "file", {"row": [1]}), content, file_format)
    with pytest.raises(etl.InputError, match=message):
        etl.plan(copying(table.location(), ["row"], tmp_path / "out"))


def test_equality_deletes_that_are_older_than_every_file_do_no_harm(tmp_path):
    table = iceberg_table(tmp_path, numbered(0, 1).schema)
    add_iceberg_file(table, write(tmp_path / "file", {"row": [1]}), "EQUALITY_DELETES", "PARQUET")
    table.append(numbered(0, 2))
    assert_builds(table.location(), table.scan().to_arrow(), tmp_path / "out")


def test_a_folder_that_does_not_tell_the_current_metadata_is_refused(tmp_path):
    table = with_rows(tmp_path, numbered(0, 2))
    spec, current = copying(table.location(), ["row"], tmp_path / "out"), Path(table.metadata_location[7:])
    failed = Path(shutil.copy(current, current.with_name("00001-failed.metadata.json")))
    with pytest.raises(etl.InputError, match="does not tell which metadata is current"):
        etl.plan(spec)
    (hint := current.with_name("version-hint.text")).write_text(current.name + "\n")
    assert etl.plan(spec).files_to_read == 1
    hint.unlink(), failed.unlink()
    table.catalog.drop_table("shop.orders")
    iceberg_table(tmp_path, numbered(0, 1).schema)
    with pytest.raises(etl.InputError, match="does not tell which metadata is current"):
        etl.plan(spec)


def test_a_rewrite_moves_no_row_and_a_renamed_identity_is_fitted_afresh(tmp_path):
    def built():
        spec = copying(table.location(), ["row"], tmp_path / "out", split={"fractions": {"train": 0.6, "test": 0.4}})
        spec["features"]["scaled"] = {"type": "number", "column": "row"}
        data = etl.Dataset(build_inline(spec).uri)
        return data.manifest.inherits_fit, stored(data, "test", by="row")["row"].to_pylist()

    table = with_rows(tmp_path, numbered(0, 30), numbered(30, 60))
    _, held_out = built()
    table.overwrite(table.scan().to_arrow().sort_by("word"))
    assert built() == (True, held_out)
    table.update_schema().rename_column("word", "name").commit()
    assert not built()[0]


@pytest.mark.parametrize("place", ["source", "tables"])
def test_a_catalog_s_secrets_are_neither_stored_nor_shown(tmp_path, monkeypatch, place):
    def spec(secret, **changed):
        block = (
            source | {"catalog_options": source["catalog_options"] | {"token": secret, "header.X": secret}} | changed
        )
        if place == "source":
            return copying(block, ["word"], tmp_path / "out")
        joined = {"tables": {"t": block}, "join": [{"table": "t", "key": "row"}]}
        return copying(str(tmp_path / "asking.parquet"), ["word"], tmp_path / "out", **joined)

    source = add_iceberg(tmp_path / "lake", numbered(0, 3))
    write(tmp_path / "asking.parquet", {"row": [1]})
    monkeypatch.setenv("CATALOG_TOKEN", "CANARY1")
    assert "CANARY" not in str(build_inline(spec("${CATALOG_TOKEN}")))
    assert not build_inline(spec("CANARY2")).built
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"CANARY" in path.read_bytes()]
    for changed, message in [
        ({"table": "shop.absent"}, "Table does not exist"),
        ({"catalog_options": {"uri": "unknown://me:CANARY@127.0.0.1/db"}}, "Could not infer the catalog type"),
        ({"catalog_options": "token=CANARY"}, "expected keys with values"),
        ({"catalog_options": {"token:CANARY": None}}, "has no value"),
        ({"catalog_options": {}}, "There is no Iceberg catalog `prod`"),
        ({"path": "x"}, "Give only one"),
    ]:
        with pytest.raises(etl.InputError, match=message) as caught:
            etl.plan(spec("CANARY3", **changed))
        assert "CANARY" not in "".join(traceback.format_exception(caught.value.with_traceback(None)))


def test_init_joins_the_tables_of_a_warehouse(tmp_path):
    rng = np.random.default_rng(0)
    orders = pa.table({"order_id": range(300), "user_id": rng.integers(0, 40, 300), "returned": rng.random(300) < 0.3})
    with_rows(tmp_path / "lake", orders).delete("order_id < 10")
    add_delta(tmp_path / "lake/shop/users", pa.table({"user_id": range(40), "age": rng.integers(18, 80, 40)}))
    (tmp_path / "lake/shop/notes.txt").write_text("hello")
    found = etl.init(tmp_path / "lake/shop", spec=tmp_path / "shop.yaml", target="returned")
    assert (found.format, found.tables["users"]["format"], found.join[0]["key"]) == ("iceberg", "delta", "user_id")
    assert "notes.txt" in str(found.remarks)
    accounts = etl.Dataset(build_inline(found.spec).uri).manifest.accounts
    assert (accounts.kept, list(accounts.match_rates.values())) == (290, [1])


@pytest.mark.parametrize("append", [add_delta, add_iceberg])
def test_among_equal_times_the_row_that_was_appended_last_is_the_latest(tmp_path, append):
    for price in range(8):
        prices = append(tmp_path / "lake", pa.table({"item": [1], "at": [5], "price": [price]}))
    write(tmp_path / "sales.parquet", {"item": [1], "at": [6]})
    joins = {
        "tables": {"prices": prices | {"time": "at"}},
        "join": [{"table": "prices", "key": "item"}],
        "aggregate": [{"table": "prices", "key": "item", "columns": {"all": "list(price)"}}],
    }
    sales = {"path": str(tmp_path / "sales.parquet"), "time": "at"}
    assert_builds(sales, {"price": [7], "all": [list(range(8))]}, tmp_path / "joined", by="price", **joins)
    spec = copying(prices, ["price"], tmp_path / "last", dedup={"columns": ["item"], "keep": "last"})
    assert stored(etl.Dataset(build_inline(spec).uri), "train")["price"].to_pylist() == [7]
