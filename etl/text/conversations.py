"""Convert a record in the OpenAI, ShareGPT or Alpaca layout to the messages and tools that a chat template takes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from etl.storage.arrays import offsets_of, validity

Message = dict[str, Any]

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


class BadConversation(Exception):
    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


class MessageReader:
    def __init__(self, properties: Mapping[str, str], roles: Mapping[str, Sequence[str]]) -> None:
        """`properties` maps a template's keys to the source's, and `roles` a template's roles to the source's."""
        self._role_key, self._content_key = properties.get("role", "role"), properties.get("content", "content")
        self._renamed = {theirs: ours for ours, theirs in properties.items()}
        self._guesses = "role" not in properties
        self.roles = {role: role for role in (*_STANDARD_ROLES, *roles)} | _ROLES
        self.roles |= {name: role for role, names in roles.items() for name in names}

    def messages(self, value: Any) -> list[Message]:
        listed = parsed(value, "the conversation")
        if not listed:
            raise BadConversation("empty conversation", "it is null" if listed is None else "it has no messages")
        if type(listed) is not list:
            raise _malformed(f"expected a list of messages, not {listed!r:.80}")
        return [self.message(entry) for entry in listed]

    def replies(self, value: Any, *, nested: bool) -> list[Message]:
        """Read a last reply from a separate column: text or, if `nested`, also a message, as in preference data."""
        if nested and type(value) is str and value.startswith('{"'):
            with suppress(BadConversation):
                return [self.message(value)]
        if not value:
            raise _malformed("the reply is empty")
        return [{"role": "assistant", "content": value} if type(value) is str else self.message(value)]

    def message(self, entry: Any) -> Message:
        if type(entry) is not dict and type(entry := parsed(entry, "a message")) is not dict:
            raise _malformed(f"a message is {entry!r:.80}, not an object")
        role_key, content_key = self._role_key, self._content_key
        if self._guesses and entry.get(role_key) is None and "from" in entry:
            role_key, content_key = "from", content_key if content_key in entry else "value"
        given, content = entry.get(role_key), entry.get(content_key)
        if type(given) is not str:
            raise _malformed(f"a message has no `{role_key}`, only {list(entry)}: see `message_property_mappings`")
        role = self.roles.get(given) or self.roles.get(given.lower())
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
        raise _malformed("the history is not a list of [instruction, reply] pairs")
    texts = [*(text for pair in pairs for text in pair), "\n\n".join(part for part in (instruction, given) if part)]
    if not all(text and type(text) is str for text in texts):
        raise _malformed("an instruction or an earlier reply is empty, or is not text")
    return [{"role": "assistant" if place % 2 else "user", "content": text} for place, text in enumerate(texts)]


def tools_of(value: Any) -> list[Any] | None:
    """The tools in OpenAI's form, which templates expect. ShareGPT files list bare functions."""
    listed = parsed(value or None, "`tools`")
    if not listed:
        return None
    tools = [parsed(tool, "a tool") for tool in (listed if type(listed) is list else [listed])]
    if not all(type(tool) is dict for tool in tools):
        raise _malformed("`tools` is not a list of objects")
    return [tool if "function" in tool or "type" in tool else {"type": "function", "function": tool} for tool in tools]


def with_arguments(messages: list[Message], form: type) -> list[Message]:
    """The messages, with the arguments of every tool call as a `dict`, or as a `str` of JSON."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        given = call.get("arguments", {})
        if form is dict:
            return call | {"arguments": parsed(given or {}, "a tool call's arguments")}
        return call | {"arguments": given if type(given) is str else json.dumps(given, ensure_ascii=False)}

    return [m | {"tool_calls": list(map(changed, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def other_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation as other templates want it: they disagree on how a tool call is written."""
    if any("tool_calls" in message for message in messages):
        for form in (None, dict, str):
            changed = with_arguments(messages, form) if form else messages
            yield changed
            yield [{"content": ""} | message for message in changed]


def functions_of(message: Message) -> list[dict[str, Any]]:
    return [call.get("function", call) for call in message.get("tool_calls") or ()]


def text_of(message: Message) -> str:
    """The text of a message, or of the last part of its content."""
    content = message.get("content") or ""
    return content if type(content) is str else str(content[-1].get("text") or "") if type(content) is list else ""


def parsed(value: Any, what: str) -> Any:
    """Parse a value if it is text. Nested values come as JSON text from JSON files, and often from Parquet too."""
    if type(value) is not str:
        return value
    try:
        return from_json(value)
    except ValueError as error:
        raise _malformed(f"{what} is text, and not JSON ({error}): {value!r:.80}") from None


def to_python(array: pa.Array) -> list[Any]:
    """As `to_pylist`, but without the null keys that a struct gives each value for the keys of the others."""
    kind = array.type
    values: list[Any]
    if pa.types.is_struct(kind):
        names, fields = [field.name for field in kind], array.flatten()
        rows = zip(*map(to_python, fields), strict=True) if fields else [()] * len(array)
        if any(field.null_count for field in fields):
            values = [{key: item for key, item in zip(names, row, strict=True) if item is not None} for row in rows]
        else:
            values = [dict(zip(names, row, strict=False)) for row in rows]
    elif pa.types.is_list(kind) or pa.types.is_map(kind):
        offsets = offsets_of(array)
        items = array.values.slice(offsets[0], offsets[-1] - offsets[0])
        listed = to_python(items)
        values = [listed[start:end] for start, end in pairwise((offsets - offsets[0]).tolist())]
        if pa.types.is_map(kind):
            values = [{pair["key"]: pair.get("value") for pair in pairs} for pairs in values]
    else:
        return array.to_pylist()
    if array.null_count:
        return [value if present else None for value, present in zip(values, validity(array), strict=True)]
    return values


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
    content = message.get("content")
    if content is None and not calls:
        raise _malformed(f"a message of `{message['role']}` has no content, only {list(message)}")
    if type(content) is list and message["role"] != "tool":
        kinds = [part.get("type") if type(part) is dict else None for part in content]
        if other := [kind for kind in kinds if kind not in ("text", "thinking")]:
            raise BadConversation("content that is not text", f"a part of type {other[0]!r:.80}")
        if set(kinds) <= {"text"}:
            message["content"] = "".join(str(part.get("text") or "") for part in content)
    elif content is not None and type(content) is not str and message["role"] != "tool":
        raise _malformed(f"a message's content is {content!r:.80}, not text")
    return message


def _call(entry: Any) -> dict[str, Any]:
    call = parsed(entry, "a tool call")
    function = call.get("function", call) if type(call) is dict else None
    if type(function) is not dict or type(function.get("name")) is not str:
        raise _malformed(f"a tool call names no function: {call!r:.80}")
    return call if "function" in call else {"type": "function", "function": call}


def _malformed(detail: str) -> BadConversation:
    return BadConversation("malformed conversation", detail)
