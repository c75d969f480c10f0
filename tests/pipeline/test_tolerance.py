import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import InputError, SpecError


def build(client, folder, rows, bad, **more):
    pq.write_table(pa.table({"y": [None] * bad + ["a"] * (rows - bad)}), folder / "t.parquet")
    spec = {"source": str(folder / "t.parquet"), "output": str(folder / "out")}
    return etl.build(spec | {"features": {"y": {"type": "label", "column": "y"}}} | more, client=client)


@pytest.mark.parametrize(
    ("limit", "rows", "most"),
    [(None, 1000, 100), (None, 20, 10), (0, 9, 0), (3, 9, 3), ("2.5 %", 200, 5), (0.07, 100, 7)],
)
def test_one_rejection_too_many_publishes_nothing(client, tmp_path, limit, rows, most):
    with pytest.raises(
        InputError, match=rf"(?s){most + 1} of {rows:,} records .*max_rejected.*missing label .*t.parquet"
    ):
        build(client, tmp_path, rows, most + 1, max_rejected=limit)
    assert not (tmp_path / "out").exists()
    assert build(client, tmp_path, rows, most, max_rejected=limit).accounts.stored == rows - most


def test_rejections_after_the_fit_count(client, tmp_path):
    pq.write_table(pa.table({"y": ["unseen"]}), tmp_path / "test.parquet")
    source = {"path": {"train": str(tmp_path / "t.parquet"), "test": str(tmp_path / "test.parquet")}}
    with pytest.raises(InputError, match="1 unseen label"):
        build(client, tmp_path, 5, 0, source=source, max_rejected=0)
    assert not list(tmp_path.glob("out/manifests/*"))


@pytest.mark.parametrize("limit", [1.0, -1, "101%", "many", True])
def test_an_unclear_limit_is_refused(client, tmp_path, limit):
    with pytest.raises(SpecError, match="neither a number of records"):
        build(client, tmp_path, 1, 0, max_rejected=limit)
