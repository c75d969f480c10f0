"""What every kind of tokenizer offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from etl.text.control_tokens import escaped, pattern_of
from etl.text.sequences import Sequences

_USUAL_TOKENS = {
    "bos_token": ("<s>", "<bos>", "<sos>", "[BOS]", "<sos/eos>"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<sos/eos>", "<|endoftext|>"),
    "pad_token": ("<pad>", "[PAD]", "<blank>", "<blk>"),
    "unk_token": ("<unk>", "[UNK]"),
}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


@dataclass(frozen=True)
class PairFormat:
    """What a tokenizer puts around two texts."""

    prefix: Sequence[int]
    middle: Sequence[int]
    suffix: Sequence[int]
    types: Sequence[int]
    """The token types of a pair whose texts have one token each."""


class Tokenizer(ABC):
    special: dict[str, str]
    """Tokens by the names that templates know, such as `eos_token`."""
    # What the tokenizer itself puts around a text.
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()

    @abstractmethod
    def encode(self, texts: list[str]) -> Sequences:
        """Tokenize the texts, adding no special tokens."""

    @abstractmethod
    def decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def token_id(self, token: str) -> int | None: ...

    @property
    @abstractmethod
    def tokens(self) -> list[str | None]:
        """The tokens, indexed by id."""

    @property
    def markers(self) -> list[str]:
        """The tokens that are cut out of a text before the rest is tokenized."""
        return []

    @property
    def control_tokens(self) -> list[str]:
        """The markers that stand for no text, such as a turn's end. Tags such as `<think>` are not among them."""
        return []

    @property
    def boundary_tokens(self) -> list[str]:
        """The control tokens that start, end or pad a document, unless one also parts two texts, as RoBERTa's does."""
        named = {self.special.get(name) for name in ("bos_token", "eos_token", "pad_token")}
        if self.prefix and self.suffix and (pair := self.pair_format):
            named -= {self.tokens[number] for number in pair.middle}
        return [token for token in self.control_tokens if token in named]

    @cached_property
    def control_pattern(self) -> re.Pattern[str]:
        return pattern_of(self.control_tokens)

    def escape(self, text: str) -> tuple[str, int]:
        """Mark the control tokens in `text` for `encode` to read as text, and count them.

        The marks last through a template, so the result may become part of a longer text.
        """
        return self.control_pattern.subn(lambda match: escaped(match[0]), text)

    @property
    def pair_format(self) -> PairFormat | None:
        return None

    @property
    def size(self) -> int:
        return len(self.tokens)

    @property
    def unknown(self) -> str | None:
        """The token for what the vocabulary lacks."""
        return self.special.get("unk_token")

    def special_id(self, name: str) -> int | None:
        return self.token_id(self.special[name]) if name in self.special else None

    def token_bytes(self) -> list[bytes]:
        """The most likely text of each token, indexed by id. The caller must verify it."""
        return [bytes_of(token or "") for token in self.tokens]


def usual_tokens(tokens: Collection[str]) -> dict[str, str]:
    if list(tokens) == ["<|endoftext|>"]:
        return dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    found = {name: [token for token in usual if token in tokens] for name, usual in _USUAL_TOKENS.items()}
    return {name: usual[0] for name, usual in found.items() if usual}


def by_id(vocabulary: Mapping[str, int]) -> list[str | None]:
    tokens: list[str | None] = [None] * (max(vocabulary.values()) + 1)
    for token, number in vocabulary.items():
        tokens[number] = token
    return tokens


def bytes_of(token: str) -> bytes:
    match = _BYTE_TOKEN.fullmatch(token)
    return bytes.fromhex(match[1]) if match else token.replace("▁", " ").encode()
