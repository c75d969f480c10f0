import re
import unicodedata
from itertools import pairwise

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from etl.curation.words import as_text, word_hashes

CHARACTERS = "abAB1 \n.,_-\u00e9\u00df\u0301\u0416\u0436\u4e2d\u6587\uff21\U0001f600"


def hashed(*texts, **options):
    hashes, offsets = word_hashes(pa.array(["", *texts], pa.string())[1:], **options)
    return [hashes[start:stop].tolist() for start, stop in pairwise(offsets)]


def plain_words(text):
    bare = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.casefold()))
    return re.findall(r"[\u4e00-\u9fff]|[^\W_\u4e00-\u9fff]+", bare)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.text(CHARACTERS, max_size=12), max_size=6))
def test_words_are_those_of_a_plain_splitter(texts):
    expected = [plain_words(text) for text in texts]
    found = hashed(*texts)
    assert list(map(len, found)) == list(map(len, expected))
    pairs = {pair for words, hashes in zip(expected, found, strict=True) for pair in zip(words, hashes, strict=True)}
    assert len(pairs) == len({word for word, _ in pairs}) == len({value for _, value in pairs})


def test_soft_hyphens_and_decomposed_forms_change_no_word():
    korean, japanese = "\ud55c\uad6d\uc5b4 \ub9d0", "\u304c\u304e"
    forms = [unicodedata.normalize("NFD", text) for text in (korean, japanese)]
    assert hashed("hy\u00adphen", *forms, None) == hashed("hyphen", korean, japanese, "")


def test_symbols_are_words_on_request():
    assert hashed("2+2") == hashed("2 - 2")
    assert hashed("2+2", symbols=True) == hashed("2 + 2", symbols=True) != hashed("2 - 2", symbols=True)


def test_a_conversation_is_the_text_of_its_messages():
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": None}, {"content": "Bye"}], None]
    assert as_text(pa.array([[], *chats])[1:]).to_pylist() == ["Hi\n\nBye", ""]
