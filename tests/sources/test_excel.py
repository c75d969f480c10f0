"""Workbooks give the rows of the same table as CSV, or a message that names the cause."""

import csv
import zipfile
from datetime import date, datetime, time, timedelta
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import etl
from tests.inline import build_inline
from tests.sources.test_zip import zipped
from tests.tables import ROW, build_cramped, rejected, spec_for, stored

TABLE = [["row", "city"], *([n, f"c{n % 2}"] for n in range(4))]


def workbook(path, sheets, edit=lambda book: None):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    edit(book)
    path.parent.mkdir(parents=True, exist_ok=True)
    book.save(path)
    return path


def rewritten(path, old, new):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts["xl/worksheets/sheet1.xml"]
    zipped(path, {name: data.replace(old, new) if "sheet1" in name else data for name, data in parts.items()})


def built(path, names, features=None, **options):
    features = {name: {"type": "copy", "column": name} for name in names} | (features or {})
    spec = spec_for(path.parent, features, output=f"out-{path.name}", max_rejected=100)
    return etl.Dataset(build_inline(spec | {"source": {"path": str(path), **options}}).uri)


def columns(path, *names, **options):
    return stored(built(path, ["row", *names], **options), by="row").drop_columns("row").to_pydict()


def one_column(tmp_path, values, edit=lambda book: None, **options):
    return columns(workbook(tmp_path / "a.xlsx", [["row", "x"], *enumerate(values)], edit), "x", **options)["x"]


CELLS = [
    st.integers(-(10**15) + 1, 10**15 - 1),
    st.floats(-1e9, 1e9).map(lambda number: float(f"{number:.15g}")).filter(lambda number: number % 1),
    st.booleans(),
    st.dates(date(1900, 3, 1), date(2200, 1, 1)),
    st.datetimes(datetime(1950, 1, 1), datetime(2100, 1, 1)).map(lambda at: at.replace(second=7, microsecond=0)),
    st.sampled_from(["007", "0042", "1.50", "N/A", "NA", " x ", "a,b", 'say "hi"', "two\nlines", "Ærø 北京", "1e3"]),
]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.tuples(*(st.lists(st.none() | cells, min_size=5, max_size=5) for cells in CELLS)))
def test_a_sheet_gives_the_rows_of_the_same_table_as_csv(tmp_path_factory, drawn):
    folder, names = tmp_path_factory.mktemp("same"), ["a", "b", "c", "d", "e", "unit\nprice"]
    first = [0, 1, 0.5, True, date(2024, 2, 1), datetime(2024, 2, 1, 3), "word"]
    rows = [["row", *names], first, *zip(range(1, 6), *drawn, strict=True)]
    with (folder / "a.csv").open("w", newline="") as sink:
        csv.writer(sink).writerows(rows)
    features = {"f": {"type": "copy", "column": names[-1]}}
    ours, plain = (
        stored(built(path, ["row", *names[:-1]], features), by="row")
        for path in (workbook(folder / "a.xlsx", rows), folder / "a.csv")
    )
    assert ours.equals(plain)


def formatted(code):
    def edit(book):
        for (cell,) in book["Data"].iter_rows(min_row=2, min_col=2):
            cell.number_format = code

    return edit


def in_1904(book):
    book.epoch = openpyxl.utils.datetime.CALENDAR_MAC_1904


@pytest.mark.parametrize(
    ("values", "edit", "expected"),
    [
        ([1 / 3, 1.5e-12, 5.97e24], formatted("0.00"), [1 / 3, 1.5e-12, 5.97e24]),
        ([0.125, 1], formatted("0%"), [0.125, 1.0]),
        ([501, 90210, "x"], formatted("00000"), ["00501", "90210", "x"]),
        ([12345678], formatted("000\\-00\\-0000"), ["012-34-5678"]),
        (["12345678901234567890", 7], formatted("General"), ["12345678901234567890", "7"]),
        ([time(13, 5), time(0, 0, 9)], formatted("h:mm AM/PM"), ["13:05:00", "00:00:09"]),
        ([timedelta(hours=36), timedelta(minutes=1)], formatted("[h]:mm"), ["36:00:00", "00:01:00"]),
        ([datetime(2024, 2, 1, 13, 5)], formatted("h:mm"), [datetime(2024, 2, 1, 13, 5)]),
        ([date(2024, 2, 1), date(1999, 1, 2)], in_1904, [date(2024, 2, 1), date(1999, 1, 2)]),
        ([1.5, "#DIV/0!", "#N/A"], formatted("General"), [1.5, None, None]),
        ([*range(1200), "n.b."], formatted("General"), [*map(str, range(1200)), "n.b."]),
        (["a", None, None, None], lambda book: book["Data"].merge_cells("B2:B4"), ["a", "a", "a", None]),
    ],
)
def test_a_cell_gives_the_value_that_it_holds_or_the_code_that_it_shows(tmp_path, values, edit, expected):
    assert one_column(tmp_path, values, edit) == expected


