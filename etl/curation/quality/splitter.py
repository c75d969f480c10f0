"""Cut documents into tokens, which are words and punctuation marks, much as spaCy cuts English.

Text is cut at white space. Punctuation is then taken off both ends of each piece, and what is left is cut at
contractions, and at hyphens, slashes and the like between words, unless it is a web address. Text without spaces is
cut into words of a typical length.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from etl.compiled import compile_borrowing, compile_inline
from etl.curation.quality import characters as ch
from etl.curation.quality.documents import Documents

# A longer document is cut into tokens in pieces, which bounds the memory.
PIECE_CHARACTERS = 1 << 20
WIDE_WORD, UNSPACED_WORD = 2, 4
ABBREVIATIONS = (
    "Mr Mrs Ms Dr Prof St Mt Jr Gen Gov Rep Rev Sen Inc Ltd Corp Co co Bros vs Jan Feb Mar Apr Jun Jul Aug Sep Sept "
    "Oct Nov Dec"
)
UNITS = "km m cm mm nm yd in ft kg g mg t lb oz mph kb mb gb KB MB GB TB K M G T am pm"
CONTRACTIONS = "n't 'm 'd 're 've 'll"
_DOT, _SLASH, _COLON, _COMMA, _PLUS, _MINUS, _PERCENT, _EQUALS, _APOSTROPHE, _CURLY_APOSTROPHE = map(
    ord, "./:,+-%='\u2019"
)


def _packed(words: str) -> np.ndarray:
    return np.array([int.from_bytes(word.encode()) for word in words.split()])


_ABBREVIATIONS, _UNITS, _CONTRACTIONS, _POSSESSIVES = map(_packed, (ABBREVIATIONS, UNITS, CONTRACTIONS, "'s 'S"))


class Tokens(NamedTuple):
    starts: np.ndarray
    stops: np.ndarray
    kinds: np.ndarray
    """The bits that any of a token's characters has, but for those of case."""
    offsets: np.ndarray
    """Document i has the tokens `offsets[i]` to `offsets[i + 1]`."""


def split(documents: Documents) -> Tokens:
    size, offsets = documents.offsets[-1] + 1, np.zeros_like(documents.offsets)
    (starts, stops, kinds, places), cuts = np.empty((4, size), np.int32), np.zeros(size, np.bool_)
    _split(documents.points, documents.offsets, documents.kinds, places, cuts, starts, stops, kinds, offsets)
    return Tokens(starts, stops, kinds, offsets)


def summed(documents: Documents, count: Callable[[Documents, Tokens], np.ndarray]) -> np.ndarray:
    """What `count` gives for each document, added up over the pieces of a long one."""
    size = int(documents.offsets[-1])
    if size <= PIECE_CHARACTERS:
        return count(documents, split(documents))
    pieces = (
        Documents(documents.points[at:], np.clip(documents.offsets - at, 0, PIECE_CHARACTERS), documents.kinds)
        for at in range(0, size, PIECE_CHARACTERS)
    )
    return np.sum([count(piece, split(piece)) for piece in pieces], axis=0)


@compile_borrowing
def _split(
    points: np.ndarray,
    offsets: np.ndarray,
    table: np.ndarray,
    places: np.ndarray,
    cuts: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    kinds: np.ndarray,
    ends: np.ndarray,
) -> None:
    count = 0
    for row in range(len(offsets) - 1):
        # Most characters are ASCII letters, which cut nothing. Listing the others first saves a branch at each word.
        start, end, listed = offsets[row], offsets[row + 1], np.uint64(0)
        for at in range(np.uint64(start), np.uint64(end)):
            places[listed] = at
            listed += np.uint64(np.uint32((points[at] | 32) - ord("a")) > 25)
        places[listed], bits, plain_until, taken = end, 0, end, start
        for number in range(listed + np.uint64(1)):
            stop = np.int64(places[number])
            kind = table[np.uint32(points[np.uint64(stop)])] if stop < end else ch.SPACE
            if not kind & (ch.SPACE | ch.UNSPACED):
                bits, plain_until = bits | kind, min(plain_until, stop if kind & ch.INTRICATE else end)
                continue
            if bits & ch.INTRICATE:
                inner = _cut_start(points, table, start, stop, cuts)
                last = _cut_end(points, table, inner, stop, cuts)
                if last > plain_until:
                    _cut_within(points, table, inner, last, cuts)
                cuts[stop], bits = True, 0
                for place in range(start, stop):
                    bits |= table[np.uint32(points[np.uint64(place)])]
                    if cuts[np.uint64(place + 1)]:
                        starts[count], stops[count], kinds[count] = start, place + 1, bits
                        count, start, bits = count + 1, place + 1, 0
            elif stop > start:
                slot, count = np.uint64(count), count + 1
                starts[slot], stops[slot], kinds[slot] = start, stop, bits | ch.ASCII_LETTER
            if kind & ch.UNSPACED:
                if stop != start or stop >= taken or not table[points[stop - 1]] & ch.UNSPACED:
                    starts[count], kinds[count], count = stop, 0, count + 1
                    taken = stop + (WIDE_WORD if kind & ch.WIDE else UNSPACED_WORD)
                stops[count - 1], kinds[count - 1] = stop + 1, kinds[count - 1] | kind
            start, bits, plain_until = stop + 1, 0, end
        ends[row + 1] = count


