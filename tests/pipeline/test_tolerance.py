import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import etl
from etl.errors import InputError, SpecError
from tests.inline import build_inline
from tests.tables import ROW, spec_for, write


def build(folder, rows, bad, **more):
    pq.write_table(pa.table({"y": [None] * bad + ["a"] * (rows - bad)}), folder / "t.parquet")
    spec = {"source": str(folder / "t.parquet"), "output": str(folder / "out")}
    return etl.build(spec | {"features": {"y": {"type": "label", "column": "y"}}} | more)


@pytest.mark.parametrize(
    ("limit", "rows", "most"),
    [(None, 1000, 100), (None, 20, 10), (0, 9, 0), (3, 9, 3), ("2.5 %", 200, 5), (0.07, 100, 7)],
)
def test_one_rejection_too_many_publishes_nothing(tmp_path, limit, rows, most):
    with pytest.raises(
        InputError, match=rf"(?s){most + 1} of {rows:,} records .*max_rejected.*missing label .*t.parquet"
    ):
        build(tmp_path, rows, most + 1, max_rejected=limit)
    assert not (tmp_path / "out").exists()
    assert build(tmp_path, rows, most, max_rejected=limit).accounts.stored == rows - most


def test_rejections_after_the_fit_count(tmp_path):
    pq.write_table(pa.table({"y": ["unseen"]}), tmp_path / "test.parquet")
    source = {"path": {"train": str(tmp_path / "t.parquet"), "test": str(tmp_path / "test.parquet")}}
    with pytest.raises(InputError, match="1 unseen label"):
        build(tmp_path, 5, 0, source=source, max_rejected=0)
    assert not list(tmp_path.glob("out/manifests/*"))


@pytest.mark.parametrize("limit", [1.0, -1, "101%", "many", True])
def test_an_unclear_limit_is_refused(tmp_path, limit):
    with pytest.raises(SpecError, match="neither a number of records"):
        build(tmp_path, 1, 0, max_rejected=limit)


def lines_spec(folder, *files):
    """Each file is a number of good lines and a number of bad ones."""
    for number, (good, bad) in enumerate(files):
        (folder / f"{number}.jsonl").write_text('{"row": 1}\n' * good + '{"row": \n' * bad)
    return {"source": str(folder / "*.jsonl"), "output": str(folder / "out"), "features": ROW}


@pytest.mark.parametrize(("records", "most"), [(2000, 20), (100, 10)])
def test_over_one_record_in_a_hundred_that_cannot_be_read_stops_a_build(tmp_path, records, most):
    with pytest.raises(InputError, match=rf"{most + 1} of {records:,} records"):
        build_inline(lines_spec(tmp_path, (records - most - 1, most + 1)))
    assert build_inline(lines_spec(tmp_path, (records - most, most))).accounts.stored == records - most


@pytest.mark.parametrize(("good", "bad", "stops"), [(9, 11, True), (10, 10, False), (1, 18, False), (1, 19, True)])
def test_a_file_that_loses_most_of_its_records_stops_a_build(tmp_path, good, bad, stops):
    spec = lines_spec(tmp_path, (1500, 0), (good, bad), (1500, 0))
    if stops:
        with pytest.raises(InputError, match=rf"1.jsonl: {bad} of its 20 records .*line {good + 1}, malformed JSON"):
            build_inline(spec)
    assert build_inline(spec | {"max_rejected": 20} if stops else spec).accounts.stored == 3000 + good


@pytest.mark.parametrize("last", [{"label": ["a"] * 200}, {"y": ["new"] * 200}], ids=["renamed", "unseen"])
def test_a_day_whose_labels_are_lost_stops_a_build(tmp_path, last):
    write(tmp_path / "train/day-1", {"y": ["a"] * 3000})
    write(tmp_path / "test/day-2", {"y": ["a"] * 100})
    write(tmp_path / "test/day-3", last)
    source = {split: str(tmp_path / split) for split in ("train", "test")}
    with pytest.raises(InputError, match="day-3: 200 of its 200 records"):
        build_inline(spec_for(tmp_path, {"y": {"type": "label", "column": "y"}}, source))


def test_so_does_one_list_of_edges(tmp_path):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/a.edges").write_text("".join(f"{n} {n + 1} 1\n" for n in range(3000)))
    (tmp_path / "raw/b.edges").write_text("".join(f"{n} {n + 2} {1 if n < 5 else -1}\n" for n in range(25)))
    spec = spec_for(tmp_path, {"walk": {"type": "walk"}})
    spec["source"]["walks"] = {"length": 2, "per_node": 1}
    with pytest.raises(InputError, match=r"b.edges: 20 of its 25 records"):
        build_inline(spec)


def test_a_row_of_totals_in_every_small_file_is_no_loss(tmp_path):
    (tmp_path / "raw").mkdir()
    for day in range(14):
        (tmp_path / f"raw/{day}.csv").write_text("shop,row\na,1\nb,2\nc,3\nTotal,6\n")
    accounts = build_inline(spec_for(tmp_path, ROW)).accounts
    assert (accounts.stored, accounts.rejected) == (42, {"row of totals": 14})
