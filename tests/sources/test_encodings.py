"""Bytes become the same text in every text format."""

import base64
import gzip
import json
import random

import pytest

import etl
from etl.encoding import detect_encoding
from etl.errors import InputError
from etl.sources.base import Probing
from etl.sources.lines.json import Json
from etl.sources.lines.text import PlainText
from tests.graph.test_edge_files import read as read_graph
from tests.inline import build_inline
from tests.tables import stored
from tests.text.test_sources import file_of, read

WESTERN = ["un café au lait", "Müller aus Köln", "São João", "it’s 5 € a day"]  # noqa: RUF001
PIECES = ["é", "ÀÉ", "Łódź", "日本語", "Привет", "مرحبا", "हिन्दी", "ไทย", "😀", "👩‍🔬", "½", "→", "€", "\xa0", "\ufffd"]
PIECES += ["\x1b[0m", "\x01", "\x85", "\n", " a word ", "f(x[0]){};", base64.b64encode(bytes(range(60))).decode()]
WRITERS = {
    "a.txt": "\n".join,
    "a.jsonl": lambda texts: "\n".join(json.dumps({"text": text}, ensure_ascii=False) for text in texts),
    "a.json": lambda texts: json.dumps([{"text": text} for text in texts], ensure_ascii=False, indent=1),
}


def texts_of(path, data, **options):
    source = PlainText(**options) if path.suffix == ".txt" else Json(**options)
    rows, _, bad = read(source, file_of(path, data))
    return [row["text"] for row in rows], [record.reason for record in bad]


def test_valid_utf8_is_always_utf8_even_if_cut_within_a_character():
    rng = random.Random(0)
    for _ in range(3000):
        pieces = [*PIECES, chr(rng.randrange(0x80, 0xD800)), chr(rng.randrange(0x10000, 0x110000))]
        text = "".join(rng.choices(pieces, k=rng.choice([1, 2, 3, 8, 300])))
        assert detect_encoding(text.encode()) == "utf_8", text
        assert detect_encoding(f"{text}é😀".encode()[: -rng.randint(1, 3)]) == "utf_8", text


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_the_usual_encodings_are_detected(tmp_path, name, encoding):
    data = WRITERS[name](WESTERN).encode(encoding)
    assert texts_of(tmp_path / name, data) == texts_of(tmp_path / name, gzip.compress(data)) == (WESTERN, [])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("encoding", "text"), [("cp1250", "Łódź"), ("shift_jis", "表ソ"), ("UTF8", "\ufffd")])
def test_a_named_encoding_is_used(tmp_path, name, encoding, text):
    assert texts_of(tmp_path / name, WRITERS[name]([text]).encode(encoding), encoding=encoding) == ([text], [])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(("encoding", "options"), [("utf-8", {}), ("cp1252", {"encoding": "cp1252"})])
def test_a_damaged_byte_costs_only_its_record(tmp_path, name, encoding, options):
    data = WRITERS[name](["caf?", *WESTERN]).encode(encoding).replace(b"?", b"\x81" if options else b"\xe9")
    assert texts_of(tmp_path / name, data, **options) == (WESTERN, ["wrong encoding"])


@pytest.mark.parametrize("name", WRITERS)
def test_text_that_fits_no_candidate_asks_for_the_option(tmp_path, name):
    texts = ["plain words"] * 2000 + ["Съешь ещё этих мягких французских булок"] + ["plain words"] * 9000
    with pytest.raises(InputError, match="`encoding: "):
        texts_of(tmp_path / name, WRITERS[name](texts).encode("cp1251"))


def test_a_stray_zero_byte_is_text_and_utf16_without_a_mark_is_not(tmp_path):
    assert texts_of(tmp_path / "a.txt", b"one two\0\nthree four") == (["one two\0", "three four"], [])
    with pytest.raises(InputError, match="without a byte order mark"):
        texts_of(tmp_path / "a.txt", "Здравствуйте товарищи\n".encode("utf-16-le"))


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("ascii_bytes", [(64 << 10) - 1, 2 << 20, (32 << 20) - 1])
def test_the_first_accent_may_come_late_and_at_a_cut(tmp_path, encoding, ascii_bytes):
    start = ((b"x" * 999 + b"\n") * (ascii_bytes // 1000 + 1))[-ascii_bytes:]
    file = file_of(tmp_path / "a.txt", start + "élan and a café au lait\n".encode(encoding))
    [probe] = PlainText().probe_all([file], Probing(4 << 20, {}))
    assert ("cp1252, which gives `élan`" in "".join(probe.notes.values())) if encoding == "cp1252" else not probe.notes


@pytest.mark.parametrize(("encoding", "options"), [("cp1252", {}), ("cp850", {"encoding": "cp850"})])
def test_edge_lists_are_decoded(tmp_path, encoding, options):
    graph = read_graph(tmp_path, "source,target\nKöln,Paris\nParis,Málaga\n".encode(encoding), **options)
    assert (sorted(graph.names), graph.bad) == (["Köln", "Málaga", "Paris"], [])


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_guess_is_told_with_a_sample_word(tmp_path, name):
    texts = ["we went to Łódź by train", "and came back"]
    (tmp_path / name).write_bytes(WRITERS[name](texts).encode("cp1250"))
    spec = {
        "source": tmp_path / name,
        "output": tmp_path / "out",
        "features": {"t": {"type": "copy", "column": "text"}},
    }
    written = etl.init(tmp_path / name, tmp_path / "spec.yaml", tokenizer="characters")
    for notes in (written.remarks, etl.plan(spec).notes, build_inline(spec).notes):
        assert any("cp1252, which gives `£ódŸ`" in note for note in notes)
    assert not build_inline(spec | {"source": {"path": tmp_path / name, "encoding": "cp1250"}}).notes
    assert sorted(stored(etl.Dataset(tmp_path / "out"))["t"].to_pylist()) == sorted(texts)
