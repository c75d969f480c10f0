"""Made-up messages, whose renderings show how a chat template behaves. Their words occur in no template."""

from typing import Any

from etl.text.conversations import Message
from etl.text.template import RENDER_ERRORS, ChatTemplate

SYSTEM = {"role": "system", "content": "Wuzzle."}
ASK, REPLY = {"role": "user", "content": "Quorple one?"}, {"role": "assistant", "content": "Zibber one."}
AGAIN, LAST = {"role": "user", "content": "Quorple two?"}, {"role": "assistant", "content": "Yonder two."}
FUNCTION = {"name": "xyloct", "arguments": {"vorn": "glimp"}}
CALL = {"role": "assistant", "tool_calls": [{"id": "abc123def", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "Quorple three", "tool_call_id": "abc123def", "name": "xyloct"}
_PARAMETERS = {"type": "object", "properties": {"vorn": {"type": "string", "description": "v"}}, "required": ["vorn"]}
TOOLS = [{"type": "function", "function": {"name": "xyloct", "description": "x", "parameters": _PARAMETERS}}]


def probe(template: ChatTemplate, messages: list[Message], tools: list[Any] | None = None) -> str:
    """The text of the messages, or none if the template refuses them with and without empty content."""
    for form in (messages, [{"content": ""} | message for message in messages]):
        try:
            return template.render(form, tools).text
        except RENDER_ERRORS:
            continue
    return ""
