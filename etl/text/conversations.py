"""Convert a record in the OpenAI, ShareGPT or Alpaca layout to the messages and tools that a chat template takes."""

import ast
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic_core import from_json

from etl.errors import RowRejected
from etl.text.nested import pairs_of_texts

Message = dict[str, Any]

MESSAGE_COLUMNS = ("messages", "conversations", "conversation")

# ShareGPT's name for a turn whose text is a tool call.
_CALL = "function_call"
_ROLES = {
    "human": "user",
    "gpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
    "chatgpt": "assistant",
    "observation": "tool",
    "function_response": "tool",
}
_STANDARD_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython", "function", _CALL)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PLAIN_KEYS = 2
_OBJECT_START = re.compile(r"""\s*\[?\s*\{\s*["']""")


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    first: int = 0
    """The first message that may be trained."""


class BadConversation(RowRejected):
    """A conversation that cannot be used."""


class MessageReader:
    def __init__(self, properties: Mapping[str, str], roles: Mapping[str, Sequence[str]]) -> None:
        """`properties` maps a template's keys to the source's, and `roles` a template's roles to the source's."""
        self._role_key, self._content_key = properties.get("role", "role"), properties.get("content", "content")
        self._renamed = {theirs: ours for ours, theirs in properties.items()}
        self._guesses = "role" not in properties
        keys = "|".join(map(re.escape, (self._role_key, self._content_key, "from", "tool_calls")))
        self._message_start = re.compile(rf"""{_OBJECT_START.pattern}({keys})["']\s*:\s*["'\[nN]""")
        self.roles = {role: role for role in (*_STANDARD_ROLES, *roles)} | _ROLES
        self.roles |= {name: role for role, names in roles.items() for name in names}

    def messages(self, value: Any) -> list[Message]:
        listed = parsed(value, "the conversation")
        if not listed:
            raise BadConversation("empty conversation", "it is null" if listed is None else "it has no messages")
        if type(listed) is not list:
            raise malformed(f"expected a list of messages, not {listed!r:.80}")
        return [self.message(entry) for entry in listed]

    def plain(self, column: pa.Array) -> Iterator[tuple[int, tuple[str, ...], list[str]]]:
        """The row, roles and texts of conversations that a column holds as nothing more. It makes no messages."""
        rows = pairs_of_texts(column, self._role_key, self._content_key)
        if rows is None and self._guesses:
            rows = pairs_of_texts(column, "from", "value")
        known = {given: role for given, role in self.roles.items() if role != _CALL}
        for row, (given, texts) in enumerate(rows or ()):
            if texts and None not in (roles := tuple(map(known.get, given))):
                yield row, roles, texts  # type: ignore[misc]

    def prompt(self, value: Any) -> list[Message]:
        """Read messages, or a text as the user's one message."""
        if type(value) is str and not self.holds_messages(value):
            if value.strip() in ("", "[]"):
                raise BadConversation("empty conversation", "the prompt is empty")
            return [{"role": "user", "content": value}]
        return self._one_or_more(value)

    def replies(self, value: Any) -> list[Message]:
        """Read messages, or a text as the assistant's one message."""
        if type(value) is str and self.holds_messages(value):
            return self._one_or_more(value)
        if not value or value == "[]":
            raise malformed("the reply is empty")
        return [{"role": "assistant", "content": value}] if type(value) is str else self._one_or_more(value)

    def holds_messages(self, text: str) -> bool:
        """Whether a text is a message or a list of them, and not a reply that happens to be JSON."""
        if not _OBJECT_START.match(text):
            return False
        try:
            value = parsed(text, "")
        except BadConversation:
            # Messages that were cut off must not pass for a reply.
            return bool(self._message_start.match(text))
        if type(value) is not list:
            return self._is_message(value)
        entries = [entry for entry in value if type(entry) is dict]
        lacks_roles = all(entry.keys() - {self._role_key} == {self._content_key} for entry in entries)
        return lacks_roles or any(map(self._is_message, entries))

    def _is_message(self, entry: dict[str, Any]) -> bool:
        """Also true of a message that has lost its content, which must be rejected and not trained as JSON."""
        role = entry.get(self._role_key) or entry.get("from")
        if type(role) is not str:
            return False
        content = entry.get(self._content_key, entry.get("value"))
        if type(content) in (str, list) or entry.keys() & {"tool_calls", _CALL}:
            return True
        parts = {self._content_key, "value", "refusal", *_REASONING_KEYS}
        return role.lower() in self.roles and (len(entry) == 1 or not parts.isdisjoint(entry))

    def _one_or_more(self, value: Any) -> list[Message]:
        value = parsed(value, "a list of messages")
        return self.messages([value] if type(value) is dict else value)

    def message(self, entry: Any) -> Message:
        if type(entry) is not dict and type(entry := parsed(entry, "a message")) is not dict:
            raise malformed(f"a message is {entry!r:.80}, not an object")
        role_key, content_key = self._role_key, self._content_key
        if self._guesses and entry.get(role_key) is None and "from" in entry:
            role_key, content_key = "from", content_key if content_key in entry else "value"
        given, content = entry.get(role_key), entry.get(content_key)
        if type(given) is not str:
            raise malformed(f"a message has no `{role_key}`, only {list(entry)}: see `message_property_mappings`")
        role = self.roles.get(given) or self.roles.get(given.strip().lower())
        if role is None:
            raise BadConversation("unknown role", f"{given!r:.80}: say what it is under `roles`")
        if len(entry) == _PLAIN_KEYS and type(content) is str and role != _CALL:
            return {"role": role, "content": content}
        others = {key: item for key, item in entry.items() if item is not None and key not in (role_key, content_key)}
        message = {"role": role, **({} if content is None else {"content": content})}
        return _completed(message | {self._renamed.get(key, key): item for key, item in others.items()} | message)


