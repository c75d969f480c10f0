"""What every text format shares: a guessed encoding is told, and a line must fit the memory."""

import gzip

import pytest

import etl
from tests.audio.sounds import noise, save
from tests.tables import spec_for, stored

TEXT = {"text": {"type": "copy", "column": "text"}}
SENTENCE = "Un café à Genève, déjà très fréquenté"


def spec_with(folder, name, content, **options):
    (folder / "raw").mkdir(exist_ok=True)
    (folder / "raw" / name).write_bytes(gzip.compress(content, 1) if name.endswith(".gz") else content)
    spec = spec_for(folder, TEXT)
    return spec | {"source": spec["source"] | options}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f'n,text\n1,"{SENTENCE}"\n'),
        ("late.csv", "n,text\n" + f"1,{'plain ' * 200}\n" * 1000 + f'2,"{SENTENCE}"\n'),
        ("a.jsonl", f'{{"text": "{SENTENCE}"}}\n'),
        ("a.txt", f"{SENTENCE}\n"),
        ("0.txt", f"{SENTENCE}\n"),
        ("1-2.trans.txt", f"1-2-0 {SENTENCE}\n"),
    ],
    ids=lambda value: value[:14],
)
def test_windows_1252_is_read_and_the_guess_is_told_with_a_word(tmp_path, name, content):
    spec = spec_with(tmp_path, name, content.encode("cp1252"))
    if name == "0.txt":
        save(tmp_path / "raw/0.wav", noise(0.01))
    result = etl.build(spec)
    assert SENTENCE in stored(etl.Dataset(result.uri))["text"].to_pylist()
    assert [note for note in result.notes if "cp1252, which gives `café`" in note]


def test_windows_1250_shows_in_the_sample_word_and_is_read_once_named(tmp_path):
    content = "n,text\n1,Łódź\n2,Kraków\n".encode("cp1250")
    try:
        said = etl.plan(spec_with(tmp_path, "a.csv", content)).notes[0]
    except etl.InputError as error:
        said = str(error)
    assert "`encoding`" in said
    result = etl.build(spec_with(tmp_path, "a.csv", content, encoding="cp1250"))
    assert sorted(stored(etl.Dataset(result.uri))["text"].to_pylist()) == ["Kraków", "Łódź"]


@pytest.mark.parametrize(
    ("name", "start", "end"),
    [
        ("a.csv", b"n,text\n1,a\n2,", b"\n"),
        ("a.csv.gz", b"n,text\n1,a\n2,", b"\n"),
        ("a.jsonl", b'{"text": "a"}\n{"text": "', b'"}\n'),
        ("a.json", b'[{"text": "a"}, {"text": "', b'"}]'),
    ],
)
def test_a_line_that_the_memory_cannot_hold_is_refused(tmp_path, name, start, end):
    spec = spec_with(tmp_path, name, start + b"x" * (20 << 20) + end)
    with pytest.raises(etl.InputError, match=r"longer than 5.3 MiB.*raise --memory"):
        etl.build(spec, memory="512MiB")
