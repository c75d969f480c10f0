"""The quality rules of Gopher (Rae and others, 2021)."""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from etl.compiled import compile_borrowing
from etl.curation.quality import characters as ch
from etl.curation.quality import stop_words
from etl.curation.quality.documents import DOT, Documents, ends_in_dots, in_batches, line_end, occurrences, stripped
from etl.curation.quality.hashes import enter, find, hash_of
from etl.curation.quality.options import Gopher
from etl.curation.quality.splitter import Tokens, summed
from etl.curation.quality.verdict import Verdict, above, below

_HASH, _ELLIPSIS, _BULLET, _MINUS = map(ord, "#…•-")


def judge(texts: pa.Array, options: Gopher) -> Verdict:
    tokens, words, letters, alphabetic, caseless, stops, foreign, hashes, ellipses, lines, bullets, trailing = (
        np.concatenate([measure(documents, options) for documents in in_batches(texts)]).T
    )
    # The word lengths suit alphabets, and not scripts such as Han, Hangul or Tamil.
    cased = 2 * caseless <= words
    # Languages with longer words have more punctuation for each, so only English has it counted against it.
    english = ~above(foreign, words, stop_words.OTHER_SHARE)
    counted = words + english * (tokens - words)
    needs_stop_words = english | bool(options.stop_words)
    failed = {
        "too few words": below(words, 1, options.min_words),
        "too many words": above(words, 1, options.max_words),
        "words too short": cased & below(letters, words, options.min_word_length),
        "words too long": cased & above(letters, words, options.max_word_length),
        "too many hashes": above(hashes, tokens, options.max_hashes),
        "too many ellipses": above(ellipses, tokens, options.max_ellipses),
        "too many bullet lines": above(bullets, lines, options.max_bullet_lines),
        "too many ellipsis lines": above(trailing, lines, options.max_ellipsis_lines),
        "too few alphabetic words": below(alphabetic, counted, options.min_alphabetic),
        "too few stop words": needs_stop_words & below(stops, 1, options.min_stop_words),
    }
    return Verdict(failed)


def measure(documents: Documents, options: Gopher) -> np.ndarray:
    counts = np.zeros((len(documents), 5), np.int64)
    _count_symbols(documents.points, documents.offsets, documents.kinds, counts)
    return np.hstack([summed(documents, partial(_measure_words, options)), counts])


def _measure_words(options: Gopher, documents: Documents, tokens: Tokens) -> np.ndarray:
    counts, listed = np.zeros((len(documents), 7), np.int64), _table(options.stop_words or stop_words.ENGLISH)
    last_rows, enough = np.full(len(listed), -1), (options.min_stop_words or 0, options.min_alphabetic or 0.0)
    _count_words(documents.points, *tokens, listed, last_rows, *enough, _table(stop_words.OTHER), counts)
    return counts


@cache
def _table(words: tuple[str, ...]) -> np.ndarray:
    table = np.zeros(1 << max(12, (4 * len(words)).bit_length()), np.uint64)
    for word in words:
        enter(table, len(table), np.uint64(hash_of(np.array([*map(ord, word)], np.int32), 0, len(word))))
    return table


@compile_borrowing
def _count_words(
    points: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    kinds: np.ndarray,
    offsets: np.ndarray,
    listed: np.ndarray,
    last_rows: np.ndarray,
    min_stop_words: int,
    min_alphabetic: float,
    other: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Words are looked up only until a document is sure to pass the rules that depend on its language."""
    for row in range(len(offsets) - 1):
        words = letters = alphabetic = caseless = found = foreign = 0
        for at in range(np.uint64(offsets[row]), np.uint64(offsets[row + 1])):
            is_word = kinds[at] & ch.CONTENT != 0
            words, letters = words + is_word, letters + is_word * (stops[at] - starts[at])
            alphabetic += kinds[at] & ch.LETTER != 0
            caseless += kinds[at] & ch.CASELESS != 0
        tokens = offsets[row + 1] - offsets[row]
        for token in range(offsets[row], offsets[row + 1]):
            if found >= min_stop_words and alphabetic / tokens >= min_alphabetic:
                break
            key = hash_of(points, np.int64(starts[token]), np.int64(stops[token]))
            slot, entry = find(listed, len(listed), key)
            if listed[slot] == entry and last_rows[slot] != row:
                last_rows[slot], found = row, found + 1
            foreign += (kinds[token] & ch.NOT_ASCII != 0) | (other[find(other, len(other), key)[0]] == entry)
        for column, count in enumerate((tokens, words, letters, alphabetic, caseless, found, foreign)):
            counts[row, column] = count


@compile_borrowing
def _count_symbols(points: np.ndarray, offsets: np.ndarray, kinds: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(offsets) - 1):
        at, end = offsets[row], offsets[row + 1]
        hashes, ellipses = occurrences(points, at, end, _HASH), occurrences(points, at, end, _ELLIPSIS)
        pairs = dots = lines = bullets = trailing = 0
        for place in range(np.uint64(at + 1), np.uint64(end)):
            pairs += (points[place] == DOT) & (points[place - np.uint64(1)] == DOT)
        for later in range(at, end if pairs else at):
            dots = dots + 1 if points[later] == DOT else 0
            if dots == 3:
                ellipses, dots = ellipses + 1, 0
        while at < end:
            following = line_end(points, kinds, at, end)
            start, stop = stripped(points, kinds, at, following)
            at, lines = following + 1, lines + 1
            if start < stop:
                bullets += points[start] in (_BULLET, _MINUS)
                trailing += points[stop - 1] == _ELLIPSIS or ends_in_dots(points, start, stop)
        for column, count in enumerate((hashes, ellipses, lines, bullets, trailing)):
            counts[row, column] = count
