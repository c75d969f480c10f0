"""Keep a turn's tokens, such as `<|im_end|>`, as text where a message spells them, so that none ends its own turn.

Other special tokens, such as `<image>` or `<|python_tag|>`, are part of a message, and become their ids.
"""

import re
from collections.abc import Collection
from typing import Any

from etl.text.control_tokens import escaped, pattern_of
from etl.text.conversations import Message
from etl.text.probes import AGAIN, ASK, CALL, REPLY, RESULT, SYSTEM, TOOLS
from etl.text.template import RENDER_ERRORS, ChatTemplate
from etl.text.tokenizer import Tokenizer

KEPT_AS_TEXT = "special tokens in messages, kept as text"
NOT_DOUBLED = "special tokens at the start or end of a message, written once"


class TypedTokens:
    def __init__(self, template: ChatTemplate, closings: Collection[str], tokenizer: Tokenizer) -> None:
        """`closings` are the texts that end a reply."""
        find = tokenizer.control_pattern.findall
        bos, eos, pad = (tokenizer.special.get(f"{name}_token", "") for name in ("bos", "eos", "pad"))
        ends = {token for text in (*closings, eos) for token in find(text)}
        tokens = {*ends, *find(bos), *find(pad), *_turn_markers(template, tokenizer.control_pattern)}
        self._pattern, self._initials = pattern_of(tokens), {token[0] for token in tokens}
        self._ending = re.compile(rf"(?:(?:{pattern_of(ends).pattern})\s*)+\Z")
        plain = template.render([ASK, REPLY]).text
        self._bos = bos if bos and plain.startswith(bos) and plain.count(bos) == 1 else None

    def found(self, text: str) -> bool:
        return any(map(text.__contains__, self._initials)) and self._pattern.search(text) is not None

    def found_in(self, messages: list[Message], tools: list[Any] | None) -> bool:
        texts = [m["content"] if len(m) == 2 and type(m.get("content")) is str else repr(m) for m in messages]
        return self.found("".join([*texts, repr(tools)]))

    def written_once(self, messages: list[Message], findings: list[str]) -> list[Message]:
        """Remove BOS from the first message's start, and an end token from a reply's end: the template writes them."""
        changed = []
        for place, message in enumerate(messages):
            content = given = message.get("content")
            if type(content) is str:
                content = content.removeprefix(self._bos) if self._bos and not place else content
                content = self._ending.sub("", content) if message["role"] == "assistant" else content
            findings += [NOT_DOUBLED] * (content != given)
            changed.append(message if content == given else message | {"content": content})
        return changed

    def as_text(self, value: Any, findings: list[str]) -> Any:
        """Escape the tokens in every text of a JSON value."""
        if type(value) is str:
            value, count = self._pattern.subn(lambda match: escaped(match[0]), value)
            findings += [KEPT_AS_TEXT] * count
        elif type(value) is list:
            return [self.as_text(item, findings) for item in value]
        elif type(value) is dict:
            # `thinking` repeats `reasoning_content`.
            return {
                self.as_text(key, findings): self.as_text(item, [] if key == "thinking" else findings)
                for key, item in value.items()
            }
        return value


def _turn_markers(template: ChatTemplate, control: re.Pattern[str]) -> set[str]:
    """The tokens around a user's message, and the first of any other turn."""
    found: set[str] = set()
    talks: list[list[Message]] = [[ASK, REPLY, AGAIN], [SYSTEM, ASK], [ASK, CALL | {"content": ""}, RESULT]]
    for messages in talks:
        try:
            rendering = template.render(messages, TOOLS if RESULT in messages else None)
        except RENDER_ERRORS:
            continue
        for message, start, end in rendering.turns:
            if message.get("content") == AGAIN["content"]:
                found.update(control.findall(rendering.text, start, end))
            elif message.get("content") and (first := control.match(rendering.text[start:end].lstrip())):
                found.add(first[0])
    return {token for token in found if "think" not in token.lower()}
