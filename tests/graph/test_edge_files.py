"""Edge lists as people write them."""

import bz2
import csv
import gzip
import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.csv import blocks
from etl.sources.edges.format import Edges
from etl.sources.listing import list_files
from tests.graph.graphs import SetUpGraph

PATH = {("1", "20"), ("20", "300"), ("300", "1")}
WEIGHTED = {("a", "b"): 0.25, ("a", "c"): 0.75, ("b", "c"): 1}


def read(tmp_path, content, walks=None, **options):
    path = tmp_path / "edges"
    if isinstance(content, dict):
        pq.write_table(pa.table(content), path, row_group_size=2)
    else:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return SetUpGraph(path, walks={"directed": True, "p": 2, **(walks or {})}, **options)


@pytest.mark.parametrize(
    "content",
    [
        "1 20\n20 300\n300 1",
        "1\t20\r\n20\t300\r\n300\t1\r\n",
        "1,20\r20,300\r300,1\r",
        "1, 20,\n20 ,300,\n,,\n300,1,\n",
        "  1    20\n 20 \t300\n300\t\t1  # closes the ring\n",
        "1\t20\n20 300\n300\t1\n",
        "# from to\n% 3 3\n\n1;20\n#9;9\n20;300\n \n300;1\n\n",
        "source,target\n1,20\n20,300\n300,1\n",
        "Target\tSource\n20\t1\n300\t20\n1\t300\n",
        "id,src,dst,note\n0,1,20,x\n1,20,300\n2,300,1,z\n",
        ",a,b\n0,1,20\n1,20,300\n2,300,1\n",
        "node a\tnode b\n1\t20\n20\t300\n300\t1\n",
        '"from","to"\n"1","20"\n"20","300"\n"300","1"\n',
        '"1" "20"\n % quoted\n"20" "300"\n"300" "1"\n',
        "sep=;\n1;20\n20;300\n300;1\n",
        "1 20 {}\n20 300 {}\n300 1 {'color': 'red', 'n': 3}\n",
        "%%MatrixMarket matrix coordinate pattern general\n300 300 3\n1 20\n20 300\n300 1\n",
        "\ufeff1 20\n20 300\n300 1\n",
        "\ufeffsource,target\n1,20\n20,300\n300,1\n".encode("utf-16-le"),
        gzip.compress(b"1 20\n20 3", mtime=0) + gzip.compress(b"00\n300 1\n", mtime=0),
        bz2.compress(b"u v\n1 20\n20 300\n300 1\n"),
        {"a": [1, 20, 300], "b": [20.0, 300.0, 1.0]},
        {"id": [0, 1, 2], "to": ["20", "300", "1"], "from": pa.array(["1", "20", "300"]).dictionary_encode()},
        {
            "a": [b"1", b"20", b"300"],
            "b": pa.array(["20", "300", "1"], pa.large_string()),
            "__index_level_0__": [5, 6, 7],
        },
    ],
)
def test_one_graph_in_many_forms(tmp_path, content):
    graph = read(tmp_path, content)
    assert (set(graph.arcs), graph.names, graph.bad, graph.accounts.read) == (PATH, ["1", "20", "300"], [], 3)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("a b 1\na c 3\nb c .5\n", {}),
        ("a,b,1e0\na,c,+3.\nb,c,5E-1\n", {}),
        ("Weight,Source,Target\n1,a,b\n3,a,c\n2,b,c\n", {}),
        ("user item weight\na b 1\na c 3\nb c 2\n", {}),
        ("a b {}\na c {'n': 1, 'weight': 3.0}\nb c {'weight': np.float64(2.0), 'n': 1}\n", {}),
        ("a b 1 1700000000\na c 3 1700000000\nb c 2 1700000000\n", {"walks": {"weighted": True}}),
        ("9|b|1|a\n9|c|3|a\n9|c|2|b\n", {"delimiter": "|", "source_column": 4, "target_column": 2, "weight_column": 3}),
        ("1,a,b\n3,a,c\n2,b,c\n", {"columns": ["weight", "x", "y"]}),
        ("x,y,n\na,b,1\na,c,3\nb,c,2\n", {"header": True, "weight_column": "n"}),
        ("a b\na c\na c\nb c\na c\n", {"walks": {"duplicates": "sum"}}),
        ("a b 1\na c 2\na c 3\nb c 1\nb a 0\n", {}),
        ({"x": list("aab"), "y": list("bcc"), "weight": [Decimal("1.0"), Decimal("3.0"), Decimal("2.5")]}, {}),
        ({"x": list("aab"), "y": list("bcc"), "n": ["1", "3", "2"]}, {"walks": {"weighted": True}}),
    ],
)
def test_weights(tmp_path, content, options):
    graph = read(tmp_path, content, **options)
    assert (graph.arcs, graph.bad) == (pytest.approx(WEIGHTED), [])


