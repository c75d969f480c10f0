"""Read preference data in the layouts of OpenAI, TRL, UltraFeedback and ShareGPT: a prompt with one or two replies."""

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from etl.text.conversations import (
    MESSAGE_COLUMNS,
    BadConversation,
    Conversation,
    Message,
    MessageReader,
    alpaca_messages,
    continued,
    last_turn,
    malformed,
    parsed,
    text_of,
    tools_of,
    with_system,
)

_PAIRS = ("chosen", "rejected"), ("preferred_output", "non_preferred_output"), ("chosen_response", "rejected_response")
_PROMPTS = ("prompt", *MESSAGE_COLUMNS, "instruction", "question", "query", "input")
_COMPLETIONS = ("completion", "response", "output")
_LABELS = ("label", "kto_tag")
USUAL_COLUMNS = (*(name for pair in _PAIRS for name in pair), *_PROMPTS, *_COMPLETIONS, *_LABELS, "history")
_TRUTHS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


class PlainTexts(NamedTuple):
    """TRL's standard layout, which needs no template."""

    prompt: str
    replies: list[str]


def find_columns(names: Collection[str], given: Mapping[str, str]) -> dict[str, str]:
    """The column of each part, as `given` or by its usual name. A part that is not found is left out."""

    def usual(part: str, candidates: Sequence[str]) -> dict[str, str]:
        found = given.get(part) or next((n for n in candidates if n in names and n not in given.values()), None)
        return {part: found} if found else {}

    chosen, rejected = next((pair for pair in _PAIRS if any(name in names for name in pair)), _PAIRS[0])
    pair = usual("chosen", [chosen]) | usual("rejected", [rejected])
    if pair and given.keys().isdisjoint(("completion", "label")):
        return usual("prompt", _PROMPTS) | pair
    completion = usual("completion", (*_COMPLETIONS, *MESSAGE_COLUMNS))
    whole = completion.get("completion") in MESSAGE_COLUMNS
    return usual("prompt", () if whole else _PROMPTS) | completion | usual("label", _LABELS)


def detect_layout(columns: Mapping[str, pa.Array]) -> dict[str, str] | None:
    """The column of each part if a sample holds preference data. It is paired if there is a `chosen`."""
    found = find_columns(columns, {})
    if not (found.keys() >= {"chosen", "rejected"} or found.keys() >= {"completion", "label"}):
        return None
    texts = [columns[name].type for part, name in found.items() if part != "label"]
    if not all(kind in (pa.string(), pa.large_string()) or pa.types.is_nested(kind) for kind in texts):
        return None
    if "label" not in found:
        return found
    labels = [label_of(value) is not None for value in columns[found["label"]].drop_null().to_pylist()]
    if sum(labels) <= 0.9 * len(labels):
        return None
    if "prompt" in found:
        return found
    reader = MessageReader({}, {})
    for value in columns[found["completion"]].drop_null()[:20].to_pylist():
        with suppress(BadConversation):
            return found if reader.messages(value) else None
    return None


def label_of(value: Any) -> bool | None:
    """Whether a reply is desirable. None for a value that does not say."""
    return _TRUTHS.get(str(value).strip().lower())


def read_record(record: dict[str, Any], reader: MessageReader, *, as_chat: bool) -> PlainTexts | list[Conversation]:
    """The replies of a record with their prompt, the chosen first. Unless `as_chat`, texts stay plain texts."""
    parts = [part for part in ("chosen", "rejected", "completion") if part in record]
    for part in ("prompt", *parts):
        value = record.get(part, True)
        if not value or (type(value) is str and value.isspace()):
            raise BadConversation("empty prompt" if part == "prompt" else "empty reply", f"`{part}` is {value!r}")
    values = [record[part] for part in parts]
    if len(values) == 2 and values[0] == values[1]:
        raise equal_replies("`chosen` and `rejected` are the same")
    given, tools = _unwrapped(record.get("prompt"))
    texts = [type(value) is str and not reader.holds_messages(value) for value in (given or "", *values)]
    if all(texts) and not (as_chat and given):
        return PlainTexts(given, values) if given else _shared_start(values)
    if "input" in record or "history" in record:
        prompt = alpaca_messages(given, record.get("input"), record.get("history"))
    else:
        prompt = reader.prompt(given) if given else []
    replies = [reader.replies(value) for value in values]
    talks = [continued(prompt, each) if prompt else (each, last_turn(each) + 1) for each in replies]
    first = talks[0][1]
    if len(talks) == 2 and any(each[0]["role"] != "assistant" for each in replies):
        if talks[0][0] == talks[1][0]:
            raise equal_replies("`chosen` and `rejected` hold the same messages")
        same = [a == b for a, b in zip(talks[0][0], talks[1][0], strict=False)]
        first = [*same, False].index(False)
    for part, (messages, _) in zip(parts, talks, strict=True):
        _check_reply(part, messages, first)
    tools = tools_of(record.get("tools") or tools)
    return [with_system(Conversation(_scored(messages, first), tools, first), record) for messages, _ in talks]


def equal_replies(detail: str) -> BadConversation:
    return BadConversation("equal replies", detail)


def _unwrapped(prompt: Any) -> tuple[Any, Any]:
    """The messages and tools of OpenAI's `input`, or any other prompt as it is."""
    value = prompt
    if type(prompt) is str and prompt.lstrip().startswith("{") and "messages" in prompt:
        with suppress(BadConversation):
            value = parsed(prompt, "the prompt")
    return (value["messages"], value.get("tools")) if type(value) is dict and value.get("messages") else (prompt, None)


def _shared_start(texts: list[str]) -> PlainTexts:
    """Split off the prompt that two texts start with, where TRL does."""
    if len(texts) == 1:
        raise BadConversation("empty prompt", "`completion` is a text, so it needs a `prompt`")
    end = len(os.path.commonprefix(texts))  # noqa: RUF071
    end -= end == min(map(len, texts)) or texts[0][:end].endswith(" ")
    return PlainTexts(texts[0][:end], [text[end:] for text in texts])


def _check_reply(part: str, messages: list[Message], first: int) -> None:
    roles = [message["role"] for message in messages]
    if "assistant" not in roles[first:]:
        raise BadConversation("empty reply", f"`{part}` has no message of the assistant after the prompt")
    if roles[first] != "assistant":
        raise BadConversation("prompts differ", f"`{part}` has its own message {first + 1}, of `{roles[first]}`")
    if not first:
        raise BadConversation("empty prompt", f"`{part}` starts with the reply, and there is no column of prompts")
    if "user" in roles[first:]:
        raise malformed(f"`{part}` goes on with a message of the user after its reply")
    if not any(text_of(message).strip() or "tool_calls" in message for message in messages[first:]):
        raise BadConversation("empty reply", f"the reply in `{part}` is blank")


def _scored(messages: list[Message], first: int) -> list[Message]:
    """The whole of a completion is scored, whatever its messages' `weight`."""
    return messages[:first] + [{key: item for key, item in m.items() if key != "weight"} for m in messages[first:]]
