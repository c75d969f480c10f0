"""The rules of C4 (Raffel and others, 2020), which remove lines. Its list of bad words is left out."""

import numpy as np
import pyarrow as pa

from etl.compiled import compile_borrowing
from etl.curation.quality import characters as ch
from etl.curation.quality.documents import (
    NEWLINE,
    Documents,
    ends_in_dots,
    ends_sentence,
    in_batches,
    line_end,
    occurrences,
    stripped,
)
from etl.curation.quality.options import C4
from etl.curation.quality.splitter import WIDE_WORD, Tokens, summed
from etl.curation.quality.verdict import Verdict

# What can be wrong with a line, in the order in which it is checked.
_LONG_WORD, _UNFINISHED, _FEW_WORDS, _LOREM_IPSUM, _JAVASCRIPT, _BRACKET, _POLICY = range(7)
_REMOVED = {
    _LONG_WORD: "with a long word",
    _UNFINISHED: "without terminal punctuation",
    _FEW_WORDS: "with too few words",
    _JAVASCRIPT: "about JavaScript",
    _POLICY: "about policies",
}
POLICIES = ("terms of use", "privacy policy", "cookie policy", "uses cookies", "use of cookies", "use cookies")
_PHRASES = {"lorem ipsum": _LOREM_IPSUM, "javascript": _JAVASCRIPT} | dict.fromkeys(POLICIES, _POLICY)
# A phrase is compared as two numbers: its last 8 bytes, and the up to 8 before those.
_TAILS = np.array([int.from_bytes(phrase[-8:].encode()) for phrase in _PHRASES])
_HEADS = np.array([int.from_bytes(phrase[:-8].encode()) for phrase in _PHRASES])
_HEAD_MASKS = np.array([256 ** len(phrase[:-8]) - 1 for phrase in _PHRASES])
_FAULTS = np.array([1 << fault for fault in _PHRASES.values()])
_EDIT, _CITATION_NEEDED = (np.array([*map(ord, text)]) for text in ("[edit]", "[citation needed]"))
_OPENING, _CLOSING, _CURLY, _QUOTE, _APOSTROPHE, _A, _Z = map(ord, "[]{\"'AZ")


def judge(texts: pa.Array, options: C4) -> Verdict:
    parts, counts = [], []
    for documents in in_batches(texts):
        edited, found = edit(documents, options)
        parts.append(edited.to_arrow())
        counts.append(np.column_stack([found, summed(edited, measure_sentences)]))
    *lines, sentences = np.concatenate(counts).T
    failed = {
        "lorem ipsum": lines[_LOREM_IPSUM] > 0,
        "curly bracket": lines[_BRACKET] > 0,
        "too few sentences": sentences < (options.min_sentences or 1),
    }
    return Verdict(failed, pa.concat_arrays(parts), {name: lines[fault] for fault, name in _REMOVED.items()})


def edit(documents: Documents, options: C4) -> tuple[Documents, np.ndarray]:
    """The lines that are kept, and for each document how many lines had each fault. It overwrites `documents`."""
    checked = [True, options.terminal_punctuation, True, options.lorem_ipsum, options.javascript]
    faults = sum(on << fault for fault, on in enumerate([*checked, options.curly_bracket, options.policy]))
    limits = faults, options.citations, options.max_word_length or 1 << 31, options.min_line_words or 0
    offsets, counts = np.zeros_like(documents.offsets), np.zeros((len(documents), _POLICY + 1), np.int64)
    _edit(documents.points, documents.offsets, documents.kinds, *limits, offsets, counts)
    return Documents(documents.points, offsets, documents.kinds), counts


def measure_sentences(documents: Documents, tokens: Tokens) -> np.ndarray:
    counts = np.zeros(len(documents), np.int64)
    _count_sentences(documents.points, *tokens, counts)
    return counts