@compile_borrowing
def _cut_start(points: np.ndarray, table: np.ndarray, start: int, stop: int, cuts: np.ndarray) -> int:
    while stop - start > 1:
        point, following = points[start], points[start + 1]
        if point == _DOT and following == _DOT:
            while start < stop and points[start] == _DOT:
                start += 1
        elif (
            table[point] & (ch.DETACHED | ch.ICON | ch.CURRENCY)
            or point in (_PERCENT, _EQUALS)
            or (point == _PLUS and not table[following] & ch.DIGIT)
        ):
            start += 1
        else:
            break
        cuts[start] = True
    return start


@compile_borrowing
def _cut_end(points: np.ndarray, table: np.ndarray, start: int, stop: int, cuts: np.ndarray) -> int:
    while stop - start > 1:
        point, previous = points[stop - 1], points[stop - 2]
        kind, before = table[point], table[previous]
        if kind & (ch.DETACHED | ch.ICON):
            stop -= 1
            cuts[stop] = True
            continue
        # The letters before the last character.
        word = stop - 1
        while word > max(start, stop - 6) and table[points[word - 1]] & ch.LETTER:
            word -= 1
        if point == _DOT and previous == _DOT:
            while stop > start and points[stop - 1] == _DOT:
                stop -= 1
        elif point == _DOT:
            initial = stop - word == 2 and (before & ch.UPPER or word == start or points[word - 1] == _DOT)
            if (initial and not before & ch.CASELESS) or (
                word == start and _among(points, word, stop - 1, _ABBREVIATIONS)
            ):
                break
            stop -= 1
        elif before & ch.DIGIT and (kind & ch.CURRENCY or point in (_PLUS, _PERCENT)):
            stop -= 1
        elif _among(points, stop - 2, stop, _POSSESSIVES):
            stop -= 2
        elif word > start and table[points[word - 1]] & ch.DIGIT and _among(points, word, stop, _UNITS):
            stop = word
        else:
            break
        cuts[stop] = True
    return stop


@compile_borrowing
def _cut_within(points: np.ndarray, table: np.ndarray, start: int, stop: int, cuts: np.ndarray) -> None:
    if _is_address(points, table, start, stop):
        return
    for at in range(max(start + 1, stop - 3), stop - 1):
        if _among(points, at, stop, _CONTRACTIONS):
            cuts[at] = True
    at = start + 1
    while at < stop:
        point, end = points[at], at + 1
        kind, before = table[point], table[points[at - 1]]
        if not kind & (ch.LETTER | ch.DIGIT):
            while end < stop and points[end] == point and (point == _DOT or kind & ch.HYPHEN):
                end += 1
            after = table[points[end]] if end < stop else 0
            if point == _DOT:
                cut = end > at + 1 or (before & (ch.LOWER | ch.QUOTE) != 0 and after & (ch.UPPER | ch.QUOTE) != 0)
            elif before & ch.DIGIT and after & ch.DIGIT:
                cut = point in (_PLUS, _MINUS, ord("*"), ord("^"))
            elif after & ch.LETTER and before & (ch.LETTER if point == _COMMA else ch.LETTER | ch.DIGIT):
                cut = kind & ch.HYPHEN != 0 or point in (_COMMA, _COLON, _SLASH, _EQUALS, ord("<"), ord(">"))
            else:
                cut = False
            if cut or kind & ch.ICON:
                cuts[at] = cuts[end] = True
        at = end


@compile_borrowing
def _is_address(points: np.ndarray, table: np.ndarray, start: int, stop: int) -> bool:
    """Whether the text has `://`, or a dot and two or more small letters, before any other colon or slash."""
    letters = -1
    for at in range(start, stop):
        point = points[at]
        if point in (_COLON, _SLASH):
            return letters > 1 or (point == _COLON and at + 2 < stop and points[at + 1] == points[at + 2] == _SLASH)
        if point == _DOT:
            letters = 0 if at > start and points[at - 1] != _DOT else -1
        else:
            letters = letters + 1 if letters >= 0 and table[point] & ch.LOWER else -1
    return letters > 1


@compile_inline
def _among(points: np.ndarray, start: int, stop: int, words: np.ndarray) -> bool:
    packed, found = 0, False
    for at in range(start, stop):
        packed = packed << 8 | (_APOSTROPHE if points[at] == _CURLY_APOSTROPHE else min(points[at], 255))
    for word in words:
        found |= word == packed
    return found
