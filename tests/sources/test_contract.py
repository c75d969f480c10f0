"""What every kind of source promises, in each place of a spec where a source may stand."""

from datetime import UTC, date, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.pipeline.copies import copied_sources
from etl.progress import Progress
from etl.sources.base import Probing, Request
from etl.sources.chunks import read_unit
from etl.sources.units import cut_units
from etl.spec.load import load_spec
from etl.spec.open_source import open_source
from tests.inline import PicklingExecutor, build_inline
from tests.sources.kinds import KINDS, Kind
from tests.tables import ROW, stored, write

TYPED = pa.table(
    {
        "row": [0, 1, 2],
        "whole": [2**53 + 1, None, -7],
        "real": [0.1, None, -2.5e-7],
        "flag": [True, None, False],
        "word": ['Ærø, "quoted"', None, "007"],
        "price": pa.array([Decimal("123456789.012"), None, Decimal("-0.001")], pa.decimal128(12, 3)),
        "day": [date(2024, 2, 29), None, date(1969, 12, 31)],
        "at": [datetime(2024, 2, 29, 23, 59, 58, 123456), None, datetime(1969, 12, 31, 1, 2, 3)],
        "instant": [datetime(2024, 2, 29, 23, 59, 58, 123456, UTC), None, datetime(1969, 12, 31, tzinfo=UTC)],
        "blob": [b"\x00\xff", None, b"x"],
        "items": [[1, None, 3], None, []],
        "place": [{"town": "Oslo", "floor": 2}, None, {"town": None, "floor": 0}],
    }
)
ROLES = ["source", *(pytest.param(role, marks=pytest.mark.slow) for role in ("sources", "tables"))]
SPLIT = {"fractions": {"train": 0.7, "test": 0.3}}


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param if isinstance(request.param, Kind) else request.param(request)


def spec_with(block, role, folder, names, rows, output="out", **keys):
    """A spec that stores these columns of the block, whose `row` counts from 0 to `rows`."""
    features = {name: {"type": "copy", "column": name} for name in names}
    spec = {"output": str(folder / output), "features": features, **keys}
    if role == "tables":
        if not (asking := folder / f"asking-{rows}.parquet").exists():
            write(asking, {"row": np.arange(rows)})
        return spec | {"source": str(asking), "tables": {"t": block}, "join": [{"table": "t", "key": "row"}]}
    return spec | ({"source": block} if role == "source" else {"sources": {"only": block}})


def built(spec):
    return etl.Dataset(build_inline(spec).uri)


def by_split(data):
    return {split: stored(data, split, by="row").to_pylist() for split in data.splits}


def numbered(first, stop):
    return pa.table({"row": np.arange(first, stop), "word": [f"w{n * n}" for n in range(first, stop)]})


@pytest.mark.parametrize("role", ROLES)
def test_values_and_nulls_of_every_type_arrive_unchanged(tmp_path, kind, role):
    rows = TYPED.drop_columns(list(kind.lacks))
    data = built(spec_with(kind.add(tmp_path / "raw", rows), role, tmp_path, rows.column_names, len(rows)))
    assert stored(data, by="row").to_pylist() == rows.to_pylist()
    assert data.manifest.accounts.read == data.manifest.accounts.kept == len(rows)


def test_a_column_whose_values_begin_late_keeps_them(tmp_path, kind):
    rows = pa.table({"row": np.arange(3001), "word": [None] * 3000 + ["late"], "real": [None] * 3000 + [0.5]})
    data = built(spec_with(kind.add(tmp_path / "raw", rows), "source", tmp_path, rows.column_names, len(rows)))
    assert stored(data, by="row").to_pylist() == rows.to_pylist()


@pytest.mark.parametrize("role", ROLES)
def test_no_rows_stop_the_build_and_publish_nothing(tmp_path, kind, role):
    spec = spec_with(kind.add(tmp_path / "raw", numbered(0, 1).slice(0, 0)), role, tmp_path, ["row", "word"], 3)
    with pytest.raises(etl.InputError, match=r"no rows?\b|is empty"):
        build_inline(spec)
    assert not (tmp_path / "out" / "manifests").exists()


@pytest.mark.parametrize("role", ROLES)
def test_a_later_build_equals_a_fresh_one(tmp_path, kind, role):
    def spec(block, output="out"):
        return spec_with(block, role, tmp_path, ["row", "word"], 60, output, split=SPLIT)

    block = kind.add(tmp_path / "raw", numbered(0, 40))
    first = built(spec(block))
    assert not build_inline(spec(block)).built
    block = kind.add(tmp_path / "raw", numbered(40, 60))
    later = built(spec(block))
    assert by_split(later) == by_split(built(spec(block, "fresh")))
    rows = sorted((row for listed in by_split(later).values() for row in listed), key=lambda row: row["row"])
    assert rows == numbered(0, 60).to_pylist()
    if kind.appends and role != "tables":
        assert later.manifest.segments[0].shards == first.manifest.segments[0].shards
        assert [segment.accounts.read for segment in later.manifest.segments] == [40, 20]


def test_wide_rows_are_read_in_chunks_of_the_size_asked_for(tmp_path, kind):
    count, chunk_bytes = 4000, 256 << 10
    rows = pa.table({"row": np.arange(count), "word": [f"w{n:04}" * 400 for n in range(count)]})
    spec = load_spec({"source": kind.add(tmp_path / "raw", rows), "output": tmp_path / "out", "features": ROW})
    with copied_sources(spec, PicklingExecutor(), Progress()):
        snapshot = open_source(spec.spec.source, ("source",), spec.problems(), spec.spec.output).snapshot()
        options = spec.spec.source.storage_options
        units = cut_units(snapshot.files, snapshot.format.probe_all(snapshot.files, Probing(1 << 20, options)), 1 << 30)
        request = Request(rows.schema, chunk_bytes, storage_options=options)
        sizes = [(len(c.rows), c.rows.nbytes) for unit in units for c in read_unit(snapshot.format, unit, request)]
    assert sum(length for length, _ in sizes) == count
    assert max(size for _, size in sizes) <= 2 * chunk_bytes < rows.nbytes / 10
