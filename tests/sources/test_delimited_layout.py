import csv
import gzip
import io
import json
import random
import re

import pytest

import etl
from etl.errors import InputError
from etl.sources.base import Probing, Request
from etl.sources.csv import scan
from etl.sources.csv.format import Delimited
from etl.sources.listing import list_files
from tests.sources.test_delimited import read

HEADER = "name,height,weight\n"
BODY = "".join(f"p{n},{150 + n},{50.5 + n}\n" for n in range(8))
ROWS = [{"name": f"p{n}", "height": 150 + n, "weight": 50.5 + n} for n in range(8)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


def written(rows, **options):
    sink = io.StringIO()
    csv.writer(sink, **options).writerows(rows)
    return sink.getvalue()


def as_spark_writes(rows, delimiter=","):
    def cell(text):
        plain = not re.search(f'["\n{delimiter}]', text)
        return text if plain else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'

    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


def cells(found):
    rows, bad = found
    assert bad == []
    return [list(row.values()) for row in rows]


@pytest.mark.parametrize(
    "preamble",
    [
        "Sales report,,\nPeriod:,Jan 2024,\n,,\n",
        "Period:,Jan 2024,\n",
        "Period:,Jan 2024,Feb 2024\n",
        "Period,Jan 2024\nAuthor,Ann\n",
        "Period,Jan 2024,\nAuthor,Ann,\nRows,8,\n",
        "Made,by,a,wide,tool\n\n",
        ",Body,\n",
        "".join(f"Setting {n}:,{n}\n" for n in range(12)),
    ],
)
def test_a_preamble_is_passed_over(path, preamble):
    assert read(path, preamble + HEADER + BODY) == (ROWS, [])


@pytest.mark.parametrize("preamble", ["Period:,Jan 2024\n", "Author,\nPeriod:,2024\n\n", "Author:,Ann\n\n"])
def test_a_preamble_as_wide_as_a_table_of_text(path, preamble):
    assert read(path, preamble + "a,b\nx,y\nz,w\n") == ([{"a": "x", "b": "y"}, {"a": "z", "b": "w"}], [])


def test_a_preamble_without_a_header(path):
    assert cells(read(path, "Period:,Jan 2024\n" + BODY)) == [list(row.values()) for row in ROWS]


@pytest.mark.parametrize(
    ("top", "line", "lines"),
    [
        (HEADER + ",cm,kg\n", 2, [2]),
        (HEADER + "text,cm,cm\n", 2, [2]),
        (HEADER + "-,[cm],\n", 2, [2]),
        ("Sizes\n\n" + HEADER + ",cm,kg\n", 4, [4]),
        (
            HEADER + 'Your name?,"How tall\nare you?",How heavy?\n' + ",".join(['"{""ImportId"":""Q1""}"'] * 3) + "\n",
            2,
            [2, 4],
        ),
    ],
)
def test_further_header_rows_stop_with_the_option_that_reads_them(path, top, line, lines):
    with pytest.raises(InputError, match=rf"line {line}: .*`skip_rows: {re.escape(str(lines))}`"):
        read(path, top + BODY)
    assert read(path, skip_rows=lines) == (ROWS, [])


@pytest.mark.parametrize(
    ("top", "lines"),
    [
        (",size,size\n,mean,max\nname,,\n", [2, 3]),
        ("person,size,size\nname,height,weight\n", [2]),
        ("name,size,\n,height,weight\n", [2]),
        ("name,size,size\n,2023,2024\n", [2]),
        (",2023,2024\nname,height,weight\n", [2]),
    ],
)
def test_a_header_of_two_rows_is_not_taken_for_data(path, top, lines):
    with pytest.raises(InputError, match=rf"line 2: .*`skip_rows: {re.escape(str(lines))}`"):
        read(path, top + BODY)
    assert read(path, skip_rows=lines, columns=list(ROWS[0]), header=True) == (ROWS, [])


def test_a_header_that_fits_no_row_is_named(path):
    with pytest.raises(InputError, match=r"line 1: .*2 names for rows of 3 cells.*`skip_rows`"):
        read(path, "by,Ann\n" + "".join(f"a{n},b{n},c{n}\n" for n in range(9)))


def test_a_declared_type_settles_a_doubtful_row(path):
    content = HEADER + "q,tall,heavy\n" + BODY
    assert read(path, content, types={"height": "integer", "weight": "float"}) == (
        ROWS,
        [(2, "field of the wrong type")],
    )
    assert len(read(path, types={"height": "string", "weight": "string"})[0]) == 9
    assert len(read(path, missing=["tall", "heavy"])[0]) == 9


@pytest.mark.parametrize(
    "content",
    [
        HEADER + "q,absent,absent\n" + BODY,
        HEADER + "q,,\nr,N/A,-\n" + BODY,
        HEADER + "q,unknown,7\n" + BODY,
        HEADER + "q,<5,$3\n" + BODY,
        HEADER + BODY + "q,,\n",
        HEADER + "Total,1,2\n" + BODY + "Total,3,4\n",
        "Name:,Height:,Weight:\n" + BODY,
        "Name:,Height,Weight\n" + BODY,
        "Year:,2022,2023,2024\na,1,5,2\nb,4,4,9\n",
        "name,height,\nq,1,\nr,2,\n" + BODY,
        "a,b,\nq,x,\nr,y,note\ns,z,\n",
        "who,said\nAnn:,hi\nBob:,at 5\n",
        "name,type\nid,int\nname,text\nage,int\n",
        "word,count\nword,3\nword,4\ncount,5\n",
        'id,text\n1,a\n2,"b\n\nSource: c"\n',
        "text\nfirst\nsecond\n\nNote: third\n",
    ],
)
def test_an_ordinary_file_keeps_its_header_and_every_row(path, content):
    header, *expected = filter(None, csv.reader(io.StringIO(content)))
    rows, bad = read(path, content)
    assert (next(iter(rows[0])), len(rows), bad) == (header[0], len(expected), [])


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_skip_rows_counts_the_lines_of_the_file(path, compress, monkeypatch):
    monkeypatch.setattr(scan, "RANGE_BYTES", 50)
    assert read(path, compress(('a,"b\n\n1,2,3\n' + HEADER + BODY).encode()), skip_rows=3) == (ROWS, [])
    content = "\ufeffx,y,z\n" + HEADER + BODY.replace("p6", "no,such,row\np6") + "nor,this,one"
    assert read(path, compress(content.encode()), 30, skip_rows=[1, 9, 12, 99]) == (ROWS, [])


@pytest.mark.parametrize("value", [-1, [0], True, "first"])
def test_skip_rows_takes_only_counts_and_line_numbers(value):
    with pytest.raises(ValueError, match="skip_rows"):
        Delimited(skip_rows=value)


@pytest.mark.parametrize("part_bytes", [20, 1 << 20])
@pytest.mark.parametrize(
    ("footer", "bad"),
    [
        ("Total,1228,432\n", [(10, "row of totals")]),
        ("Total,,432\n,,\nAll are adults,,", [(10, "row of totals"), (12, "note below the table")]),
        ("Source: census,,\nMade:,2024-01-05,\n", [(10, "note below the table"), (11, "note below the table")]),
        ("\nAll are adults,,\nEnd\n", [(11, "note below the table"), (12, "malformed row")]),
    ],
)
def test_a_footer_is_rejected_and_changes_no_type(path, footer, bad, part_bytes):
    for compress in (bytes, gzip.compress):
        assert read(path, compress((HEADER + BODY + footer).encode()), part_bytes) == (ROWS, bad)


SALES = "day,shop,city,count,amount,note\n" + "".join(f'{n},s,Oslo,3,"$1,000.50",\n' for n in range(40))


@pytest.mark.parametrize(
    "content",
    [
        SALES + ',,Grand Total,120,"$40,020.00",',
        SALES + ',,,120,"$40,020.00",',
        SALES + 'Total for March,,,120,"$40,020.00",',
        "day;shop;city;count;amount\n" + "1;s;Oslo;3;1.000,50 €\n" * 40 + "Summe;;;120;40.020,00 €",
        ",id,count\n,1,1\n,2,2\n,3,2\n,Total,5",
        "id,count,amount\nTotal,0,0.0",
        "brand,litres\nShell,10\nBP,25\nEsso,7\nTotal,42",
        "brand,litres\nShell,10\nBP,25\nEsso,7\n,42",
        "city,count\n" + "Oslo,1\nRome,2\n" * 200 + "Summe,600",
    ],
)
def test_a_last_row_of_totals_is_rejected(path, content):
    rows, bad = read(path, content + "\n", header=True)
    assert (len(rows), bad) == (content.count("\n") - 1, [(content.count("\n") + 1, "row of totals")])


@pytest.mark.parametrize(
    "content",
    [
        "brand,litres\nShell,10\nBP,25\nEsso,7\nTotal,12",
        "brand,litres\n" + "Shell,10\nBP,25\n" * 200 + "Total,12",
        "brand,litres\nTotal,12",
        "brand,litres\nShell,10\nBP,25\nEsso,7\n,12",
        "brand,litres,note\nShell,10,\nBP,25,new\nTotal,12,",
        "a,b,c\n1,2,3\n1,5,6\n1,1,1\n3,,9",
        SALES + '40,s,Total,3,"$1,000.50",',
    ],
)
def test_a_last_row_that_only_resembles_totals_is_data(path, content):
    rows, bad = read(path, content + "\n", header=True)
    assert (len(rows), bad) == (content.count("\n"), [])


@pytest.mark.parametrize("part_bytes", [20, 1 << 20])
@pytest.mark.parametrize("name", ["p{}", '"p{}"'])
def test_whitespace_and_comments(path, name, part_bytes):
    lines = [f"{name.format(n)} {150 + n} {50.5 + n}" for n in range(8)]
    lines[2:5] = [lines[2].replace(" ", " \t "), "# in 2024\n", f"  {lines[3]}  ", f"{lines[4]} # guessed"]
    content = "\n".join(["# a b c", "name height weight", *lines, "q 1", "name  height weight"])
    bad = [(13, "malformed row"), (14, "repeated header")]
    assert read(path, content, part_bytes, delimiter="whitespace", comments="#") == (ROWS, bad)
    assert read(path, "% a,b,c\n" + HEADER + BODY.replace("p4", "%,1,2\np4"), part_bytes, comments="%") == (ROWS, [])


def test_a_note_below_a_long_column_of_numbers(path):
    rows, bad = read(path, "n,v\n" + "".join(f"{n},x\n" for n in range(20_000)) + "Figures are rounded,\n")
    assert ([row["n"] for row in rows], bad) == (list(range(20_000)), [(20_002, "note below the table")])


@pytest.mark.parametrize("seed", range(4))
def test_text_without_a_header_loses_no_row(path, seed):
    pick = random.Random(seed).choice
    for rows in (
        [[pick(["red", "green", "blue"]), pick(["small", "big"]), pick(["cat", "dog"])] for _ in range(300)],
        [[f"review {n}, in short", pick(["good", "bad"])] for n in range(30)],
        [pick([["cat", "animal"], ["oak", "plant"]]) for _ in range(60)],
        [[pick(["red", "green", "blue"])] for _ in range(60)],
    ):
        assert cells(read(path, written(rows))) == rows


@pytest.mark.parametrize("body", ["red,big\nblue,small\nred,small\n" * 10, "ann,oslo\nbob,rome\n", "a,1\nb,2\n"])
def test_the_header_of_concatenated_files_stays_a_header(path, body):
    rows, bad = read(path, "".join("x,y\n" + body.replace("n", "n" * n) for n in (1, 2, 3)))
    assert (list(rows[0]), len(rows)) == (["x", "y"], 3 * body.count("\n"))
    assert [reason for _, reason in bad] == ["repeated header"] * 2


def test_a_spec_that_takes_a_value_for_a_name_is_stopped(path, tmp_path):
    path.write_text("red,big\nred,small\nblue,big\n" * 5)
    spec = {
        "source": str(path),
        "output": str(tmp_path / "out"),
        "features": {"v": {"type": "category", "column": "red"}},
    }
    with pytest.raises(InputError, match=r"line 1: `red,big` looks like data.*`columns`"):
        etl.build(spec)


@pytest.mark.parametrize("delimiter", [",", "\t"])
@pytest.mark.parametrize("plain_rows", [0, 400])
@pytest.mark.parametrize("seed", range(3))
def test_either_escape_is_read_wherever_it_first_comes(path, monkeypatch, seed, plain_rows, delimiter):
    monkeypatch.setattr(scan, "RANGE_BYTES", 1000)
    generator = random.Random(seed)
    texts = ["<" + "".join(generator.choices('ab,;\t"\\' + "\n" * seed, k=generator.randrange(8))) for _ in range(40)]
    texts = [text.strip() for text in [*texts, "C:\\a, b\\", json.dumps({"a": 'x"y', "b": "\\"}), 'ends in 7"']]
    rows = [[f"r{n}", text] for n, text in enumerate(["plain"] * plain_rows + texts)]
    for write in (as_spark_writes, written):
        assert cells(read(path, write([["id", "text"], *rows], delimiter=delimiter), 300)) == rows


@pytest.mark.parametrize("text", ['a 5" nail, bent', 'ends in 7"', '"', 'a",b', 'one\ntwo "2"', '\\"\\'])
def test_a_single_backslash_quote(path, text):
    rows = [[f"r{n}", text if n == 250 else "a, b"] for n in range(260)]
    assert cells(read(path, as_spark_writes([["id", "text"], *rows]))) == rows


def test_windows_paths_beside_a_malformed_row_keep_their_backslashes(path):
    rows = [["a", "C:\\data\\"], ["b", "\\\\server\\share\\"]]
    found, bad = read(path, written([["id", "folder"], *rows], quoting=csv.QUOTE_ALL) + 'c,"5\\" nail"\n')
    assert ([list(row.values()) for row in found], bad) == (rows, [(4, "malformed row")])


def test_the_part_files_of_a_table_share_their_escape(tmp_path):
    texts = {"other.csv": "\\\\a, b", "part-0.csv": 'say "a"', "part-1.csv": "C:\\a, b"}
    for name, text in texts.items():
        (tmp_path / name).write_text(
            (written if name == "other.csv" else as_spark_writes)([["n", "text"], ["1", text]])
        )
    files, source = list_files({"train": [str(tmp_path)]}, {}, "/nowhere"), Delimited()
    probes = zip(files, source.probe_all(files, Probing(1 << 20, {})), strict=True)
    batches = [next(source.read(file, probe.parts, Request(probe.schema, 1 << 20))) for file, probe in probes]
    assert [batch.rows["text"][0].as_py() for batch in batches] == list(texts.values())
    assert cells(read(tmp_path / "part-1.csv", escape="\\")) == [[1, "C:\\a, b"]]


def test_a_dated_line_above_a_table_of_text(path):
    assert read(path, "Period,Jan 2024,\na,b,c\nx,y,z\n") == ([{"a": "x", "b": "y", "c": "z"}], [])
