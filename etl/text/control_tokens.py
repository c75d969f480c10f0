"""Keep a control token that someone typed, such as `<|im_end|>`, as text, beside real ones in the same string.

An escaped token has a noncharacter after its first character. Such a string goes to a copy of the tokenizer in which
every control token has its id but a name that no text holds, after its real control tokens have got those names.
"""

import json
import re
import secrets
from collections.abc import Collection, Iterable, Sequence

import numpy as np

ESCAPE = "\ufdd0"


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the tokens, the longest first. With no tokens it matches nothing."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def escaped(token: str) -> str:
    return token[0] + ESCAPE + token[1:]


class SpelledTokens:
    """Decides which of the control tokens that a plain text spells stay text: all or none if `split` says so.

    A text that starts or ends with a control token was formatted for the model, and keeps its tokens. In any other, the
    `boundaries` stay text, since they would cut the document in two. `first` and `last` are put around each text.
    """

    def __init__(
        self,
        tokens: Sequence[str],
        boundaries: Sequence[str],
        first: Sequence[str],
        last: Sequence[str],
        split: bool | None,
    ) -> None:
        self._tokens, self._first, self._last, self._split = tuple(tokens), tuple(first), tuple(last), split
        self._any, self._initials = pattern_of(tokens), {token[0] for token in tokens}
        self._as_text = pattern_of(boundaries if split is None else tokens if split else ())

    def escape(self, texts: list[str]) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The texts with their marks, and how many control tokens of each stay text and how many do not."""
        texts, (as_text, as_tokens) = list(texts), np.zeros((2, len(texts)), np.int64)
        # Looking for one character is many times faster than a pattern, which takes half as long as tokenizing.
        for row in {row for initial in self._initials for row, text in enumerate(texts) if initial in text}:
            text, count = texts[row], len(self._any.findall(texts[row]))
            if not count:
                continue
            if self._split or not (text.lstrip().startswith(self._tokens) or text.rstrip().endswith(self._tokens)):
                text, as_text[row] = self._as_text.subn(lambda match: escaped(match[0]), text)
            else:
                # White space would hide that the text has its BOS or EOS already.
                text = text.lstrip() if text.lstrip().startswith(self._first) else text
                text = text.rstrip() if text.rstrip().endswith(self._last) else text
            texts[row], as_tokens[row] = text, count - as_text[row]
        return texts, as_text, as_tokens


class Renaming:
    def __init__(self, tokens: Collection[str]) -> None:
        stem = secrets.token_hex(8)
        self._names = {token: f"<{stem}{number}>" for number, token in enumerate(tokens)}
        self._replacements = self._names | {escaped(token): token for token in tokens}
        self._pattern = pattern_of(self._replacements)

    def text(self, text: str) -> str:
        return self._pattern.sub(lambda match: self._replacements[match[0]], text)

    def definition(self, definition: str) -> str:
        """A tokenizer.json with the new names. Its model loses the old ones too, or it could spell them itself."""
        content, names = json.loads(definition), self._names
        for token in content["added_tokens"]:
            token["content"] = names.get(token["content"], token["content"])
        model = content["model"]
        if isinstance(model["vocab"], dict):
            model["vocab"] = {names.get(token, token): number for token, number in model["vocab"].items()}
        else:
            model["vocab"] = [[names.get(token, token), score] for token, score in model["vocab"]]
        if model.get("unk_token") in names:
            model["unk_token"] = names[model["unk_token"]]
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [pair for pair in pairs if names.keys().isdisjoint([*pair, "".join(pair)])]
        return json.dumps(content | {"post_processor": None})
