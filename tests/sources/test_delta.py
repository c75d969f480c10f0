"""Delta Lake tables give the rows of deltalake's own scan."""

import json
import shutil
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from deltalake import DeltaTable, WriterProperties

import etl
from etl.progress import Progress
from etl.sources.lake import format as table_format
from tests.inline import build_inline
from tests.sources.lakes import (
    add_delta,
    assert_builds,
    commit_to_delta,
    copying,
    delete_by_vector,
    delta_actions,
    with_delta_features,
)
from tests.tables import stored

SPLIT = {"fractions": {"train": 0.6, "test": 0.4}}


def numbered(first, stop):
    return pa.table({"row": np.arange(first, stop), "word": [f"w{n % 7}" for n in range(first, stop)]})


def scan(folder, version=None):
    return pa.table(DeltaTable(folder, version).scan())


def splits(data):
    return {row: split for split in data.splits for row in stored(data, split)["row"].to_pylist()}


@pytest.mark.parametrize(
    ("name", "by", "rows"), [("table-with-dv-small", "value", 8), ("table_with_column_mapping", "Super Name", 5)]
)
def test_tables_that_databricks_wrote(tmp_path, real_data, name, by, rows):
    folder = real_data / "tables" / "delta" / name
    assert assert_builds(str(folder), scan(folder), tmp_path / "out", by).rows("train") == rows


def test_partition_values_have_the_table_s_types_and_folders_give_no_columns(tmp_path):
    partitions = {
        "code": ["007", "a b/%c=é", None],
        "day": [date(2024, 2, 29), None, date(1969, 1, 1)],
        "at": [datetime(2024, 1, 1, 1, 2, 3, 4, UTC), None, None],
        "price": [Decimal("1.50"), None, Decimal("2.25")],
    }
    add_delta(tmp_path / "written", pa.table({"row": [0, 1, 2], **partitions}), partition_by=list(partitions))
    folder = shutil.copytree(tmp_path / "written", tmp_path / "env=prod" / "100% #1")
    assert_builds(str(folder), scan(tmp_path / "written"), tmp_path / "out")
    only_partitions = etl.Dataset(build_inline(copying(str(folder), ["code"], tmp_path / "codes")).uri)
    assert stored(only_partitions, by="code")["code"].to_pylist() == partitions["code"]
    with pytest.raises(etl.SpecError, match="no column `env`"):
        etl.plan(copying(str(folder), ["env"], tmp_path / "other"))


@pytest.mark.parametrize(("storage", "whole_bytes"), [("i", 1 << 20), ("u", 0), ("p", 0)])
def test_deletion_vectors_across_row_groups(tmp_path, monkeypatch, storage, whole_bytes):
    monkeypatch.setattr(table_format, "_WHOLE_FILE_BYTES", whole_bytes)
    source = add_delta(tmp_path / "t", numbered(0, 400), writer_properties=WriterProperties(max_row_group_size=100))
    assert_builds(source, numbered(0, 400), tmp_path / "out")
    delete_by_vector(tmp_path / "t", [0, 63, 64, *range(99, 201), 399], storage)
    assert assert_builds(source, scan(tmp_path / "t"), tmp_path / "out").rows("train") == 294
    assert build_inline(copying(source, ["row"], tmp_path / "sample"), limit=290).splits["train"].rows == 290


def test_a_damaged_deletion_vector_stops_the_build(tmp_path):
    source = add_delta(tmp_path / "t", numbered(0, 9))
    delete_by_vector(tmp_path / "t", [3], "u")
    [path] = tmp_path.glob("t/ab/*.bin")
    path.write_bytes(path.read_bytes()[:-5] + b"\1" * 5)
    with pytest.raises(etl.InputError, match=r"\.bin: the deletion vector is damaged"):
        build_inline(copying(source, ["row"], tmp_path / "out"))


@pytest.mark.parametrize("mode", ["name", "id"])
def test_columns_that_swap_names_are_read_again(tmp_path, mode):
    rows = pa.table({"row": [0, 1], "a": [1, 2], "b": [3, 4], "deep": [[{"x": 5, "y": 6}], None]})
    rows = rows.append_column(
        "tags", pa.array([None, [("k", {"x": 1})]], pa.map_(pa.string(), pa.struct({"x": "int64"})))
    )
    source = add_delta(folder := tmp_path / "t", rows, configuration={"delta.columnMapping.mode": mode})
    assert_builds(source, rows, tmp_path / "out")
    [metadata] = delta_actions(folder, "metaData")
    schema = json.loads(metadata["schemaString"])
    for first, second in (schema["fields"][1:3], schema["fields"][3]["type"]["elementType"]["fields"]):
        first["name"], second["name"] = second["name"], first["name"]
    commit_to_delta(folder, {"metaData": metadata | {"schemaString": json.dumps(schema)}})
    assert scan(folder)["a"].to_pylist() == [3, 4]
    assert_builds(source, scan(folder), tmp_path / "out")


