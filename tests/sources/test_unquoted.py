"""The compiled loops for delimited text, against the parser that reads line by line."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from etl.errors import InputError
from etl.sources.base import Request
from etl.sources.csv import blocks, format, scan
from etl.sources.csv.format import Delimited
from etl.sources.listing import list_files

pytestmark = pytest.mark.slow

INTEGERS = st.integers(0, 15).flatmap(lambda digits: st.integers(-(10**digits), 10**digits)).map(str) | st.just("")
WORDS = st.sampled_from(["a", "No", "0a1b2c3d", "two words", "é", "x" * 17, "y" * 70, ""])
ODD = st.sampled_from(
    [
        *("-", "--", "NA", "NULL", "?", "none", "-999", "a", " 1", "b ", " ", "\u00a0", "\u3000c", "x\ry", "\ufeff"),
        *("007", "-0", "-01", "+1", "1-", "1:", "1/", "1.5", "1" * 16, "1" * 19, "0" + "1" * 9, "-" + "1" * 7 + "-1"),
        *('"q"', "#", "\n", "2024-02-01", "z" * 70),
    ]
)
OPTIONS = [{}, {"missing": ("-999", "No", "z" * 70)}, {"types": {"a": "integer", "b": "string"}}, {"comments": "#"}]


def outcome(path, part_bytes, options):
    [file], source = list_files({"train": [str(path)]}, {}, "/nowhere"), Delimited(header=True, **options)
    try:
        probe = source.probe(file, part_bytes, {})
        batches = list(source.read(file, probe.parts, Request(probe.schema, part_bytes)))
    except InputError as error:
        return str(error)
    for records in batches:
        records.rows.validate(full=True)
    return probe, [(records.rows.to_pylist(), records.positions.tolist(), list(records.bad)) for records in batches]


def both_ways(path, part_bytes, options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scan, "is_scanned_here", lambda _: False)
        patch.setattr(format, "_COMPILED_BYTES", 0)
        compiled = outcome(path, part_bytes, options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "_regular", lambda *_: None)
        return compiled, outcome(path, part_bytes, options)


@given(
    st.lists(st.tuples(INTEGERS, WORDS, INTEGERS).map(list), min_size=4, max_size=8),
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), ODD), max_size=2),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from([100, 1 << 20]),
    st.sampled_from(OPTIONS),
)
def test_types_notes_and_rows_are_those_of_the_plain_parser(tmp_path_factory, rows, odd, mark, end, size, options):
    for row, column, cell in odd:
        rows[-1 - row][column] = cell
    path = tmp_path_factory.getbasetemp() / "unquoted.csv"
    path.write_bytes(end.join(map(mark.join, ["abc", *rows])).encode())
    compiled, plain = both_ways(path, size, options | {"delimiter": mark})
    assert compiled == plain


def test_ordinary_rows_need_no_other_parser_and_a_repeated_header_is_found(tmp_path, monkeypatch):
    rows = [{"a": (-7) ** (n % 17) if n % 5 else None, "b": "w" * (n % 40) or None, "c": n} for n in range(300)]
    lines = [",".join("" if cell is None else str(cell) for cell in row.values()) for row in rows]
    (path := tmp_path / "t.csv").write_text("\n".join(["a,b,c", *lines, "a,b,c", *lines]))
    compiled, plain = both_ways(path, 1 << 20, {})
    assert compiled == plain
    assert [bad.reason for bad in compiled[1][0][2]] == ["repeated header"]

    path.write_text("\n".join(["a,b,c", *lines]))
    monkeypatch.setattr(scan, "is_scanned_here", lambda _: False)
    monkeypatch.setattr(format, "_COMPILED_BYTES", 0)
    monkeypatch.setattr(blocks, "_regular", None)
    assert outcome(path, 1 << 20, {})[1] == [(rows, list(range(2, 302)), [])]