def test_decimal_commas_in_text_never_change_a_number(tmp_path):
    path = workbook(tmp_path / "a.xlsx", [["row", "x", "y"], [0, 1.234, "1,5"], [1, 2.345, "2,25"]])
    with pytest.raises(etl.InputError, match="could be either of two numbers"):
        columns(path, "x", "y")
    assert columns(path, "x", "y", decimal=",") == {"x": [1.234, 2.345], "y": [1.5, 2.25]}


def test_titles_are_passed_over_and_rejected_rows_are_named_by_sheet_and_row(tmp_path):
    body = [[None, n, f"two\nlines {n}", 10 + n] for n in range(4)]
    body[2][3] = None
    rows = [
        [],
        [None, "Sales"],
        [],
        [None, "row", "note", "amount"],
        *body,
        [None, "Total", None, 34],
        [None, "Source: us"],
    ]
    path = workbook(tmp_path / "a.xlsx", {"Q1": rows}, lambda book: book["Q1"].merge_cells("B2:D2"))
    data = built(path, ["row"], {"y": {"type": "target", "column": "amount"}})
    assert stored(data, by="row")["row"].to_pylist() == [0, 1, 3]
    places = [(found["file"].removeprefix(f"{tmp_path}/"), found["unit"], found["row"]) for found in rejected(data)]
    assert places == [("a.xlsx/Q1", "row", row) for row in (7, 9, 10)]


def test_a_header_of_two_rows_is_not_taken_for_data(tmp_path):
    def merge(book):
        book["Data"].merge_cells("A1:A2")
        book["Data"].merge_cells("B1:C1")

    rows = [["row", "sales"], [None, 2023, 2024], *([n, 5 * n, 7 * n] for n in range(6))]
    with pytest.raises(etl.InputError, match=r"a.xlsx/Data, line 2.*second row of the header"):
        columns(workbook(tmp_path / "a.xlsx", rows, merge))


def test_no_sheet_is_dropped_in_silence(tmp_path):
    more = [TABLE[0], [4, "c4"]]
    sheets = {
        "Jan": TABLE,
        "Feb": more,
        "Blank": [],
        "Notes": [["Made by us"], ["Do not edit"]],
        "Old": [TABLE[0], [9, "c9"]],
    }
    path = workbook(tmp_path / "a.xlsx", sheets, lambda book: setattr(book["Old"], "sheet_state", "hidden"))
    assert len(columns(path, "city")["city"]) == 5
    spec = spec_for(tmp_path, ROW, "a.xlsx")
    plan = repr(etl.plan(spec))
    assert "a hidden sheet" in plan
    assert "no column of the spec is in `Notes`" in plan
    assert "`Feb`, `Jan` are all read" in plan
    assert stored(etl.Dataset(build_inline(spec_for(tmp_path, ROW, "a.xlsx/Old")).uri))["row"].to_pylist() == [9]

    workbook(path, {"Jan": TABLE, "Feb": more, "Cities": [["city", "size"], ["c0", 3], ["c1", 4]]})
    with pytest.raises(etl.InputError, match="the sheets `Cities`, `Feb`, `Jan` have different columns"):
        columns(path, "city")
    with pytest.raises(etl.InputError, match="Did you mean `Jan`"):
        columns(path, "city", sheet="Jann")
    assert len(columns(path, "city", sheet=["jan", "F*"])["city"]) == 5
    joins = {"tables": {"t": {"path": str(path), "sheet": "Cities"}}, "join": [{"table": "t", "key": "city"}]}
    joined = spec_for(tmp_path, ROW | {"size": {"type": "copy", "column": "size"}}, "a.xlsx/Jan", "joined", **joins)
    assert stored(etl.Dataset(build_inline(joined).uri), by="row")["size"].to_pylist() == [3, 4, 3, 4]


@pytest.mark.parametrize("results", [True, False])
def test_a_formula_gives_its_stored_result_or_stops_the_build(tmp_path, results):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["row", "x"])
        for row in range(3):
            sheet.write(row + 1, 0, row)
            sheet.write_formula(row + 1, 1, f"=2*A{row + 2}", None, *[2 * row] * results)
    if results:
        assert columns(tmp_path / "a.xlsx", "x") == {"x": [0, 2, 4]}
    path = workbook(tmp_path / "b.xlsx", [["row", "x"], [0, "=1+1"]]) if results else tmp_path / "a.xlsx"
    with pytest.raises(etl.InputError, match="cell B2 has a formula that was never computed"):
        columns(path, "x")


