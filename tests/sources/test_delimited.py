import csv
import gzip
import io
import json

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.csv.format import Delimited
from etl.sources.listing import list_files

CLEAN = "id,name,size\n1,café,1.5\n2,b c,\n"
ROWS = [{"id": 1, "name": "café", "size": 1.5}, {"id": 2, "name": "b c", "size": None}]


def read(path, content=None, part_bytes=1 << 20, **options):
    """The rows, and the line and reason of each bad one. Every part is read by itself."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    [file], source = list_files({"train": [str(path)]}, {}, "/nowhere"), Delimited(**options)
    probe = source.probe(file, part_bytes, {})
    batches = [own for part in probe.parts for own in source.read(file, [part], Request(probe.schema, 1 << 20))]
    rows = [row for own in batches for row in own.rows.select(probe.schema.names).to_pylist()]
    return rows, [(bad.position, bad.reason) for own in batches for bad in own.bad]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *(CLEAN.replace(",", mark) for mark in ("\t", ";", "|", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n,,\n", ",\n")),
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(title + CLEAN for title in ("Sizes\n\n", "Sizes,,\n", "sep=,\n", "# made by hand, today\n")),
        gzip.compress(CLEAN.encode(), mtime=0),
        CLEAN.rstrip(),
        CLEAN.replace("c,\n", "c,N/A\n"),
        '"id","name","size"\n"1","café","1.5"\n"2", "b c" ,""\n',
    ],
)
def test_a_file_as_people_save_it(tmp_path, content):
    assert read(tmp_path / "t.csv", content) == (ROWS, [])


@given(
    st.lists(st.lists(st.text('ab ,;\t"\n\ré', max_size=8).map("<{}>".format), min_size=3, max_size=3), min_size=1),
    st.sampled_from(",;"),
    st.integers(1, 80),
)
def test_what_the_csv_module_writes_is_read_back_at_any_cut(tmp_path_factory, rows, delimiter, part_bytes):
    sink = io.StringIO()
    csv.writer(sink, delimiter=delimiter).writerows([["a", "b", "c"], *rows])
    found = read(tmp_path_factory.getbasetemp() / "cut.csv", sink.getvalue(), part_bytes, delimiter=delimiter)
    assert found == ([dict(zip("abc", row, strict=True)) for row in rows], [])


def test_types_hold_for_the_whole_file_and_lose_nothing(tmp_path):
    head = "late,zip,country,long,flag,real\n" + ",10115,DE,1,true,1\n" * 10_000
    rows, _ = read(tmp_path / "t.csv", head + "text,01067,NA,12345678901234567890,FALSE,2.5e3\n", 4096)
    assert len(rows) == 10_001
    assert list(rows[0].values()) == [None, "10115", "DE", "1", True, 1.0]
    assert list(rows[-1].values()) == ["text", "01067", "NA", "12345678901234567890", False, 2500.0]


def test_a_float_may_end_with_its_point(tmp_path):
    assert read(tmp_path / "a.csv", "id,x\n1,0.5\n2,5.\n")[0] == [{"id": 1, "x": 0.5}, {"id": 2, "x": 5.0}]


def test_bad_rows_spoil_only_themselves(tmp_path):
    content = 'a,b\n1,é\n2\n3,y,z\n4,"open\n5,é\na,b\n6,"fine"\n'.encode() + b"7,\xff\n"
    rows, bad = read(tmp_path / "t.csv", content)
    assert [row["a"] for row in rows] == [1, 5, 6]
    assert bad == [*((line, "malformed row") for line in (3, 4, 5)), (7, "repeated header"), (9, "wrong encoding")]


@pytest.mark.parametrize("texts", [['"Go," he said.', "plain"], ['"It begins', "goes on", 'and ends"']])
def test_bare_quotes_in_a_tsv_stay_text(tmp_path, texts):
    content = "n\ttext\n" + "".join(f"{n}\t{text}\n" for n, text in enumerate(texts))
    assert [row["text"] for row in read(tmp_path / "t.tsv", content)[0]] == texts


def test_a_quoted_tsv_is_unquoted(tmp_path):
    assert read(tmp_path / "t.tsv", 'n\ttext\n1\t"two\nlines, ""said"""\n')[0] == [
        {"n": 1, "text": 'two\nlines, "said"'}
    ]


@pytest.mark.parametrize("header", [None, False])
@pytest.mark.parametrize("title", ["", "Sizes\n", "Sizes,,\n", "# by hand\n"])
def test_without_a_header_a_sparse_first_row_is_no_title(tmp_path, header, title):
    rows, bad = read(tmp_path / "t.csv", f"{title}1,,\n2,,\n3,3,7\n4,4,7\n5,5,7\n", header=header)
    assert ([tuple(row.values()) for row in rows[:3]], bad) == ([(1, None, None), (2, None, None), (3, 3, 7)], [])


def test_without_a_header_no_first_row_is_lost_in_silence(tmp_path):
    rows, bad = read(tmp_path / "t.csv", "a\nb,,\nc,3,7\nd,4,7\ne,5,7\n")
    assert ([row["column_1"] for row in rows], bad) == (list("bcde"), [(1, "malformed row")])


def test_no_header_and_declared_types(tmp_path):
    found = read(tmp_path / "t", "1,007\n2,x\n", columns=["a", "b"], types={"a": "string", "b": "integer"})
    assert found == ([{"a": "1", "b": 7}], [(2, "field of the wrong type")])


def test_another_alphabet_needs_its_encoding(tmp_path):
    content = "a,b\n1,广州市房地产\n".encode("gbk")
    with pytest.raises(InputError, match="Name its `encoding`"):
        read(tmp_path / "t.csv", content)
    assert read(tmp_path / "t.csv", content, encoding="gbk")[0] == [{"a": 1, "b": "广州市房地产"}]


def test_csv_spectrum(real_data):
    paths = sorted((real_data / "csv/csvs").iterdir())
    assert len(paths) == 11
    for path in paths:
        expected = json.loads((real_data / "csv/json" / f"{path.stem}.json").read_text())
        assert read(path, types=dict.fromkeys(expected[0], "string")) == (expected, []), path.name


def test_a_file_without_an_extension_builds(tmp_path):
    (tmp_path / "table").write_text(CLEAN + "3,d,4\n" * 20 + "broken\n")
    features = {"size": {"type": "number", "column": "size"}, "name": {"type": "category", "column": "name"}}
    spec = {"source": str(tmp_path / "table"), "output": str(tmp_path / "out"), "features": features}
    result = etl.build(spec)
    assert result.accounts.stored == 22
    assert result.examples["malformed row"].endswith("table, line 24: 1 cells for 3 columns: broken")
    assert pa.array(etl.Dataset(tmp_path / "out").vocabulary("name")).drop_null().to_pylist() == ["d", "b c", "café"]


def test_adult_as_distributed(real_data):
    rows, bad = read(real_data / "tables/adult/adult.test", columns=list("abcdefghijklmno"))
    assert (len(rows), bad) == (16_281, [])
    assert [rows[0][name] for name in "abo"] == [25, "Private", "<=50K."]
