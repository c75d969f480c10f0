"""Tokenizers with one token for each character."""

from functools import cached_property

import numpy as np

from etl.text.base import Tokenizer, by_id, usual_tokens
from etl.text.control_tokens import ESCAPE
from etl.text.sequences import Sequences

_SPACES = (" ", "<space>", "▁", "|")


class Characters(Tokenizer):
    """A character that the vocabulary lacks becomes its unknown token, or -1 if it has none."""

    def __init__(self, vocabulary: dict[str, int], special: dict[str, str]) -> None:
        self._ids = vocabulary
        self.special = usual_tokens(vocabulary) | special
        self._space = next(
            (token for token in (special.get("word_delimiter_token"), *_SPACES) if token in vocabulary), None
        )
        single = {ord(token): number for token, number in vocabulary.items() if len(token) == 1}
        if self._space:
            single[ord(" ")] = vocabulary[self._space]
        unknown = self.special_id("unk_token")
        self._table = np.full(max(single, default=0) + 2, -1 if unknown is None else unknown, np.int64)
        self._table[list(single)] = list(single.values())

    def encode(self, texts: list[str]) -> Sequences:
        points = code_points(texts)
        return Sequences(self._table.take(points.ids, mode="clip"), points.lengths)

    def decode(self, ids: list[int]) -> str:
        return "".join(" " if self.tokens[n] == self._space else self.tokens[n] or "" for n in ids)

    def token_id(self, token: str) -> int | None:
        return self._ids.get(token)

    @cached_property
    def tokens(self) -> list[str | None]:
        return by_id(self._ids)


class CtcCharacters(Characters):
    """The vocabulary of a model such as wav2vec2. If its letters have one case, a text's are changed to that."""

    def __init__(self, vocabulary: dict[str, int], special: dict[str, str]) -> None:
        super().__init__(vocabulary, special)
        letters = "".join(token for token in vocabulary if len(token) == 1)
        self._in_case = str.upper if letters.isupper() else str.lower if letters.islower() else str

    def encode(self, texts: list[str]) -> Sequences:
        if self.unknown:
            texts = [text.replace(self.unknown, ESCAPE) for text in texts]
        return super().encode(list(map(self._in_case, texts)))


def code_points(texts: list[str]) -> Sequences:
    points = np.frombuffer("".join(texts).encode("utf-32-le"), "<i4")
    return Sequences(points, np.fromiter(map(len, texts), np.int64, len(texts)))
