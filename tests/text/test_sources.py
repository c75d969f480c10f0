"""JSON, plain text and Arrow: every record once, wherever a file is cut."""

import bz2
import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import etl
from etl.errors import InputError
from etl.sources.arrow import format
from etl.sources.arrow.format import Arrow
from etl.sources.base import Probing, Request
from etl.sources.lines.json import Json
from etl.sources.lines.text import PlainText
from etl.sources.listing import SourceFile
from etl.sources.schema import conform, plain_type
from etl.storage.store import Store
from tests.tables import rejected, stored

RECORDS = [{"text": f"é\u2028{n}\n", "n": n, "x": n / 2, "ids": [n, 1], "deep": {"b": n, "a": None}} for n in range(40)]
JSON_LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
TABLE = pa.table({"n": range(3000), "text": [f"row {n}" for n in range(3000)], "minus": [[-1, 8, -1, 16]] * 3000})


def file_of(path, data):
    path.write_bytes(data)
    return SourceFile(str(path), path.name, "train", len(data), "")


def read(source, file, part_bytes=1 << 22, chunk_bytes=1 << 20):
    """Rows, their positions and the bad records, reading each part by itself."""
    probe = source.probe(file, part_bytes, {})
    schema = pa.schema([(field.name, plain_type(field.type)) for field in probe.schema])
    request = Request(schema, chunk_bytes, nested=frozenset({"deep"}))
    found = [records for part in probe.parts for records in source.read(file, [part], request)]
    rows = [row for each in found for row in conform(each.rows, file, schema, frozenset()).to_pylist()]
    return rows, [int(n) for each in found for n in each.positions], [bad for each in found for bad in each.bad]


def stream_of(table, rows=100, writer=pa.ipc.new_stream, **options):
    sink = pa.BufferOutputStream()
    with writer(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as out:
        out.write_table(table, rows)
    return sink.getvalue().to_pybytes()


@pytest.fixture
def fetched(monkeypatch):
    """The size of each read of a source file."""
    sizes, real = [], SourceFile.read
    monkeypatch.setattr(SourceFile, "read", lambda *given: sizes.append(len(data := real(*given))) or data)
    return sizes


@pytest.mark.parametrize(
    "data",
    [
        JSON_LINES.encode(),
        JSON_LINES.rstrip().encode("utf-8-sig"),
        JSON_LINES.replace("\n", "\r\n\r\n").encode(),
        JSON_LINES.replace("\n", "\r").encode(),
        JSON_LINES.encode("utf-16"),
        gzip.compress(JSON_LINES[:99].encode()) + gzip.compress(JSON_LINES[99:].encode()),
        bz2.compress(JSON_LINES.encode()),
        pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
        json.dumps(RECORDS).encode(),
        gzip.compress(json.dumps(RECORDS, indent=2, ensure_ascii=False).encode()),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS).encode(),
    ],
    ids=range(11),
)
@pytest.mark.parametrize("size", [7, 300, 1 << 20])
def test_every_way_of_writing_json_gives_the_same_rows(tmp_path, data, size):
    file = file_of(tmp_path / "data", data)
    assert Json.recognises([file], data)
    rows, positions, bad = read(Json(), file, part_bytes=max(size, 40), chunk_bytes=size)
    spread = [{"deep": f'{{"b":{own["n"]},"a":null}}', "deep.b": own["n"], "deep.a": None} for own in RECORDS]
    assert rows == [record | deep for record, deep in zip(RECORDS, spread, strict=True)]
    assert (len(set(positions)), bad) == (len(RECORDS), [])