@pytest.mark.parametrize(
    ("content", "options", "arcs"),
    [
        ("New York\tSan José\n", {}, {("New York", "San José")}),
        ('"Lee, A.","say ""hi"""\n', {}, {("Lee, A.", 'say "hi"')}),
        ('"New York" Boston\n', {}, {("New York", "Boston")}),
        ('"Weird Al" Y\tB\n', {}, {('"Weird Al" Y', "B")}),
        ("a\xa0,b\n", {}, {("a\xa0", "b")}),
        ("007 7\nNA null\n", {}, {("007", "7"), ("NA", "null")}),
        (f"{2**64 + 1} {2**64}\n", {}, {(str(2**64 + 1), str(2**64))}),
        ("#a #b\n", {"comments": ""}, {("#a", "#b")}),
        ("u v\nv w\n", {}, {("u", "v"), ("v", "w")}),
        ("start end\nend start\n", {}, {("start", "end"), ("end", "start")}),
        ("node1 node2\nnode3 node4\n", {}, {("node1", "node2"), ("node3", "node4")}),
        ("protein1 protein2\nP53 MDM2\n", {}, {("P53", "MDM2")}),
        ("user,item\nann,tea\n", {}, {("ann", "tea")}),
        ("parent child\nchild toy\n", {}, {("parent", "child"), ("child", "toy")}),
        ("#tags of users\nann #tea\n", {}, {("ann", "#tea")}),
        ("u v\n1 2\n", {"header": False}, {("u", "v"), ("1", "2")}),
        ("a b 1700000000\n", {"walks": {"weighted": False}}, {("a", "b")}),
    ],
)
def test_names_stay_as_written(tmp_path, content, options, arcs):
    graph = read(tmp_path, content, **options)
    assert (set(graph.arcs), graph.bad) == (arcs, [])


BAD_LINES = {
    b"a,b,-1": "negative weight",
    b"a,b,heavy": "weight is not a number",
    b"a,b,nan": "weight is not a number",
    b"a,b,1\xff": "weight is not a number",
    b"a,b,inf": "infinite weight",
    b"a,b,1e999": "infinite weight",
    b"a,b": "missing weight",
    b"a,,1": "missing node",
    b"a": "missing node",
    b"a,b,1,5": "too many fields",
    b'"a,b,1': "unpaired quote",
    b'a",b,1': "unpaired quote",
    b"caf\xe9,b,1": "wrong encoding",
    b"source,target,weight": "repeated header",
}


@pytest.mark.parametrize("part_bytes", [41, 47, 64, 101, 1 << 20])
@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_a_bad_line_is_reported_with_its_number_wherever_the_file_is_cut(tmp_path, part_bytes, mark):
    lines, wanted = ["A title «in UTF-8»".encode(), b"source,target,weight"], [(1, "line above the header")]
    for number, (line, reason) in enumerate(BAD_LINES.items()):
        lines += [b"# comment", b"", b"n%d,m,2" % number, b"m,n%d,1" % number, line]
        wanted.append((len(lines), reason))
    graph = read(tmp_path, mark + b"\r\n".join(lines), part_bytes=part_bytes)
    assert graph.bad == wanted
    assert graph.accounts.kept == 2 * graph.accounts.counters["comment lines"] == 2 * len(BAD_LINES)
    assert graph.accounts.read == graph.accounts.kept + len(wanted)
    assert "a" not in graph.names


def test_bad_parquet_rows(tmp_path):
    columns = {"a": [1, None, 3, 4, 5, 6], "b": [2, 2, np.nan, 2, 2, 2], "weight": [1, 1, 1, None, -2, np.nan]}
    reasons = ["missing node", "missing node", "missing weight", "negative weight", "weight is not a number"]
    assert read(tmp_path, columns).bad == list(enumerate(reasons, 1))


