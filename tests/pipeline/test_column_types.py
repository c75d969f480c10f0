"""Column types that are rare in tables still build, and come back with their values."""

from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.shuffle.sizes import fixed_bytes, variable_bytes
from etl.sources.schema import widen

MAP = pa.map_(pa.string(), pa.int64())


def test_maps_are_copied_at_any_depth(tmp_path):
    maps = [[("a", 1), ("bc", None)], None, []]
    columns = {
        "id": pa.array(range(3)),
        "flat": pa.array(maps, MAP),
        "inner": pa.array([{"tags": value} for value in maps], pa.struct({"tags": MAP})),
        "listed": pa.array([[value] for value in maps], pa.list_(MAP)),
    }
    pq.write_table(pa.table(columns), tmp_path / "rows.parquet")
    features = {name: {"type": "copy", "column": name} for name in columns}
    etl.build({"source": tmp_path / "rows.parquet", "output": tmp_path / "out", "features": features})

    [batch] = etl.Dataset(tmp_path / "out").batches("train", batch_size=3)
    for name in ("flat", "inner", "listed"):
        assert [batch[name][row] for row in batch["id"].argsort()] == columns[name].to_pylist()


def test_a_map_counts_its_own_entries_however_it_is_sliced():
    maps = pa.array([[("a", 1)], [("bc", 2), ("d", 3)], None], MAP)
    assert fixed_bytes([MAP]) == 4
    assert variable_bytes([maps]).tolist() == [13, 27, 0]
    assert variable_bytes([maps.slice(1)]).tolist() == [27, 0]


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
@pytest.mark.parametrize("signed", [True, False])
def test_integers_widen_to_a_decimal_that_holds_them(bits, signed):
    extremes = [-(2 ** (bits - 1)), 2 ** (bits - 1) - 1] if signed else [0, 2**bits - 1]
    integers = pa.array(extremes, f"int{bits}" if signed else f"uint{bits}")
    decimals = pa.array([Decimal("1.125")])
    kind = widen(integers.type, decimals.type)
    assert kind == widen(decimals.type, integers.type)
    assert integers.cast(kind).to_pylist() == extremes
    assert decimals.cast(kind).to_pylist() == [Decimal("1.125")]


def test_transform_takes_any_encoding_and_keeps_nanoseconds(tmp_path):
    text = pa.array(["a", None, "b"])
    columns = {
        "large": text.cast(pa.large_string()),
        "view": text.cast(pa.string_view()),
        "coded": text.cast(pa.large_string()).dictionary_encode(),
        "bytes": text.cast(pa.large_binary()),
        "time": pa.array([1, None, 5], pa.timestamp("ns", "Europe/Paris")),
        "wait": pa.array([1, None, 5], pa.duration("ns")),
    }
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "rows.parquet")
    features = {"ids": {"type": "category", "columns": ["*"]}}
    etl.build({"source": tmp_path / "rows.parquet", "output": tmp_path / "out", "features": features})

    data = etl.Dataset(tmp_path / "out")
    for rows in (table, table.to_pylist()):
        assert data.transform(rows)["ids"].tolist() == [[3] * 6, [1] * 6, [4] * 6]