@given(st.lists(st.sampled_from(["a", "bé", " ", "\n", "\n", "\r\n"]), max_size=40), st.integers(1, 30))
def test_lines_and_paragraphs_do_not_depend_on_the_cuts(tmp_path, monkeypatch, pieces, part_bytes):
    monkeypatch.setattr("etl.sources.lines.file.NUMBERED_BYTES", 20)
    text = "a\n" + "".join(pieces)
    file = file_of(tmp_path / "a.txt", text.encode())
    listed = [line if line.strip() else "" for line in text.replace("\r\n", "\n").split("\n")]
    expected = {
        "line": [line for line in listed if line],
        "paragraph": [part.strip("\n") for part in "\n".join(listed).split("\n\n") if part.strip("\n")],
        "file": [text.replace("\r\n", "\n")],
    }
    for record, texts in expected.items():
        found = read(PlainText(record=record), file, part_bytes, chunk_bytes=16)
        assert [row["text"] for row in found[0]] == texts
        assert found == read(PlainText(record=record), file)


def test_bad_lines_are_rejected_with_their_line_and_the_rest_is_kept(tmp_path):
    written = ['{"text": "é"}'.encode(), b'{"text": "b"', b"", b"[1]", b'{"text": "\xff"}', b'{"text": "\\ud800"}']
    written += [b'{"text": ["c"]}', b'{"text": "d"} {"text": "e"}', b'{"text": 7, "x": NaN}', b"{}"]
    (tmp_path / "raw.json").write_bytes(b"\n".join(written))
    features = {"text": {"type": "text", "tokenizer": "characters"}}
    etl.build({"source": tmp_path / "raw.json", "output": tmp_path / "out", "features": features})
    data = etl.Dataset(tmp_path / "out")
    assert [(row["unit"], row["row"], row["reason"]) for row in rejected(data)] == [
        ("line", 2, "malformed JSON"),
        ("line", 4, "not a JSON object"),
        ("line", 5, "wrong encoding"),
        ("line", 6, "malformed JSON"),
        ("line", 7, "field of the wrong type"),
        ("line", 8, "malformed JSON"),
        ("line", 10, "missing text"),
    ]
    assert '{"text": "b"' in rejected(data)[0]["detail"]
    assert sorted(data.decode("text", ids) for ids in stored(data)["text"].to_pylist()) == ["7", "é"]


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        (Json(), b'[{"a": 1},\n{"a": 2}', "line 2: the array is not closed"),
        (Json(), b'[{"a": 1},\n{"a": tru}]', "line 2: not valid JSON"),
        (Json(), b'[{"a": 1}\n{"a": 2}]', "line 2: expected a comma"),
        (Json(), b'[{"a": 1}]\n[{"a": 2}]', "line 2: expected the end"),
        (Json(), b"a,b\n1,2\n", "line 1: malformed JSON"),
        (Json(), gzip.compress(JSON_LINES.encode())[:-20], "damaged or cut off"),
        (PlainText(), b"\0\1\2", "not a text file"),
        (Arrow(), stream_of(TABLE)[:-300], "damaged or cut off"),
        (Arrow(), b"text", "not an Arrow stream"),
    ],
    ids=range(9),
)
def test_a_damaged_file_stops_the_build(tmp_path, source, data, message):
    with pytest.raises(InputError, match=message):
        read(source, file_of(tmp_path / "data", data))


@pytest.mark.parametrize("part_bytes", [1000, 5000, 1 << 20])
@pytest.mark.parametrize("options", [{}, {"rows": 3000}, {"writer": pa.ipc.new_file}, {"compression": "zstd"}])
def test_an_arrow_stream_is_read_from_any_byte(tmp_path, monkeypatch, part_bytes, options):
    monkeypatch.setattr(format, "NUMBERED_BYTES", 20_000)
    file = file_of(tmp_path / "a.arrow", stream_of(TABLE, **options))
    rows, positions, _ = read(Arrow(), file, part_bytes, chunk_bytes=2000)
    assert rows == TABLE.to_pylist()
    assert positions == read(Arrow(), file)[1] == sorted(set(positions))


def test_arrow_dictionaries_and_views_are_read(tmp_path):
    table = pa.table(
        {"a": pa.array(["x", "y", "x"]).dictionary_encode(), "b": pa.array(["p", None, "q"], pa.string_view())}
    )
    assert read(Arrow(), file_of(tmp_path / "a.arrow", stream_of(table, 2)), 64)[0] == table.to_pylist()


