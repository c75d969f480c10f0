"""Numbers, booleans, dates and missing values as people spell them in delimited files."""

import csv
from datetime import UTC, date, datetime

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.parsing.times import read_times
from etl.sources.csv import blocks, scan
from tests.sources.test_delimited import read
from tests.tables import build, rejected, spec_for, stored, write

DAYS = [date(2024, 2, 1), date(2024, 12, 25)]


def column(tmp_path, cells, **options):
    rows, bad = read(tmp_path / "t.tsv", "key\tx\n" + "".join(f"k\t{cell}\n" for cell in cells), **options)
    assert not bad
    return [row["x"] for row in rows]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "-2"], [1.5, -2]),
        (["1.234,5", "1.000"], [1234.5, 1000]),
        (["1,234.5", "1,000"], [1234.5, 1000]),
        (["1\u00a0234,5", "\u22123"], [1234.5, -3]),
        (["1,234,567", "1,234"], [1234567, 1234]),
        (["1e3", "+.5", "-inf"], [1000, 0.5, -float("inf")]),
        (["1", "NA", "n/a", "NULL", "-", "?", "#N/A", "nan", "#DIV/0!"], [1, *[None] * 8]),
        (["DE", "NA", "None", "N/A", "NULL", "?", '""'], ["DE", "NA", "None", *[None] * 4]),
        *(
            ([yes, no, ""], [True, False, None])
            for yes, no in [("TRUE", "false"), ("Yes", "no"), ("Y", "N"), ("T", "F")]
        ),
        (["NO", "NO"], ["NO", "NO"]),
        (["007", "12"], ["007", "12"]),
        (["1.2.24", "1.3.24"], ["1.2.24", "1.3.24"]),
        *(
            (cells.split("|"), DAYS)
            for cells in [
                "2024-02-01|2024-12-25",
                "2024/2/1|2024/12/25",
                "01/02/2024|25/12/2024",
                "2/1/24|12/25/24",
                "01.02.2024|25.12.2024",
                "1-Feb-24|25 December 2024",
                "Feb 1, 2024|DEC. 25 2024",
            ]
        ),
        (["01.02.2024"], DAYS[:1]),
        (
            ["2024-02-01", "2/1/2024 12:05 AM", "12/25/2024 1:02:03.5 pm"],
            [datetime(2024, 2, 1), datetime(2024, 2, 1, 0, 5), datetime(2024, 12, 25, 13, 2, 3, 500_000)],
        ),
        (["2024-02-01T01:00:00+01:00", "2024-02-01 00:00Z"], [datetime(2024, 2, 1, tzinfo=UTC)] * 2),
        (["2024-02-01T01:00Z", "2024-02-01 00:00"], ["2024-02-01T01:00Z", "2024-02-01 00:00"]),
    ],
)
def test_a_column_is_read_as_it_is_meant(tmp_path, cells, expected):
    assert column(tmp_path, cells) == expected


@pytest.mark.parametrize(
    ("cells", "message", "settled"),
    [
        (
            ["5", "1,234"],
            "line 3: `1,234` in column `x` could be either of two numbers. Set `decimal",
            [({"decimal": ","}, [5, 1.234]), ({"decimal": "."}, [5, 1234])],
        ),
        (
            ["01/01/2024", "01/02/2024"],
            "line 3: `01/02/2024` in column `x` could be either of two dates. Set `day_first",
            [({"day_first": False}, [date(2024, 1, 1), date(2024, 1, 2)])],
        ),
    ],
)
def test_a_doubt_is_refused_with_the_option_that_settles_it(tmp_path, cells, message, settled):
    with pytest.raises(etl.InputError, match=message):
        column(tmp_path, cells)
    for options, expected in [*settled, ({"types": {"x": "string"}}, cells)]:
        assert column(tmp_path, cells, **options) == expected


@pytest.mark.parametrize("part_bytes", [1, 1 << 20])
def test_a_last_row_of_totals_is_no_record(tmp_path, part_bytes):
    rows, bad = read(tmp_path / "t.csv", "kind,note,n\nTotal,,1\nb,x,2\nTotal,,3\n\n", part_bytes)
    assert ([row["n"] for row in rows], bad) == ([1, 2], [(4, "row of totals")])


def test_a_files_other_columns_settle_a_doubt(tmp_path):
    rows, _ = read(tmp_path / "t.csv", "a;b;c;d\n1.234;0,5;01/02/2024;31/01/2024\n")
    assert list(rows[0].values())[:3] == [1234, 0.5, DAYS[0]]
    with pytest.raises(etl.InputError, match="two numbers"):
        read(tmp_path / "t.csv", "a;b\n1.234;x\n")


@given(
    st.datetimes(datetime(1000, 1, 1)),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%f", "%d.%m.%Y %H:%M:%S,%f", "%B %d, %Y %I:%M:%S.%f %p"]),
)
def test_what_strftime_writes_is_read_back(time, spelling):
    assert read_times(pa.array([time.strftime(spelling)])).day_first.astype("datetime64[us]").tolist() == [time]