def test_a_history_of_appends_deletes_and_compaction(tmp_path):
    source, out = add_delta(folder := tmp_path / "t", numbered(0, 50)), tmp_path / "out"
    first = assert_builds(source, scan(folder), out, split=SPLIT)
    add_delta(folder, numbered(50, 80).append_column("added", pa.array(range(30))), schema_mode="merge")
    plan = etl.plan(copying(source, ["row", "word"], out, split=SPLIT))
    assert (plan.files_used, plan.files_to_read) == (2, 1)
    second = assert_builds(source, scan(folder).drop_columns("added"), out, split=SPLIT)
    assert [data.manifest.snapshots["source"]["version"] for data in (first, second)] == [0, 1]

    DeltaTable(folder).optimize.compact()
    DeltaTable(folder).create_checkpoint()
    DeltaTable(folder).delete("row % 10 = 3")
    third = assert_builds(source, scan(folder), out, split=SPLIT)
    assert splits(third) == {row: split for row, split in splits(second).items() if row % 10 != 3}
    assert splits(assert_builds(source | {"version": 0}, scan(folder, 0), out, split=SPLIT)) == splits(first)

    DeltaTable(folder).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(etl.InputError, match="needs the file, and it is gone, as after a vacuum"):
        build_inline(copying(source | {"version": 1}, ["row"], tmp_path / "old"))
    (folder / "_delta_log" / f"{0:020}.json").unlink()
    assert_builds(source, scan(folder), tmp_path / "from checkpoint")
    for version in (1, 99):
        with pytest.raises(etl.InputError, match=f"no version {version}. The table's log has versions 2 to"):
            etl.plan(copying(source | {"version": version}, ["row"], out))


def test_a_commit_during_the_build_waits_for_the_next(tmp_path):
    class Committing(Progress):
        def end(self):
            if DeltaTable(tmp_path / "t").version() == 0:
                DeltaTable(tmp_path / "t").delete("row < 2")

    spec = copying(add_delta(tmp_path / "t", numbered(0, 9)), ["row"], tmp_path / "out")
    assert build_inline(spec, progress=Committing()).splits["train"].rows == 9
    assert build_inline(spec).splits["train"].rows == 7


def test_each_split_may_have_a_table(tmp_path):
    paths = {name: add_delta(tmp_path / name, numbered(n, n + 2))["path"] for name, n in (("train", 0), ("test", 2))}
    data = assert_builds({"path": paths}, numbered(0, 4), tmp_path / "out")
    assert splits(data) == {0: "train", 1: "train", 2: "test", 3: "test"}
    assert list(data.manifest.snapshots["source"]) == list(paths.values())
    for source, message in [
        ({"path": paths, "version": 0}, "`version` belongs to one table"),
        ({"path": paths | {"test": paths["train"]}}, "has this file twice"),
        ({"path": paths | {"test": str(tmp_path / "absent")}}, "absent: no Delta Lake table here"),
    ]:
        with pytest.raises(etl.InputError, match=message):
            etl.plan(copying(source, ["row"], tmp_path / "out"))


@pytest.mark.parametrize("feature", ["variantShredding", "catalogManaged", "somethingNew"])
def test_a_feature_that_could_change_the_rows_is_refused_by_name(tmp_path, feature):
    source = add_delta(tmp_path / "t", numbered(0, 2))
    commit_to_delta(tmp_path / "t", with_delta_features(feature))
    with pytest.raises(etl.InputError, match=f"(?i){feature[:7]}.?{feature[7:]}"):
        etl.plan(copying(source, ["row"], tmp_path / "out"))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    source = add_delta(tmp_path / "t", numbered(0, 2))
    monkeypatch.setitem(sys.modules, "deltalake", None)
    with pytest.raises(ImportError, match=r"shard-etl\[delta\]"):
        etl.plan(copying(source, ["row"], tmp_path / "out"))


def test_init_drafts_a_spec_from_the_current_rows(tmp_path):
    add_delta(tmp_path / "orders", numbered(0, 90), partition_by=["word"])
    DeltaTable(tmp_path / "orders").delete("row >= 70")
    found = etl.init(tmp_path / "orders", spec=tmp_path / "orders.yaml", target="word")
    assert (found.format, found.sampled_rows) == ("delta", 70)
    assert etl.Dataset(build_inline(found.spec).uri).manifest.accounts.kept == 70


@pytest.mark.slow
@pytest.mark.parametrize("in_delta", ["orders", "prices"])
def test_init_joins_a_table_and_the_files_beside_it(tmp_path, in_delta):
    tables = {
        "orders": pa.table({"sku": [f"s{n % 20}" for n in range(200)], "late": [n % 3 == 0 for n in range(200)]}),
        "prices": pa.table({"sku": [f"s{n}" for n in range(20)], "price": [n % 7 + 0.5 for n in range(20)]}),
    }
    add_delta(tmp_path / "shop" / in_delta, tables.pop(in_delta))
    for name, rows in tables.items():
        rows.to_pandas().to_excel(tmp_path / f"shop/{name}.xlsx", sheet_name=name, index=False)
    found = etl.init(tmp_path / "shop", spec=tmp_path / "shop.yaml", target="late")
    assert [(join["table"], join["key"]) for join in found.join] == [("prices", "sku")]
    accounts = etl.Dataset(build_inline(found.spec).uri).manifest.accounts
    assert (accounts.kept, list(accounts.match_rates.values())) == (200, [1])