@compile_borrowing
def _edit(
    points: np.ndarray,
    offsets: np.ndarray,
    kinds: np.ndarray,
    checked: int,
    citations: bool,
    max_word_length: int,
    min_words: int,
    ends: np.ndarray,
    counts: np.ndarray,
) -> None:
    for row in range(len(offsets) - 1):
        at, end, size = offsets[row], offsets[row + 1], ends[row]
        while at < end:
            following = line_end(points, kinds, at, end)
            start, stop = stripped(points, kinds, at, following)
            at = following + 1
            words, longest = _count_words(points, kinds, start, stop)
            if citations and occurrences(points, start, stop, _OPENING):
                stop = _remove_citations(points, kinds, start, stop)
            quoted = start < stop and points[stop - 1] in (_QUOTE, _APOSTROPHE)
            finished = quoted or (ends_sentence(points, kinds, start, stop) and not ends_in_dots(points, start, stop))
            faults = (longest > max_word_length) << _LONG_WORD | (not finished) << _UNFINISHED
            faults = (faults | (words < min_words) << _FEW_WORDS | _phrases(points, start, stop)) & checked
            if faults:
                fault = 0
                while not faults >> fault & 1:
                    fault += 1
                counts[row, fault] += 1
                if fault in (_LOREM_IPSUM, _BRACKET):
                    break
                continue
            if size > ends[row]:
                points[size], size = NEWLINE, size + 1
            else:
                start = stripped(points, kinds, start, stop)[0]
            for place in range(start, stop):
                points[np.uint64(size)], size = points[np.uint64(place)], size + 1
        ends[row + 1] = stripped(points, kinds, ends[row], size)[1]


@compile_borrowing
def _count_words(points: np.ndarray, kinds: np.ndarray, start: int, stop: int) -> tuple[int, int]:
    """The words between spaces, and the length of the longest. Text without spaces has a word every few characters."""
    words = unspaced = length = longest = 0
    for at in range(np.uint64(start), np.uint64(stop)):
        kind = kinds[np.uint32(points[at])]
        length = (length + 1) * (kind & (ch.SPACE | ch.UNSPACED) == 0)
        words, unspaced, longest = words + (length == 1), unspaced + (kind & ch.UNSPACED != 0), max(longest, length)
    return words + unspaced // WIDE_WORD, longest


@compile_borrowing
def _remove_citations(points: np.ndarray, kinds: np.ndarray, at: int, stop: int) -> int:
    """Remove marks such as `[1]` from a line, in place. Returns the line's new end."""
    size = at
    while at < stop:
        if points[at] == _OPENING:
            end, edit, needed = at + 1, 0, 0
            while end < stop and kinds[points[end]] & ch.DIGIT:
                end += 1
            for place in range(min(stop - at, len(_CITATION_NEEDED))):
                edit += place < len(_EDIT) and points[at + place] == _EDIT[place]
                needed += points[at + place] == _CITATION_NEEDED[place]
            if end < stop and points[end] == _CLOSING:
                at = end + 1
                continue
            if edit == len(_EDIT) or needed == len(_CITATION_NEEDED):
                at += edit if edit == len(_EDIT) else needed
                continue
        points[size] = points[at]
        size, at = size + 1, at + 1
    return size


@compile_borrowing
def _phrases(points: np.ndarray, start: int, stop: int) -> int:
    """A bit for each fault that lies in a phrase, in any case, or in a curly bracket."""
    head = tail = faults = 0
    for at in range(np.uint64(start), np.uint64(stop)):
        point = points[at]
        head, tail = head << 8 | tail >> 56 & 0xFF, tail << 8 | min(point + 32 * (_A <= point <= _Z), 255)
        faults |= (point == _CURLY) << _BRACKET
        for phrase in range(len(_TAILS)):
            if tail == _TAILS[phrase] and head & _HEAD_MASKS[phrase] == _HEADS[phrase]:
                faults |= _FAULTS[phrase]
    return faults


@compile_borrowing
def _count_sentences(
    points: np.ndarray,
    starts: np.ndarray,
    stops: np.ndarray,
    kinds: np.ndarray,
    offsets: np.ndarray,
    counts: np.ndarray,
) -> None:
    """A sentence begins a line, or is the first word after a full stop, or in Thai after a space."""
    for row in range(len(offsets) - 1):
        ended = False
        for at in range(offsets[row], offsets[row + 1]):
            begins = at == offsets[row] or (ended and kinds[at] & (ch.CONTENT | ch.CURRENCY) != 0)
            for place in range(starts[at] if begins else stops[at - 1], starts[at]):
                begins |= points[place] == NEWLINE or kinds[at - 1] & ch.UNPUNCTUATED != 0
            counts[row] += begins
            ended = (ended and not begins) or (stops[at] - starts[at] == 1 and kinds[at] & ch.TERMINAL != 0)
