"""What Spark and pandas store in ways of their own: INT96 times, and an index that is a range."""

from dataclasses import replace
from datetime import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import etl
from etl.features.copy import CopyEncoder
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

TIMES = [datetime(2024, 5, 1, 1, 2, 3, 4), datetime(9999, 12, 31), datetime(1, 1, 1), None]
AS_SPARK = {"use_deprecated_int96_timestamps": True, "store_schema": False}


def built(folder, *copied, features=None, **keys):
    features = ROW | {name: {"type": "copy", "column": name} for name in copied} | (features or {})
    return etl.Dataset(build_inline(spec_for(folder, features, **keys)).uri)


def times_table(times, unit, first=0):
    values = pa.array(times, pa.timestamp(unit))
    nested = pa.ListArray.from_arrays(range(len(times) + 1), pa.StructArray.from_arrays([values], ["at"]))
    return pa.table({"row": np.arange(first, first + len(times)), "t": values, "nested": nested})


# Polars decodes a part of the larger row group.
@pytest.mark.parametrize(("repeats", "options"), [(1, AS_SPARK), (1 << 13, AS_SPARK), (1, {})])
def test_distant_times_are_read_as_written_beside_other_units(tmp_path, repeats, options):
    times = [*TIMES * repeats, datetime(2020, 1, 1), datetime(2021, 1, 1)]
    write(tmp_path / "raw" / "a.parquet", times_table(times[-2:-1], "ns", len(times) - 2))
    write(tmp_path / "raw" / "b.parquet", times_table(times[:-2], "us"), **options)
    write(tmp_path / "raw" / "c.parquet", times_table(times[-1:], "ms", len(times) - 1))
    found, expected = stored(built(tmp_path, "t", "nested"), by="row"), times_table(times, "us")
    assert found["t"].equals(expected["t"])
    assert found["nested"].equals(expected["nested"])


def test_distant_times_pass_through_rules_splits_and_transform(tmp_path):
    write(tmp_path / "raw" / "a.parquet", times_table(TIMES[:3], "us"), **AS_SPARK)
    year = {"type": "date", "column": "t", "parts": ["year"], "encoding": "number", "scale": "none"}
    keys = {"derive": {"open": "t > date '2100-01-01'"}, "split": {"time": "t", "cutoffs": {"test": "9999-12-31"}}}
    data = built(tmp_path, "t", "open", features={"year": year}, **keys)
    assert stored(data, by="row")["year"].to_pylist() == [[2024], [1]]
    assert stored(data, "test").to_pylist() == [{"row": 1, "t": TIMES[1], "open": True, "year": [9999]}]
    assert [values.tolist() for values in data.transform({"t": TIMES[1]}).values()] == [[TIMES[1]], [True], [[9999]]]


def test_nanoseconds_stay_where_they_reach(tmp_path):
    write(tmp_path / "raw" / "a.parquet", times_table([1], "ns"), use_deprecated_int96_timestamps=True)
    write(tmp_path / "raw" / "b.parquet", times_table([1], "us", 1))
    assert stored(built(tmp_path, "t"), by="row")["t"].cast(pa.int64()).to_pylist() == [1, 1000]
    write(tmp_path / "raw" / "b.parquet", times_table(TIMES, "us", 1))
    with pytest.raises(etl.InputError, match=r"a\.parquet: column `t` cannot be read as timestamp\[us\]"):
        built(tmp_path, "t", output="both")


@pytest.mark.parametrize("kind", ["parquet", "lz4", "uncompressed"])
def test_a_named_range_index_is_a_column(tmp_path, kind):
    (tmp_path / "raw").mkdir()
    indexes = [
        pd.RangeIndex(3, 13, name="user"),
        pd.RangeIndex(50, 20, -3, name="user"),
        pd.Index([9, 1, 4], name="user"),
    ]
    for number, index in enumerate(indexes):
        frame = pd.DataFrame({"row": 100 * number + np.arange(len(index))}, index)
        if kind == "parquet":
            frame.to_parquet(tmp_path / "raw" / f"{number}.parquet", row_group_size=4)
        else:
            frame.to_feather(tmp_path / "raw" / f"{number}.feather", compression=kind, chunksize=4)
    users = [user for index in indexes for user in index]
    assert stored(built(tmp_path, "user"), by="row")["user"].to_pylist() == users
    alone = build_inline(spec_for(tmp_path, {"user": {"type": "copy", "column": "user"}}, output="alone"))
    assert stored(etl.Dataset(alone.uri), by="user")["user"].to_pylist() == sorted(users)


def test_a_range_index_counts_on_through_the_parts_of_an_arrow_file(tmp_path, monkeypatch):
    monkeypatch.setattr(CopyEncoder, "needs", replace(CopyEncoder.needs, unit_bytes=1 << 14))
    (tmp_path / "raw").mkdir()
    frame = pd.DataFrame({"row": np.arange(8000)}, pd.RangeIndex(8000, name="user"))
    frame.to_feather(tmp_path / "raw" / "a.feather", compression="uncompressed", chunksize=300)
    assert stored(built(tmp_path, "user"), by="row")["user"].to_pylist() == list(range(8000))


def test_the_range_of_a_table_that_the_rows_were_cut_from_is_no_column(tmp_path):
    table = pa.Table.from_pandas(pd.DataFrame({"row": range(4)}, pd.RangeIndex(4, name="user")))
    write(tmp_path / "raw" / "a.parquet", table.slice(2))
    with pytest.raises(etl.InputError, match="no column `user`"):
        built(tmp_path, "user")
