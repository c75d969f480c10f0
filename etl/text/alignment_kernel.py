"""The compiled loop that walks along a text and its tokens together."""

import numpy as np

from etl.compiled import compile_now
from etl.intrinsics import count_bits, load_word

# An unsigned index spares numba its check for negative ones.
_at = np.uint64
_HIGH_BITS = np.uint64(0x8080808080808080)


@compile_now
def walk(
    ids: np.ndarray,
    id_offsets: np.ndarray,
    vocabulary: np.ndarray,
    vocabulary_offsets: np.ndarray,
    texts: np.ndarray,
    text_offsets: np.ndarray,
    edges: np.ndarray,
    edge_offsets: np.ndarray,
    trained: np.ndarray,
    aligned: np.ndarray,
) -> None:
    """Mark the tokens that overlap a span as `trained`, and a row as `aligned` if its tokens' bytes match its text.

    `edges` come in characters, and are changed to bytes.
    A space that the tokenizer put in front, and white space that it stripped, do not count as a mismatch.
    """
    for row in range(len(aligned)):
        base, end, stop = text_offsets[row], text_offsets[row + 1], edge_offsets[row + 1]
        at, characters = base, 0
        for edge in range(edge_offsets[row], stop):
            while characters + 8 <= edges[_at(edge)]:
                # Every byte starts a character, but for those that begin with the bits 10.
                word = load_word(texts, at + 1)
                at, characters = at + 8, characters + 8 - count_bits(word & ~(word << _at(1)) & _HIGH_BITS)
            while characters < edges[_at(edge)]:
                at += 1
                characters += texts[_at(at)] & 0xC0 != 0x80
            edges[_at(edge)] = at - base
        at, edge, matches, waiting = base, edge_offsets[row], True, id_offsets[row]
        for token in range(id_offsets[row], id_offsets[row + 1]):
            number = _at(ids[_at(token)])
            first, last = vocabulary_offsets[number], vocabulary_offsets[number + _at(1)]
            if first < last and (at == end or texts[_at(at)] != vocabulary[_at(first)]):
                first += vocabulary[first] == 32
                while (
                    first < last
                    and at < end
                    and texts[at] != vocabulary[first]
                    and (texts[at] == 32 or 9 <= texts[at] <= 13)
                ):
                    at += 1
            if first == last:
                continue
            if at + last - first > end:
                matches = False
                break
            if last - first <= 8:
                differing = load_word(texts, at) ^ load_word(vocabulary, first)
                matches &= differing << _at(64 - 8 * (last - first)) == 0
            else:
                for step in range(last - first):
                    matches &= texts[_at(at + step)] == vocabulary[_at(first + step)]
            while edge < stop and base + edges[_at(edge + 1)] <= at:
                edge += 2
            at += last - first
            # A token that has no text goes with the next.
            if edge < stop and base + edges[_at(edge)] < at:
                trained[_at(token)] = True
                for empty in range(waiting, token):
                    trained[empty] = True
            waiting = token + 1
        while at < end and (texts[at] == 32 or 9 <= texts[at] <= 13):
            at += 1
        aligned[row] = matches and at == end