def alpaca_messages(instruction: Any, given: Any, history: Any) -> list[Message]:
    """The messages of an Alpaca record, without its final reply."""
    pairs = parsed(history or None, "the history") or []
    if type(pairs) is not list or not all(type(pair) is list and len(pair) == 2 for pair in pairs):
        raise malformed("the history is not a list of [instruction, reply] pairs")
    texts = [*(text for pair in pairs for text in pair), "\n\n".join(part for part in (instruction, given) if part)]
    if not all(text and type(text) is str for text in texts):
        raise malformed("an instruction or an earlier reply is empty, or is not text")
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def tools_of(value: Any) -> list[Any] | None:
    """The tools in OpenAI's form, which templates expect. ShareGPT files list bare functions."""
    listed = parsed(value or None, "`tools`")
    if not listed:
        return None
    tools = [parsed(tool, "a tool") for tool in (listed if type(listed) is list else [listed])]
    if not all(type(tool) is dict for tool in tools):
        raise malformed("`tools` is not a list of objects")
    return [tool if "function" in tool or "type" in tool else {"type": "function", "function": tool} for tool in tools]


def continued(prompt: list[Message], replies: list[Message]) -> tuple[list[Message], int]:
    """A prompt with its replies, and where those start. `replies` may repeat the prompt, as in UltraFeedback."""
    if replies[0]["role"] == "assistant":
        return prompt + replies, len(prompt)
    asked, whole = prompt[first_turn(prompt) :], replies[first_turn(replies) :]
    if asked and any(text_of(asked[0]).strip() == text_of(m).strip() for m in whole if m["role"] == asked[0]["role"]):
        messages = (replies[: first_turn(replies)] or prompt[: first_turn(prompt)]) + whole
        return messages, last_turn(messages) + 1
    if prompt[-1]["role"] != replies[0]["role"]:
        return prompt + replies, len(prompt)
    raise malformed(f"the reply starts with a message of `{replies[0]['role']}` that is not the prompt's")


