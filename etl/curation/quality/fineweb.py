"""The rules that FineWeb adds to those of Gopher and C4 (Penedo and others, 2024)."""

import numpy as np
import pyarrow as pa

from etl.compiled import compile_borrowing
from etl.curation.quality import characters as ch
from etl.curation.quality.documents import NEWLINE, Documents, ends_sentence, in_batches, occurrences
from etl.curation.quality.hashes import cleared, empty_table, enter, hash_of
from etl.curation.quality.options import FineWeb
from etl.curation.quality.splitter import summed
from etl.curation.quality.verdict import Verdict, above, below

# A character of Chinese or Japanese says about as much as so many of English.
WIDE_LENGTH = 3


def judge(texts: pa.Array, options: FineWeb) -> Verdict:
    table = empty_table()
    counts = np.concatenate([measure(documents, options, table) for documents in in_batches(texts)])
    size, tokens, newlines, lines, punctuated, short, in_repeats = counts.T
    failed = {
        "no text": lines == 0,
        "too few punctuated lines": below(punctuated, lines, options.min_punctuated_lines),
        "too many short lines": above(short, lines, options.max_short_lines),
        "text in repeated lines": above(in_repeats, size - newlines, options.max_line_characters),
        "too many newlines": above(newlines, tokens, options.max_newlines),
    }
    return Verdict(failed)


def measure(documents: Documents, options: FineWeb, table: np.ndarray) -> np.ndarray:
    counts = np.zeros((len(documents), 5), np.int64)
    _count_lines(documents.points, documents.offsets, documents.kinds, options.short_line_length, table, counts)
    tokens = summed(documents, lambda _, tokens: np.diff(tokens.offsets))
    return np.column_stack([np.diff(documents.offsets), tokens, counts])


@compile_borrowing
def _count_lines(
    points: np.ndarray, offsets: np.ndarray, kinds: np.ndarray, short: int, table: np.ndarray, counts: np.ndarray
) -> None:
    for row in range(len(offsets) - 1):
        start, end = offsets[row], offsets[row + 1]
        counts[row, 0] = occurrences(points, start, end, NEWLINE)
        size = cleared(table, counts[row, 0] + 1)
        while start < end:
            stop, wide, blank = start, 0, ch.SPACE
            while stop < end and points[np.uint64(stop)] != NEWLINE:
                kind = kinds[np.uint32(points[np.uint64(stop)])]
                stop, wide, blank = stop + 1, wide + (kind & ch.WIDE != 0), blank & kind
            if not blank:
                counts[row, 1] += 1
                counts[row, 2] += ends_sentence(points, kinds, start, stop)
                counts[row, 3] += stop - start + (WIDE_LENGTH - 1) * wide <= short
                counts[row, 4] += enter(table, size, hash_of(points, start, stop))[1] * (stop - start)
            start = stop + 1
