"""Load a feature's tokenizer: either major version of Hugging Face tokenizers, SentencePiece, or characters."""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from etl.errors import require
from etl.options import OptionError
from etl.text.base import PairFormat, Tokenizer, by_id, bytes_of, usual_tokens
from etl.text.characters import Characters, CtcCharacters
from etl.text.control_tokens import ESCAPE, Renaming
from etl.text.sequences import Sequences

# The names under which a dataset keeps a tokenizer's files.
TOKENIZER, SENTENCEPIECE, VOCABULARY, SPECIAL = "tokenizer.json", "tokenizer.model", "vocab.json", "special_tokens.json"
# Which of BOS and EOS go around a text, for a SentencePiece model, whose own file does not say.
AFFIXES = "affixes.json"

# Byte-level vocabularies write each byte with a printable character.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {0x100 + n: byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class HuggingFace(Tokenizer):
    def __init__(self, definition: str, special: dict[str, str]) -> None:
        library = require("tokenizers", "text")
        try:
            inner = library.Tokenizer.from_str(definition)
            # Padding, truncation and dropout are a trainer's settings, which a file may have been saved with.
            if getattr(inner.model, "dropout", None) or re.search(r'"dropout":\s*0?\.\d*[1-9]', definition):
                inner = library.Tokenizer.from_str(re.sub(r'"dropout":\s*0?\.\d+', '"dropout":null', definition))
            self._compiled = hasattr(inner, "compile")
            if self._compiled:
                inner.padding = inner.truncation = None
                inner = inner.compile()
            else:
                inner.no_padding()
                inner.no_truncation()
        except Exception as error:  # the 0.2x line raises nothing narrower
            raise OptionError("tokenizer", f"tokenizers {library.__version__} cannot load it: {error}") from None
        self._inner, self._definition, self.special = inner, definition, special
        self._byte_level = bool(re.search(r'"type":\s*"ByteLevel"|"byte_level":\s*true', definition))
        bare, framed = (inner.encode("a", add_special_tokens=added).ids for added in (False, True))
        at = next(at for at in range(len(framed) + 1) if framed[at : at + len(bare)] == bare)
        self.prefix, self.suffix = framed[:at], framed[at + len(bare) :]

    def encode(self, texts: list[str]) -> Sequences:
        plain = self._encode(texts)
        rows = [row for row, text in enumerate(texts) if ESCAPE in text]
        if not rows or not self.control_tokens:
            return plain
        renaming, copy = self._renamed
        return plain.replaced(np.array(rows), copy._encode([renaming.text(texts[row]) for row in rows]))

    def _encode(self, texts: list[str]) -> Sequences:
        if self._compiled:
            # One at a time: a batch would start a pool of threads in each worker.
            encode = self._inner.encode
            return Sequences.of([np.from_dlpack(encode(text, add_special_tokens=False).ids_dlpack) for text in texts])
        return _joined([row.ids for row in self._inner.encode_batch_fast(texts, add_special_tokens=False)])

    def decode(self, ids: list[int]) -> str:
        return self._inner.decode(ids, skip_special_tokens=False)

    def token_id(self, token: str) -> int | None:
        return self._inner.token_to_id(token)

    @cached_property
    def tokens(self) -> list[str | None]:
        return by_id(self._inner.get_vocab())

    @property
    def markers(self) -> list[str]:
        return list(self._added.values())

    @cached_property
    def control_tokens(self) -> list[str]:
        named = set(self.special.values())
        tokens = [token.content for token in self._added_tokens.values() if token.special or token.content in named]
        return [token for token in tokens if len(token) > 1]

    @property
    def pair_format(self) -> PairFormat | None:
        pair = self._inner.encode(("a", "a")) if self._compiled else self._inner.encode("a", "a")
        ids, types, bare = list(pair.ids), list(pair.type_ids), self._inner.encode("a", add_special_tokens=False).ids
        places = [at for at in range(len(ids)) if ids[at : at + len(bare)] == bare]
        if len(places) != 2:
            return None
        first, second = places
        middle, suffix = ids[first + len(bare) : second], ids[second + len(bare) :]
        types = [*types[: first + 1], *types[first + len(bare) : second + 1], *types[second + len(bare) :]]
        return PairFormat(ids[:first], middle, suffix, types)

    @cached_property
    def unknown(self) -> str | None:
        if "unk_token" in self.special:
            return self.special["unk_token"]
        model = json.loads(self._definition)["model"]
        return model.get("unk_token") if model.get("unk_id") is None else self.tokens[model["unk_id"]]

    def token_bytes(self) -> list[bytes]:
        if self._byte_level:
            encoded = [(token or "").translate(_BYTE_OF).encode("latin-1", "replace") for token in self.tokens]
        else:
            encoded = super().token_bytes()
        for number, token in self._added.items():
            encoded[number] = token.encode()
        return encoded

    @cached_property
    def _added_tokens(self) -> dict[int, Any]:
        return self._inner.added_tokens if self._compiled else self._inner.get_added_tokens_decoder()

    @cached_property
    def _added(self) -> dict[int, str]:
        return {number: token.content for number, token in self._added_tokens.items()}

    @cached_property
    def _renamed(self) -> tuple[Renaming, "HuggingFace"]:
        renaming = Renaming(self.control_tokens)
        return renaming, HuggingFace(renaming.definition(self._definition), {})


