"""Find the tokens that overlap spans of a text, without asking the tokenizer for offsets.

With most tokenizers, the tokens' bytes join up to the text, so walking along both finds and verifies each token's
position. Where a normalizer has changed the text, the tokens before each boundary are counted by tokenizing its parts.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from etl.text.control_tokens import ESCAPE
from etl.text.sequences import Sequences
from etl.text.skeleton import Span
from etl.text.tokenizer import Tokenizer

_WORD_TOKENS = 4


class Aligner:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, texts: list[str], spans: Sequence[Sequence[Span]]) -> tuple[Sequences, np.ndarray]:
        """Tokenize the texts and mark the tokens in `spans` as trained. Also returns which texts failed to align."""
        rows = self._tokenizer.encode(texts)
        trained, aligned = np.zeros(len(rows.ids), np.bool_), np.zeros(len(texts), np.bool_)
        if texts:
            from etl.text.alignment_kernel import walk

            data, kept = list(map(str.encode, texts)), list(spans)
            for row in (row for row, text in enumerate(texts) if ESCAPE in text):
                data[row], kept[row] = _without_escapes(texts[row], spans[row])
            edges = np.fromiter(chain.from_iterable(chain.from_iterable(kept)), np.int64)
            flat_edges = edges, 2 * _offsets(list(map(len, kept)))
            walk(rows.ids, _offsets(rows.lengths), *self._vocabulary, *_joined(data), *flat_edges, trained, aligned)
        starts = rows.starts
        for row in np.flatnonzero(~aligned).tolist():
            here = slice(starts[row], starts[row] + rows.lengths[row])
            if (mask := self.by_counting(texts[row], spans[row], rows.ids[here])) is not None:
                trained[here], aligned[row] = mask, True
        return Sequences(rows.ids, rows.lengths, trained), ~aligned

    def by_counting(self, text: str, spans: Sequence[Span], ids: np.ndarray) -> np.ndarray | None:
        """The trained mask, or None unless each part adds as many tokens to the text as to the part before it."""
        cuts = sorted({0, len(text), *(edge for span in spans for edge in span)})
        parts = [text[start:end] for start, end in pairwise(cuts)]
        singles = self._tokenizer.encode(parts).lengths
        pairs = self._tokenizer.encode([first + second for first, second in pairwise(["", *parts])])
        counts = np.cumsum(pairs.lengths - np.append(0, singles[:-1]))
        if counts[-1] != len(ids):
            return None
        # For each cut, the tokens wholly before it, and whether the next lies across it.
        before, across = {0: 0}, {0: False}
        added, ends = np.diff(counts, prepend=0), np.cumsum(pairs.lengths)
        for cut, count, new, end in zip(cuts[1:], counts.tolist(), added.tolist(), ends.tolist(), strict=True):
            if not 0 <= new <= count <= len(ids):
                return None
            differing = np.flatnonzero(pairs.ids[end - new : end] != ids[count - new : count])
            # A cut can change the tokens of the word that it falls in, but no more.
            if len(differing) and differing[0] < new - _WORD_TOKENS:
                return None
            before[cut], across[cut] = count, False
            if len(differing):
                first, rest = count - new + int(differing[0]), pairs.ids[end - new + differing[0] : end]
                wanted = self._sizes[rest].sum()
                reached = np.cumsum(np.append(0, self._sizes[ids[first : first + wanted]]))
                whole = int(reached.searchsorted(wanted, side="right")) - 1
                before[cut], across[cut] = first + whole, bool(reached[whole] < wanted)
        mask = np.zeros(len(ids), np.bool_)
        for start, end in spans:
            mask[before[start] : before[end] + across[end]] = True
        return mask

    @cached_property
    def _sizes(self) -> np.ndarray:
        return np.diff(self._vocabulary[1])

    @cached_property
    def _vocabulary(self) -> tuple[np.ndarray, np.ndarray]:
        return _joined(self._tokenizer.token_bytes())


def _offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def _joined(parts: list[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Join bytes and give their offsets. Eight spare bytes follow, since `walk` reads whole words."""
    return np.frombuffer(b"".join([*parts, bytes(8)]), np.uint8), _offsets(list(map(len, parts)))


def _without_escapes(text: str, spans: Sequence[Span]) -> tuple[bytes, list[Span]]:
    moved = [(start - text.count(ESCAPE, 0, start), end - text.count(ESCAPE, 0, end)) for start, end in spans]
    return text.replace(ESCAPE, "").encode(), moved
