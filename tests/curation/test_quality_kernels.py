import random

import numpy as np
import pyarrow as pa
import pytest

from etl.curation.quality import c4, fineweb, gopher, gopher_repetition, hashes, splitter
from etl.curation.quality.documents import in_batches
from etl.curation.quality.options import C4, FineWeb, Gopher
from tests.curation import plain_quality as plain

WORDS = "the of and de la Word US a B e.g Mr don't it\u2019s 'S we'll 7 42 km K site.com/a é Ж 한 中 文 か ก า \u0301"
PARTS = [
    *WORDS.split(),
    *".,!?\"'()[]{#$%+-*/:=<~—…•”»。」©😀\ufe0f\x00",
    *["...", "--", "://", "[1]", "[edit]", "[citation needed]", "Lorem ipsum", "JavaScript", "terms of use"],
    *["\n", "\n", "\n\n", ".\n", "\r\n", "\r", "\t", "\u2028", "\x85", "\xa0"],
]


def drawn(seed):
    """Few parts in one text, so that lines and n-grams repeat."""
    chance = random.Random(seed)
    parts = [*chance.sample(PARTS, chance.choice([2, 5, 12, 40])), " ", " "]
    return "".join(chance.choices(parts, k=chance.choice([0, 1, 3, 20, 120])))


GIVEN = [drawn(seed) for seed in range(400)]
TEXTS = [text.replace("\r\n", "\n") for text in GIVEN]


@pytest.fixture
def documents():
    [batch] = in_batches(pa.array(["", *GIVEN]).slice(1))
    return batch


def test_decoding_and_encoding(documents):
    assert documents.points[: documents.offsets[-1]].tolist() == [*map(ord, "".join(TEXTS))]
    assert documents.to_arrow().to_pylist() == TEXTS


def test_tokens(documents):
    found, whole = splitter.split(documents), "".join(TEXTS)
    for text, first, stop in zip(TEXTS, found.offsets, found.offsets[1:], strict=False):
        assert [whole[found.starts[at] : found.stops[at]] for at in range(first, stop)] == plain.tokens(text), text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Well," said Mr. Li, "I don\'t know..."', '" Well , " said Mr. Li , " I do n\'t know ... "'),
        ("A well-known 5km run (e.g. $3.50, or 10%).", "A well - known 5 km run ( e.g. $ 3.50 , or 10 % ) ."),
        ("See https://a-b.example/c-d, Ann's site.", "See https://a-b.example/c-d , Ann 's site ."),
        ("我们使用Python。", "我们 使用 Python 。"),
    ],
)
def test_examples_of_tokens(text, expected):
    found = splitter.split(next(in_batches(pa.array([text]))))
    assert [text[found.starts[at] : found.stops[at]] for at in range(found.offsets[1])] == expected.split()


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        (lambda documents: gopher.measure(documents, Gopher.model_construct(min_stop_words=9)), plain.gopher),
        (lambda documents: gopher_repetition.measure(documents, hashes.empty_table()), plain.gopher_repetition),
        (lambda documents: fineweb.measure(documents, FineWeb(), hashes.empty_table()), plain.fineweb),
    ],
    ids=["gopher", "gopher_repetition", "fineweb"],
)
def test_counts(documents, measure, expected):
    counts = measure(documents)
    assert counts.any(axis=0).all()
    for text, found in zip(TEXTS, counts.tolist(), strict=True):
        assert found == expected(text), text


@pytest.mark.parametrize(
    "options",
    [
        C4(max_word_length=25),
        C4(max_word_length=25, terminal_punctuation=False, min_line_words=0),
        C4(terminal_punctuation=False, citations=False, lorem_ipsum=False, javascript=False, policy=False),
        C4(terminal_punctuation=False, curly_bracket=False),
    ],
)
def test_c4(documents, options):
    edited, counts = c4.edit(documents, options)
    texts, sentences = edited.to_arrow().to_pylist(), splitter.summed(edited, c4.measure_sentences)
    for given, text, found, count in zip(GIVEN, texts, counts.tolist(), sentences, strict=True):
        assert (text, found) == plain.c4(given, options), given
        assert count == plain.sentences(text), text


def test_a_long_document_is_counted_in_pieces(monkeypatch):
    monkeypatch.setattr(splitter, "PIECE_CHARACTERS", 100)
    texts = ["word " * 30, "", "abcd " * 71]
    counts = gopher.measure(next(in_batches(pa.array(texts))), Gopher())
    assert counts[:, 1].tolist() == [30, 0, 71]


def test_a_full_table_of_hashes_forgets_and_does_not_hang():
    table = np.zeros(16, np.uint64)
    assert not any(hashes.enter(table, 16, np.uint64(key))[1] for key in range(1, 200))
    assert hashes.enter(table, 16, np.uint64(199))[1]