class SentencePiece(Tokenizer):
    def __init__(self, model: bytes, special: dict[str, str], affixes: Collection[str]) -> None:
        library = require("sentencepiece", "text")
        try:
            self._inner = inner = library.SentencePieceProcessor(model_proto=model)
        except RuntimeError:
            raise OptionError("tokenizer", "the file is neither a tokenizer.json nor a SentencePiece model.") from None
        ids = {"bos": inner.bos_id(), "eos": inner.eos_id(), "pad": inner.pad_id(), "unk": inner.unk_id()}
        self.special = {f"{name}_token": inner.id_to_piece(n) for name, n in ids.items() if n >= 0} | special
        self.prefix, self.suffix = (
            [number] if name in affixes and (number := self.special_id(name)) is not None else []
            for name in ("bos_token", "eos_token")
        )

    def encode(self, texts: list[str]) -> Sequences:
        return _joined([self._inner.encode(text) for text in texts])

    def decode(self, ids: list[int]) -> str:
        text = b"".join(bytes_of(self._inner.id_to_piece(number)) for number in ids)
        return text.decode(errors="replace").removeprefix(" ")

    def token_id(self, token: str) -> int | None:
        number = self._inner.piece_to_id(token)
        return number if self._inner.id_to_piece(number) == token else None

    @cached_property
    def tokens(self) -> list[str | None]:
        return self._inner.id_to_piece(list(range(self._inner.get_piece_size())))


def load_tokenizer(assets: Mapping[str, bytes], special: Mapping[str, str]) -> Tokenizer | None:
    """The tokenizer among a feature's assets. `special` overrides the special tokens that it names."""
    saved = json.loads(assets.get(SPECIAL, b"{}"))
    named = saved | dict(special)
    tokenizer: Tokenizer
    if TOKENIZER in assets:
        tokenizer = HuggingFace(assets[TOKENIZER].decode(), named)
        # The files of GPT-2, BERT and RoBERTa name no token: transformers has the names in its code.
        if not saved:
            tokenizer.special = usual_tokens(tokenizer.markers) | named
    elif SENTENCEPIECE in assets:
        tokenizer = SentencePiece(assets[SENTENCEPIECE], named, json.loads(assets.get(AFFIXES, b"[]")))
    elif VOCABULARY in assets:
        tokenizer = (CtcCharacters if SPECIAL in assets else Characters)(json.loads(assets[VOCABULARY]), named)
    else:
        return None
    for name, token in special.items():
        if tokenizer.token_id(token) is None:
            raise OptionError("special_tokens", f"`{name}` is `{token}`, which is not in the vocabulary.")
    return tokenizer


def _joined(lists: list[Any]) -> Sequences:
    lengths = np.fromiter(map(len, lists), np.int64, len(lists))
    return Sequences(np.fromiter(chain.from_iterable(lists), np.int64, int(lengths.sum())), lengths)
