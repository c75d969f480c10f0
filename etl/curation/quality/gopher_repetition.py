"""The repetition rules of Gopher (Rae and others, 2021)."""

from functools import partial

import numpy as np
import pyarrow as pa

from etl.compiled import compile_borrowing
from etl.curation.quality.documents import NEWLINE, Documents, in_batches, occurrences, stripped
from etl.curation.quality.hashes import FACTOR, cleared, empty_table, enter, hash_of
from etl.curation.quality.options import GopherRepetition
from etl.curation.quality.splitter import Tokens, summed
from etl.curation.quality.verdict import Verdict, above

_LONGEST_TOP, _LONGEST = 4, 10


def judge(texts: pa.Array, options: GopherRepetition) -> Verdict:
    table = empty_table()
    counts = np.concatenate([measure(documents, table) for documents in in_batches(texts)]).T
    size, paragraphs, same_paragraphs, in_paragraphs, lines, same_lines, in_lines, *in_ngrams = counts
    failed = {
        "no text": size == 0,
        "repeated paragraphs": above(same_paragraphs, paragraphs, options.max_paragraphs),
        "text in repeated paragraphs": above(in_paragraphs, size, options.max_paragraph_characters),
        "repeated lines": above(same_lines, lines, options.max_lines),
        "text in repeated lines": above(in_lines, size, options.max_line_characters),
    }
    for n, covered in enumerate(in_ngrams, 2):
        name, key = (f"top {n}-gram", f"top_{n}gram") if n <= _LONGEST_TOP else (f"repeated {n}-grams", f"{n}grams")
        failed[name] = above(covered, size, getattr(options, f"max_{key}"))
    return Verdict(failed)


def measure(documents: Documents, table: np.ndarray) -> np.ndarray:
    paragraphs, lines = np.zeros((2, len(documents), 3), np.int64)
    for newlines, counts in ((2, paragraphs), (1, lines)):
        _count_repeats(documents.points, documents.offsets, documents.kinds, newlines, table, counts)
    ngrams = summed(documents, partial(_measure_ngrams, table))
    return np.column_stack([np.diff(documents.offsets), paragraphs, lines, ngrams])


def _measure_ngrams(table: np.ndarray, documents: Documents, tokens: Tokens) -> np.ndarray:
    most, counts = np.diff(tokens.offsets).max() + 1, np.zeros((len(documents), _LONGEST - 1), np.int64)
    (words, ngrams), (before, times) = np.empty((2, most), np.uint64), np.zeros((2, most), np.int32)
    scratch = words, ngrams, before, times, table, np.empty(len(table), np.int32)
    _count_ngrams(documents.points, tokens.starts, tokens.stops, tokens.offsets, *scratch, counts)
    return counts


@compile_borrowing
def _count_repeats(
    points: np.ndarray, offsets: np.ndarray, kinds: np.ndarray, newlines: int, table: np.ndarray, counts: np.ndarray
) -> None:
    """Cut at each run of so many newlines or more. Count the parts, the repeated ones, and their characters."""
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        if newlines > 1:
            start, end = stripped(points, kinds, start, end)
        size, at = cleared(table, occurrences(points, start, end, NEWLINE) + 1), start
        while at <= end:
            stop = at
            while stop < end and points[np.uint64(stop)] != NEWLINE:
                stop += 1
            at = stop
            while at < end and points[at] == NEWLINE:
                at += 1
            if stop == end or at - stop >= newlines:
                seen = enter(table, size, hash_of(points, start, stop))[1]
                counts[row, 0] += 1
                counts[row, 1] += seen
                counts[row, 2] += seen * (stop - start)
                start, at = at, at + (stop == end)


@compile_borrowing
def _count_ngrams(
    points: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    offsets: np.ndarray,
    words: np.ndarray,
    ngrams: np.ndarray,
    before: np.ndarray,
    times: np.ndarray,
    table: np.ndarray,
    firsts: np.ndarray,
    counts: np.ndarray,
) -> None:
    """For each n, the characters that the commonest n-gram covers with its spaces, or repeated n-grams without."""
    for row in range(len(offsets) - 1):
        count = offsets[row + 1] - offsets[row]
        for at in range(count):
            start, stop = np.int64(starts[offsets[row] + at]), np.int64(stops[offsets[row] + at])
            words[at] = ngrams[at] = hash_of(points, start, stop)
            before[at + 1] = before[at] + stop - start
        for n in range(2, min(_LONGEST, count) + 1):
            places, size, at, best = count - n + 1, cleared(table, count), 0, 0
            for place in range(places):
                ngrams[place] = (ngrams[place] ^ ngrams[place] >> np.uint64(31)) * FACTOR + words[
                    np.uint64(place + n - 1)
                ]
                times[place] = 0
            while at < places:
                slot, seen = enter(table, size, ngrams[at])
                if n <= _LONGEST_TOP:
                    first = firsts[slot] = firsts[slot] if seen else at
                    times[first] += 1
                    if times[first] > times[best] or (times[first] == times[best] and first < best):
                        best = first
                elif seen:
                    counts[row, n - 2] += before[at + n] - before[at]
                    at += n - 1
                at += 1
            if n <= _LONGEST_TOP:
                counts[row, n - 2] = times[best] * (before[best + n] - before[best] + n - 1)
            elif counts[row, n - 2] == 0:
                break  # nor can a longer one repeat