CELLS = st.sampled_from(
    [
        "a",
        " b ",
        "",
        " ",
        '"q"',
        '""',
        '" s"',
        '"x,y"',
        '"o""k"',
        '"two\nlines"',
        '"open',
        'in"side',
        "é",
        "x\ry",
        "\u00a0",
    ]
)


@given(
    st.lists(st.lists(CELLS, min_size=2, max_size=4), max_size=12),
    st.sampled_from(["\n", "\r\n", ",\n"]),
    st.integers(1, 60),
)
def test_arrows_parser_and_any_cut_give_what_the_plain_parser_does(tmp_path_factory, rows, end, size):
    path, text = tmp_path_factory.getbasetemp() / "any.csv", end.join(["h1,h2,h3", *map(",".join, rows), "z,z,z"])
    options = {
        "delimiter": ",",
        "header": True,
        "columns": ["h1", "h2", "h3"],
        "types": dict.fromkeys(["h1", "h2", "h3"], "string"),
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "RANGE_BYTES", 2 * size)
        found = read(path, text, size, **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_regular", lambda *_: None)
        assert found == read(path, **options)


@pytest.mark.slow
def test_a_large_file_is_scanned_on_the_cluster_and_a_late_surprise_has_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(scan, "RANGE_BYTES", 1 << 20)
    rows = [
        [n, "" if n < 150_000 else "late", f"one\n{n},,three,4" if n % 1000 == 0 else "x" * 40, n]
        for n in range(200_000)
    ]
    rows[190_001][3] = "oops"
    with (tmp_path / "raw").open("w", newline="") as file:
        csv.writer(file).writerows([["row", "late", "note", "n"], *rows[:199_000], ["short"], *rows[199_000:]])
    features = {name: {"type": "copy", "column": name} for name in ("row", "late", "note")}
    with pytest.raises(etl.SpecError, match=r"It is text because .*raw, line 190194 holds `oops`. With `types"):
        build(tmp_path, features | {"n": {"type": "number", "column": "n"}})
    data = build(tmp_path, features)
    assert [(row["row"], row["unit"], row["reason"]) for row in rejected(data)] == [(199_201, "line", "malformed row")]
    assert list(zip(*stored(data, by="row").to_pydict().values(), strict=True)) == [
        (n, a or None, b) for n, a, b, _ in rows
    ]


def test_files_are_typed_together_and_headers_may_differ_in_case_or_be_absent(tmp_path):
    (tmp_path / "raw").mkdir()
    for name, text in {
        "a": "Row,ZIP,Country\n0,10115,NA\n",
        "b": "row,zip,country\n1,01067,DE\n",
        "c": "2,5,FR\n3,6,FR\n",
    }.items():
        (tmp_path / "raw" / f"{name}.csv").write_text(text)
    result = etl.build(
        spec_for(tmp_path, {name: {"type": "copy", "column": name} for name in ("row", "Zip", "country")}),
    )
    found = stored(etl.Dataset(result.uri), by="row").to_pydict()
    assert (found["Zip"], found["country"]) == (["10115", "01067", "5", "6"], ["NA", "DE", "FR", "FR"])
    assert any("`country` holds `NA`, which is kept as text" in note for note in result.notes)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("1,a\n2,b\n", ["column_1", "column_2"]),
        ("land,2019,2020,2021\na,1,2,3\n", ["land", "2019", "2020", "2021"]),
        ("a,b\nc,d\n", ["a", "b"]),
    ],
)
def test_a_header_is_told_from_data(tmp_path, text, names):
    assert list(read(tmp_path / "t.csv", text)[0][0]) == names


def test_what_passes_a_limit_is_refused(tmp_path):
    with pytest.raises(etl.InputError, match="line 1: more than 100,000 columns"):
        read(tmp_path / "wide.csv", "a," * 100_001)
    deep = 1
    for _ in range(70):
        deep = {"in": deep}
    write(tmp_path / "raw" / "a", pa.table({"deep": [deep], "x": [1]}), store_schema=False)
    with pytest.raises(etl.InputError, match="`deep` is nested more than 64 levels"):
        build(tmp_path, {"x": {"type": "copy", "column": "x"}})


def test_the_expected_values_of_parquets_delta_encodings(real_data):
    from tests.sources.test_parquet import read as read_parquet

    paths = sorted((real_data / "parquet-testing").glob("*_expect.csv"))
    assert len(paths) == 4
    for path in paths:
        expected = list(csv.reader(path.read_text().splitlines()))[1:]
        table = read_parquet(str(path).replace("_expect.csv", ".parquet"))
        assert [["" if v is None else str(v) for v in row.values()] for row in table.to_pylist()] == expected
