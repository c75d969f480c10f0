import tempfile

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.sources.listing import SourceFile
from etl.sources.parquet import format
from tests.inline import build_inline
from tests.tables import ROW, shard_bytes, stored, write

ROWS = 120_000
FEATURES = ROW | {
    "x": {"type": "number", "column": "x"},
    "name": {"type": "category", "column": "name"},
    "inner": {"type": "copy", "column": "pair.b"},
    "dotted": {"type": "copy", "column": "a.b"},
}


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    rng, rows = np.random.default_rng(0), np.arange(ROWS)
    columns = {
        "row": rows,
        "unread": pa.array(np.frombuffer(rng.bytes(80 * ROWS), "S80"), pa.binary(80)),
        "x": rng.random(ROWS),
        "name": [f"a rather long name {n}" for n in rng.integers(0, 30_000, ROWS).tolist()],
        "pair": pa.StructArray.from_arrays([pa.array(rows), pa.array(-rows)], ["a", "b"]),
        "a.b": 2 * rows,
    }
    return write(tmp_path / "raw" / "a.parquet", columns, row_group_size=40_000)


def built(source, output):
    build_inline({"source": source, "output": str(output), "features": FEATURES})
    return etl.Dataset(output)


@pytest.mark.parametrize("most_copied", [1 << 30, 0])
def test_a_remote_file_gives_the_same_rows_and_keeps_its_unread_columns(source, tmp_path, monkeypatch, most_copied):
    local, fetched, read = built(str(source), tmp_path / "local"), [], SourceFile.read
    monkeypatch.setattr(format, "MOST_COPIED_BYTES", most_copied)
    monkeypatch.setattr(SourceFile, "read", lambda *given: fetched.append(read(*given)) or fetched[-1])
    remote = built(f"bucket://{source}", tmp_path / "remote")
    assert stored(remote, by="row")["inner"].to_pylist() == list(range(0, -ROWS, -1))
    assert shard_bytes(remote) == shard_bytes(local)
    assert sum(map(len, fetched)) < source.stat().st_size - 70 * ROWS
    assert not list((tmp_path / "temporary").iterdir())


def test_a_range_that_comes_short_is_an_error_and_no_zeros_are_read(source, tmp_path, monkeypatch):
    read = SourceFile.read
    monkeypatch.setattr(SourceFile, "read", lambda file, a, b, o: read(file, a, b - 999 * (b - a > 200_000), o))
    with pytest.raises(etl.StoreError, match=r"a\.parquet: the file changed while it was read"):
        built(f"bucket://{source}", tmp_path / "remote")
    assert not list((tmp_path / "temporary").iterdir())