def test_a_sheet_beyond_the_limit_is_refused_before_it_is_opened(tmp_path, monkeypatch):
    monkeypatch.setattr("fastexcel.read_excel", None)
    path = workbook(tmp_path / "a.xlsx", TABLE, lambda book: book["Data"].cell(1_000_000, 16_000, "stray"))
    with pytest.raises(etl.InputError, match=r"as far as row 1,000,000 and column 16,000, and the limit is"):
        columns(path)
    rewritten(workbook(path, TABLE), b"<sheetData>", b"<sheetData>" + b" " * (3 << 20))
    with pytest.raises(etl.InputError, match=r"a.xlsx/Data: unpacked, this takes 3.0 MiB, and the limit is 2.0 MiB"):
        build_cramped(spec_for(tmp_path, ROW, "a.xlsx"), 12 << 20)
    (tmp_path / "b.csv").write_text("row\n1\n2\n")
    joins = {"tables": {"t": str(path)}, "join": [{"table": "t", "key": "row"}]}
    with pytest.raises(etl.InputError, match=r"a.xlsx/Data: unpacked, this takes 3.0 MiB"):
        build_cramped(spec_for(tmp_path, ROW, "b.csv", **joins), 12 << 20)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", lambda whole: whole[:-40], "damaged or cut off"),
        ("a.xlsx", lambda whole: b"\xd0\xcf\x11\xe0" + bytes(600), "has a password"),
        ("a.xls", lambda whole: b"\xd0\xcf\x11\xe0" + bytes(600), "only `.xlsx` workbooks are read"),
        ("a.xlsx", lambda whole: b"", "no workbook with cells"),
    ],
)
def test_what_is_no_workbook_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content(workbook(tmp_path / "whole.xlsx", TABLE).read_bytes()))
    with pytest.raises(etl.InputError, match=f"{name}: .*{message}"):
        columns(tmp_path / name)


def test_a_workbook_among_csv_files_is_not_read_as_text(tmp_path):
    workbook(tmp_path / "raw" / "b.xlsx", TABLE)
    (tmp_path / "raw" / "a.csv").write_text("row,city\n7,x\n8,y\n")
    with pytest.raises(
        etl.InputError, match=r"b.xlsx/Data: this gives no rows, since the source is read in the format"
    ):
        columns(tmp_path / "raw")


def test_workers_read_workbooks_in_an_archive(tmp_path, client):
    zipped(tmp_path / "raw.zip", {"a.xlsx": workbook(tmp_path / "a.xlsx", TABLE).read_bytes(), "~$a.xlsx": b"lock"})
    data = etl.Dataset(etl.build(spec_for(tmp_path, ROW, "raw.zip"), client=client).uri)
    assert stored(data, by="row")["row"].to_pylist() == [0, 1, 2, 3]


@pytest.mark.slow
def test_init_joins_the_sheets_of_a_workbook(tmp_path):
    orders = [["shop_id", "amount", "late"], *([100 + n % 20, n % 13 + 0.5, n % 3 == 0] for n in range(200))]
    shops = [["shop_id", "area"], *([100 + n, 30.5 + n % 7] for n in range(20))]
    workbook(tmp_path / "a.xlsx", {"Shops": shops, "Orders": orders})
    assert list(etl.init(tmp_path / "a.xlsx", tmp_path / "spec.yaml", target="late").tables) == ["shops"]
    accounts = etl.Dataset(build_inline(tmp_path / "spec.yaml").uri).manifest.accounts
    assert accounts.kept == 200
    assert list(accounts.match_rates.values()) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("place", ["shop", "shop.zip"])
def test_the_paths_in_a_sheet_start_at_its_workbook_s_folder(tmp_path, place):
    workbook(tmp_path / "shop/items.xlsx", [["row", "photo"], *([n, f"{n}.png"] for n in range(4))])
    for n in range(4):
        Image.new("RGB", (4, 4), (50 * n,) * 3).save(tmp_path / f"shop/{n}.png")
    zipped(tmp_path / "shop.zip", {path.name: path.read_bytes() for path in (tmp_path / "shop").iterdir()})
    path = tmp_path / place / "items.xlsx"
    features = {"row": {"type": "copy", "column": "row"}, "photo": {"type": "image", "column": "photo", "size": 4}}
    data = etl.Dataset(build_inline({"source": str(path), "output": str(tmp_path / "out"), "features": features}).uri)
    batch = next(iter(data.batches(batch_size=4)))
    shades = 50.0 * batch["row"]
    assert batch["photo"][:, 0, 0, 0] == pytest.approx((shades - shades.mean()) / shades.std(), abs=1e-4)
    assert "{type: image, column: photo, size" in Path(etl.init(path, tmp_path / "spec.yaml").spec).read_text()
