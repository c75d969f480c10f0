"""Cut texts into words and hash them, for comparing texts. Stored signatures depend on these hashes.

A word is a run of letters and digits, without regard to case, accents or compatibility forms such as full-width
letters. In scripts that put no spaces between words, each character is a word.
"""

import unicodedata
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.compiled import kernel
from etl.storage.arrays import to_arrow, to_numpy
from etl.vocabulary.values import as_bytes

_UNKNOWN, _SPACE, _SYMBOL, _LETTER, _WHOLE_WORD, _MARK = range(6)
_CODE_POINTS, _BASE = 0x110000, 0x9E3779B97F4A7C15
# Thai and Lao, Myanmar, Khmer, kana, and Han.
_UNSPACED = ((0xE00, 0xEFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF), (0x20000, 0x3FFFF))
_ACCENTS = range(0x300, 0x370)


class Words(NamedTuple):
    hashes: np.ndarray
    """The uint64 hash of each word of all texts."""
    offsets: np.ndarray
    """Text i has the words `offsets[i]` to `offsets[i + 1]`. A null has none."""


def word_hashes(texts: pa.Array, *, symbols: bool = False) -> Words:
    """With `symbols`, each punctuation mark and symbol is a word too."""
    data, offsets = as_bytes(texts.fill_null("") if texts.null_count else texts)
    kinds, factors, terms = _characters()
    # A word takes a byte, and all but the last need a further one. Pages that are not written take no memory.
    hashes = np.empty(int(offsets[-1] - offsets[0]) // (1 if symbols else 2) + len(texts), np.uint64)
    ends, unknown = np.zeros(len(texts) + 1, np.int64), np.zeros(_CODE_POINTS, np.bool_)
    while _hash_words(data, offsets, symbols, kinds, factors, terms, unknown, hashes, ends):
        for code in np.flatnonzero(unknown).tolist():
            kind, factors[code], terms[code] = _described(code)
            kinds[code], unknown[code] = kind, False
    return Words(hashes[: ends[-1]], ends)


def holds_text(kind: pa.DataType) -> bool:
    """Whether `as_text` finds text in a column of this type."""
    inner = (kind.field(number).type for number in range(kind.num_fields))
    return kind in (pa.string(), pa.null()) or (not pa.types.is_map(kind) and any(map(holds_text, inner)))


def as_text(values: pa.Array) -> pa.Array:
    """Each row's text. That of a list or struct, such as a conversation, is the texts within it, a line each."""
    kind = values.type
    if pa.types.is_dictionary(kind):
        return as_text(values.dictionary_decode())
    if pa.types.is_struct(kind):
        # By name, since files may list the fields in any order. A role is no part of what was said.
        fields = sorted(zip(kind, values.flatten(), strict=True), key=lambda pair: pair[0].name)
        parts = [
            as_text(inner) for field, inner in fields if holds_text(field.type) and field.name not in ("role", "from")
        ]
        if parts:
            return pc.binary_join_element_wise(*parts, "\n", null_handling="replace")
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        ends = np.append(0, np.cumsum(to_numpy(pc.list_value_length(values).fill_null(0)))).astype(np.int32)
        return pc.binary_join(pa.ListArray.from_arrays(to_arrow(ends), as_text(values.flatten()).fill_null("")), "\n")
    return values if kind == pa.string() else pa.nulls(len(values), pa.string())


@cache
def _characters() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """By code point: its kind, and how it changes a word's hash. Each is described when a text first has it."""
    kinds, factors, terms = (np.zeros(_CODE_POINTS, kind) for kind in (np.uint8, np.uint64, np.uint64))
    for code in range(128):
        kinds[code], factors[code], terms[code] = _described(code)
    return kinds, factors, terms


def _described(code: int) -> tuple[int, int, int]:
    """A word's hash is a polynomial in its characters, so `ß` can stand for `ss` in one step."""
    category = unicodedata.category(character := chr(code))
    if category == "Cf" and code != 0x200B:
        return _MARK, 1, 0
    if category[0] == "Z" or category in ("Cc", "Cf"):
        return _SPACE, 1, 0
    plain = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    codes, factor, term = [ord(part) for part in plain if ord(part) not in _ACCENTS], 1, 0
    for part in codes:
        factor, term = factor * _BASE % 2**64, (term * _BASE + part) % 2**64
    if category[0] == "M":
        return _MARK, factor, term
    if category[0] in "PS" or not codes:
        return _SYMBOL, factor, term
    return _WHOLE_WORD if any(low <= codes[0] <= high for low, high in _UNSPACED) else _LETTER, factor, term


@kernel
def _hash_words(
    data: np.ndarray,
    offsets: np.ndarray,
    symbols: bool,
    kinds: np.ndarray,
    factors: np.ndarray,
    terms: np.ndarray,
    unknown: np.ndarray,
    hashes: np.ndarray,
    ends: np.ndarray,
) -> bool:
    """Fill `hashes` and `ends`. Returns whether it has marked any code point as `unknown`, which makes them void."""
    count, found = 0, False
    for row in range(len(offsets) - 1):
        at, stop, word, within = np.int64(offsets[row]), np.int64(offsets[row + 1]), np.uint64(0), _SPACE
        while at < stop:
            code = np.int64(data[at])
            at += 1
            if code >= 0x80:
                more = 0 if code < 0xC0 else 1 if code < 0xE0 else 2 if code < 0xF0 else 3
                if more and at + more <= stop:
                    code &= 0x3F >> more
                    for _ in range(more):
                        code = code << 6 | np.int64(data[at]) & 0x3F
                        at += 1
                if not more or not 0x80 <= code < _CODE_POINTS:
                    code = np.int64(0xFFFD)
                if kinds[code] == _UNKNOWN:
                    unknown[code] = found = True
                    continue
            kind = kinds[code]
            if (kind == _LETTER and within == _LETTER) or kind == _MARK:
                word = word * factors[code] + terms[code]
                continue
            if within != _SPACE and count < len(hashes):
                hashes[count] = word
                count += 1
            word, within = terms[code], _SPACE if kind == _SYMBOL and not symbols else kind
        if within != _SPACE and count < len(hashes):
            hashes[count] = word
            count += 1
        ends[row + 1] = count
    for number in range(count):
        word = hashes[number]
        word = (word ^ (word >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        word = (word ^ (word >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        hashes[number] = word ^ (word >> np.uint64(31))
    return found