def test_a_decimal_comma_is_no_delimiter(tmp_path):
    graph = read(tmp_path, "a b 0,5\nb c 1,5\nc d 2\n")
    assert graph.bad == [(1, "weight is not a number"), (2, "weight is not a number")]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("a b 1700000000\n", {}, "not clear whether the third, such as '1700000000', is a weight"),
        ("paris capital_of france\n", {}, "not clear whether the third"),
        ("1 2 1 5\n", {}, "the lines have 4 fields"),
        ("id,user,item\n1,2,3\n", {}, "not clear which of `id`, `user`, `item` are an edge's ends"),
        ("target,weight\na,2\n", {}, "not clear which of `target`, `weight`"),
        ("source,target\n1,2\n", {"walks": {"weighted": True}}, "no column .* is clearly the weight"),
        ("source,target,weight\n1,2,1\n", {"weight_column": "wieght"}, "Did you mean `weight`"),
        ("# c\n1|2\n", {}, r"line 2: an edge needs two nodes, but '1\|2' is one field"),
        ("ann #tea\n#tea #jam\n", {}, "line 2: the line looks like a comment, but it starts with the node `#tea`"),
        ("a b -1\n", {}, "(?s)no edges are left.*negative weight .*line 1: '-1'"),
        ("a a\n", {"walks": {"self_loops": "drop"}}, "(?s)no edges are left.*1 filtered: self-loop"),
        ("1 2\n".encode("utf-16-le"), {}, "without a byte order mark"),
        pytest.param("1 2\n" + "3" * (3 << 20), {}, "longer than 1 MiB", id="long"),
        (gzip.compress(b"1 2\n" * 9, mtime=0)[:-12], {}, "damaged or cut off"),
        ({"a": [[1]], "b": [2]}, {}, "column `a` holds list"),
        ({"a": [1], "b": [2], "weight": [True]}, {}, "column `weight` holds bool, not weights"),
    ],
)
def test_what_cannot_be_read_or_is_ambiguous_is_refused(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content, **options)


def test_the_notes_say_how_a_file_was_read(tmp_path):
    [how, _] = read(tmp_path, "# c\nfrom;to;weight\n1;2.0;3\n").result.notes
    assert how.endswith(
        "was read as fields between semicolons with a header on line 2: edges from `from` to `to`, weighted by "
        "`weight`. Names are text, so `2.0` and `2` are different nodes."
    )


def test_a_folder_may_mix_forms_but_not_weights(tmp_path):
    (tmp_path / "a.csv").write_text("source,target\n1,20\n")
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(b"20 300\n", mtime=0))
    (tmp_path / "c.txt").write_text("# nothing today\n")
    pq.write_table(pa.table({"a": [300], "b": [1]}), tmp_path / "d.parquet")
    assert set(SetUpGraph(tmp_path, walks={"directed": True}).arcs) == PATH
    (tmp_path / "e.txt").write_text("1 300 0.5\n")
    for part_bytes in (4, 1 << 20):
        (tmp_path / "a.csv").write_text("1,20\n")
        with pytest.raises(InputError, match=r"e\.txt has weights and .* has none"):
            SetUpGraph(tmp_path, part_bytes=part_bytes)


def records_of(path, text, **options):
    """The edges, and the line and reason of each other record."""
    path.write_text(text)
    [file], source = list_files({"train": [str(path)]}, {}, "/nowhere"), Edges(header=False, **options)
    probe = source.probe(file, 1 << 20, {})
    batches = list(source.read(file, probe.parts, Request(probe.schema, 1 << 20)))
    edges = [list(row.values()) for batch in batches for row in batch.rows.to_pylist()]
    return edges, [(bad.position, bad.reason) for batch in batches for bad in batch.bad]


NAME = st.text('ab,"; é', min_size=1).filter(lambda text: text == text.strip())


@given(st.lists(NAME, min_size=2, max_size=2))
def test_names_are_those_that_the_csv_module_wrote(tmp_path, names):
    for delimiter in ",; ":
        csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(names)
        found = records_of(tmp_path / "e", text.getvalue(), delimiter=delimiter.strip() or "whitespace")
        assert found == ([names], [])


@given(
    st.lists(st.text('a1,"\t {#\xa0', max_size=7), min_size=3, max_size=3), st.sampled_from(["whitespace", ",", "\t"])
)
def test_regular_blocks_are_read_as_others_are(tmp_path, lines, delimiter):
    first = "x y 1\n".replace(" ", delimiter if len(delimiter) == 1 else " ")
    for line in lines:
        arguments = {"text": first * 2 + line, "delimiter": delimiter, "walks": {"weighted": False}}
        found = records_of(tmp_path / "e", **arguments)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(blocks, "_regular", lambda *_: None)
            assert records_of(tmp_path / "e", **arguments)[0] == found[0]