def test_no_part_passes_over_a_damaged_arrow_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(format, "NUMBERED_BYTES", 1000)
    data = bytearray(stream_of(TABLE))
    at = len(stream_of(TABLE.slice(0, 1500))) - 8
    data[at : at + 4] = b"oops"
    with pytest.raises(InputError, match="damaged"):
        read(Arrow(), file_of(tmp_path / "a.arrow", bytes(data)), 1000)


@pytest.mark.parametrize("kind", ["jsonl", "gzip", "array", "arrow", "text"])
def test_probing_and_starting_to_read_fetch_little_of_a_large_file(tmp_path, fetched, kind):
    texts = [np.random.default_rng(n).bytes(500).hex() for n in range(400)] * 50
    jsonl = "".join(f'{{"text": "{text}"}}\n' for text in texts).encode()
    source, write = {
        "jsonl": (Json(), lambda: jsonl),
        "gzip": (Json(), lambda: gzip.compress(jsonl, 0)),
        "array": (Json(), lambda: b"[" + jsonl[:-1].replace(b"\n", b",") + b"]"),
        "arrow": (Arrow(), lambda: stream_of(pa.table({"text": texts}))),
        "text": (PlainText(), lambda: "\n".join(["é", *texts]).encode()),
    }[kind]
    file = file_of(tmp_path / "data", write())
    [probe] = source.probe_all([file], Probing(4 << 20, {}, mentioned=["text"]))
    for parts in (probe.parts, probe.parts[-1:]):
        assert next(source.read(file, parts, Request(probe.schema, 1 << 20))).rows["text"][1].as_py() in texts
    assert sum(fetched) < file.size_bytes / 4


def saved_folder(store, splits):
    store.write("saved/dataset_dict.json", json.dumps({"splits": list(splits)}).encode())
    for name, table in splits.items():
        store.write(f"saved/{name}/data-00000-of-00001.arrow", stream_of(table))
        store.write(f"saved/{name}/cache-1234.arrow", stream_of(table))
        store.write(f"saved/{name}/dataset_info.json", b"{}")
        state = {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}
        store.write(f"saved/{name}/state.json", json.dumps(state).encode())
    return {"path": store.uri("saved"), "storage_options": store.options}


def test_a_saved_folder_is_read_alike_from_every_store(client, tmp_path, store_root):
    source = saved_folder(Store(store_root.uri, store_root.options), {"train": TABLE, "test": TABLE.slice(0, 5)})
    spec = {"source": source, "output": tmp_path / "out", "features": {"n": {"type": "copy", "column": "n"}}}
    data = etl.Dataset(etl.build(spec, client=client).uri)
    assert [stored(data, split, "n")["n"].to_pylist() for split in ("train", "test")] == [[*range(3000)], [*range(5)]]


def test_an_incomplete_saved_folder_is_refused(tmp_path):
    spec = {"output": tmp_path / "out", "features": {"n": {"type": "copy", "column": "n"}}}
    source = saved_folder(Store(tmp_path), {"train_sft": TABLE})
    with pytest.raises(InputError, match="none of the splits `train_sft` is named `train`"):
        etl.build(spec | {"source": source})
    Path(source["path"], "train_sft", "data-00000-of-00001.arrow").unlink()
    with pytest.raises(InputError, match=r"lists data-00000-of-00001\.arrow, which is not there"):
        etl.build(spec | {"source": {"path": {"train": f"{source['path']}/train_sft"}}})


def test_real_text_by_paragraph_comes_back_whole(tmp_path, real_data):
    path = real_data / "text" / "tinyshakespeare.txt"
    features = {"text": {"type": "copy", "column": "text"}}
    etl.build({"source": {"path": path, "record": "paragraph"}, "output": tmp_path, "features": features})
    expected = sorted(part.strip("\n") for part in path.read_text().split("\n\n"))
    assert sorted(stored(etl.Dataset(tmp_path))["text"].to_pylist()) == expected
