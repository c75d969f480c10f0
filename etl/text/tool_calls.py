"""The forms of a tool call. OpenAI's files hold its arguments as JSON text, and most templates want an object."""

import json
import re
from collections.abc import Iterator
from typing import Any

from etl.text.conversations import Message, malformed, parsed
from etl.text.probes import ASK, CALL, FUNCTION, RESULT, TOOLS, probe
from etl.text.template import ChatTemplate

_JSON_OBJECT = re.compile(r'\s*\{\s*["}]')


def wanted_form(template: ChatTemplate) -> type | None:
    """`dict` or `str`, where the template garbles arguments of the other type. None if it takes both alike."""
    texts = {form: probe(template, with_arguments([ASK, CALL, RESULT], form), TOOLS) for form in (dict, str)}
    if texts[dict] == texts[str]:
        return None
    # A template that is meant for text prints an object as Python does.
    garbles_object = "glimp" not in texts[dict] or repr(FUNCTION["arguments"]) in texts[dict]
    return str if garbles_object and json.dumps(FUNCTION["arguments"]) in texts[str] else dict


def with_arguments(messages: list[Message], form: type | None) -> list[Message]:
    """The messages, with the arguments of every call as a `dict`, as a `str` of JSON, or as either that is given."""

    def changed(call: dict[str, Any]) -> dict[str, Any]:
        if "function" in call:
            return call | {"function": changed(call["function"])}
        given = call.get("arguments")
        arguments = arguments_of(call)
        if form is not dict and type(given) is str and _JSON_OBJECT.match(given):
            return call
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False) if form is str else arguments}

    return [m | {"tool_calls": list(map(changed, m["tool_calls"]))} if "tool_calls" in m else m for m in messages]


def arguments_of(function: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, which some exporters have turned into JSON text twice."""
    what = f"`arguments` in a call of `{function['name']:.80}`"
    arguments = parsed(parsed(function.get("arguments") or {}, what) or {}, what)
    if type(arguments) is not dict:
        raise malformed(f"{what} is {arguments!r:.80}, not an object")
    return arguments


def other_forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The same conversation as other templates want it: they disagree on how a tool call is written."""
    if any("tool_calls" in message for message in messages):
        for form in (None, dict, str):
            changed = with_arguments(messages, form) if form else messages
            yield changed
            yield [{"content": ""} | message for message in changed]