def with_system(conversation: Conversation, record: Mapping[str, Any]) -> Conversation:
    """Add the record's system prompt to a conversation that has none."""
    messages, tools, first = conversation
    if not (system := record.get("system")) or messages[0]["role"] == "system":
        return conversation
    return Conversation([{"role": "system", "content": system}, *messages], tools, first and first + 1)


def first_turn(messages: list[Message]) -> int:
    """The place of the first message after the system prompt."""
    return next((n for n, m in enumerate(messages) if m["role"] not in ("system", "developer")), len(messages))


def last_turn(messages: list[Message]) -> int:
    """The place of the last message of the user that has a reply, or -1."""
    replied = max((n for n, message in enumerate(messages) if message["role"] == "assistant"), default=len(messages))
    return max((n for n, message in enumerate(messages[:replied]) if message["role"] == "user"), default=-1)


def functions_of(message: Message) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


def text_of(message: Message) -> str:
    """The text of a message, or of the last part of its content."""
    content = message.get("content") or ""
    return content if type(content) is str else str(content[-1].get("text") or "") if type(content) is list else ""


def without_reasoning(message: Message) -> Message:
    kept = {key: item for key, item in message.items() if key not in _REASONING_KEYS}
    if type(content := message.get("content")) is list:
        content = kept["content"] = "".join(str(part.get("text") or "") for part in content)
    if content and "</think>" in content:
        kept["content"] = content.rpartition("</think>")[2].lstrip()
    return kept


def parsed(value: Any, what: str) -> Any:
    """Parse a value if it is text. Nested values come as JSON text from JSON files, and often from Parquet too."""
    if type(value) is not str:
        return value
    try:
        return from_json(value)
    except ValueError as error:
        if _OBJECT_START.match(value):
            # pandas writes a list to CSV as Python prints it, and an array with line ends in place of commas.
            with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
                return from_json(json.dumps(ast.literal_eval(value.strip().replace("}\n {", "}, {"))))
        raise malformed(f"{what} is text, and not JSON ({error}): {value!r:.80}") from None


def _completed(message: Message) -> Message:
    if message["role"] == _CALL:
        calls = parsed(message.pop("content", None), "a function call")
        message |= {"role": "assistant", "tool_calls": calls if type(calls) is list else [calls]}
    elif _CALL in message and "tool_calls" not in message:
        message["tool_calls"] = [parsed(message.pop(_CALL), "a function call")]
    if calls := parsed(message.get("tool_calls") or None, "`tool_calls`"):
        message["tool_calls"] = [_call(call) for call in (calls if type(calls) is list else [calls])]
    else:
        message.pop("tool_calls", None)
    if (reasoning := next((message[key] for key in _REASONING_KEYS if key in message), None)) is not None:
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    if type(message.get("weight")) is str:
        message["weight"] = parsed(message["weight"].lower() or "1", "a message's `weight`")
    content = message.get("content")
    if content is None and not calls:
        raise malformed(f"a message of `{message['role']}` has no content, only {list(message)}")
    if type(content) is list and message["role"] != "tool":
        kinds = [part.get("type") if type(part) is dict else None for part in content]
        if other := [kind for kind in kinds if kind not in ("text", "thinking")]:
            raise BadConversation("content that is not text", f"a part of type {other[0]!r:.80}")
        if set(kinds) <= {"text"}:
            message["content"] = "".join(str(part.get("text") or "") for part in content)
    elif content is not None and type(content) is not str and message["role"] != "tool":
        raise malformed(f"a message's content is {content!r:.80}, not text")
    return message


def _call(entry: Any) -> dict[str, Any]:
    call = parsed(entry, "a tool call")
    function = call.get("function", call) if type(call) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str or not function["name"]:
        raise malformed(f"a tool call names no function: {call!r:.80}")
    return call if "function" in call else {"type": "function", "function": call}


def malformed(detail: str) -> BadConversation:
    return BadConversation("malformed conversation", detail)
