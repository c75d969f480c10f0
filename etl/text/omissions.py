"""Check a rendering against its messages, since templates silently skip what they do not know.

A conversation that lost a message, a call or an argument is rejected. A reply that lost its reasoning, or the text
beside its calls, is only left untrained: that is how the model sees an earlier turn, but not how it writes one.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from etl.text.conversations import BadConversation, Message, functions_of, text_of
from etl.text.probes import ASK, CALL, FUNCTION, TOOLS, probe
from etl.text.template import ChatTemplate, Turn
from etl.text.tool_calls import arguments_of

LEFT_OUT = "left out by the template"
LOST_REASONING = "replies not trained, since the template leaves out their reasoning"
LOST_TEXT = "replies not trained, since the template leaves out the text beside their tool calls"
NO_REASONING = "replies trained without their reasoning, for a template that has none"
# For each finding that leaves a reply untrained, what the reply lost.
PARTIAL = {LOST_REASONING: "the reasoning of a reply: see `drop_reasoning`", LOST_TEXT: "the text beside a tool call"}

# How many final characters of a text are looked for.
_TAIL = 16
_ESCAPED = re.compile(r"""[\x00-\x1f"'\\<>&]""")
# How a reasoning model's template spells it.
_REASONS = re.compile(r"""</?think>|\[THINK]|reasoning_content|[.'"](?:thinking|reasoning)\b""")


class Omissions:
    def __init__(self, template: ChatTemplate) -> None:
        self._reasons = bool(_REASONS.search(template.source))
        [call] = CALL["tool_calls"]
        second = {"id": "def456ghi", "type": "function", "function": FUNCTION | {"name": "yarrup"}}
        calling: Message = {"role": "assistant", "tool_calls": [call, second]}
        as_text = [each | {"function": each["function"] | {"arguments": "{}"}} for each in calling["tool_calls"]]
        forms = (calling, calling | {"tool_calls": as_text})
        self._writes_parallel_calls = any("yarrup" in probe(template, [ASK, form], TOOLS) for form in forms)

    def whole(
        self, messages: list[Message], text: str, turns: list[Turn], trained: set[int], findings: list[str]
    ) -> set[int]:
        """Of the `trained` messages, by identity, those that the text holds whole. Raises BadConversation."""
        written: dict[int, str] = {}
        for message, start, end in turns:
            written[id(message)] = written.get(id(message), "") + text[start:end]
        partial = set()
        for number, message in enumerate(messages, 1):
            own, content = written.get(id(message)), message.get("content")
            if own and len(message) == 2 and type(content) is str and content.strip() in own:
                continue
            if message["role"] != "assistant":
                # A template may move a system prompt into another turn.
                content = text_of(message)
                if not ((own and _holds(own, content)) or _holds(text, content)):
                    raise BadConversation(LEFT_OUT, f"message {number}, of `{message['role']}`")
                continue
            if own is None:
                own = "".join(text[start:end] for each, start, end in turns if each["role"] == "assistant")
            reasoning, _, answer = text_of(message).rpartition("</think>")
            if "tool_calls" in message:
                self._check_calls(message, own, number)
            elif not _holds(own, answer):
                raise BadConversation(LEFT_OUT, f"the text of message {number}")
            if id(message) not in trained:
                continue
            if "tool_calls" in message and not _holds(own, answer):
                findings.append(LOST_TEXT)
                partial.add(id(message))
            elif (reasoning := _reasoning_of(message, reasoning)) and not _holds_both(own, reasoning, answer):
                findings.append(LOST_REASONING if self._reasons else NO_REASONING)
                partial |= {id(message)} if self._reasons else set()
        return trained - partial

    def _check_calls(self, message: Message, turn: str, number: int) -> None:
        at = 0
        for place, function in enumerate(functions_of(message)):
            at = turn.find(function["name"], at) + 1
            if not at or (place and not self._writes_parallel_calls):
                raise BadConversation(LEFT_OUT, f"tool call {place + 1} of message {number}")
            arguments = function.get("arguments")
            if type(arguments) is str:
                if arguments in turn:
                    continue
                with suppress(BadConversation):
                    arguments = arguments_of(function)
            if not all(_holds(turn, part) for part in _texts_in(arguments)):
                raise BadConversation(LEFT_OUT, f"arguments of `{function['name']:.80}` in message {number}")


def _holds(turn: str, content: str) -> bool:
    """Whether the end of `content` is in the turn, as it is or with other escapes."""
    tail = content.rstrip()[-_TAIL:].lstrip()
    if tail in turn:
        return True
    return all(part in turn or json.dumps(part)[1:-1] in turn for part in _ESCAPED.split(tail))


def _holds_both(turn: str, reasoning: str, answer: str) -> bool:
    """Whether the reasoning is in the turn beside the answer, which often repeats its last words."""
    return _holds(turn.replace(answer.strip(), "", 1), reasoning) or reasoning + answer in turn


def _reasoning_of(message: Message, inline: str) -> str:
    content = message.get("content")
    parts = [part.get("thinking") or "" for part in content] if type(content) is list else []
    return str(message.get("reasoning_content") or "".join(map(str, parts)) or inline.rpartition("<think>")[2]).strip()


def _texts_in(value: Any) -> Iterator[str]:
    """The keys, texts and whole numbers in a JSON value."""
    if type(value) is dict:
        value = [*value, *value.values()]
    if type(value) is list:
        for item in value:
            yield from _texts_in(item)
    elif type(value) in (str, int):
        yield str(value)
