"""Turn a conversation into its text and trained spans, in the form that the chat template needs."""

from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from etl.text.control_tokens import ESCAPE
from etl.text.conversations import BadConversation, Conversation, Message, functions_of, text_of, without_reasoning
from etl.text.omissions import LEFT_OUT, PARTIAL
from etl.text.probes import AGAIN, ASK, CALL, REPLY, RESULT, TOOLS, probe
from etl.text.skeleton import Span
from etl.text.spans import EndPolicy, SpanFinder
from etl.text.template import RENDER_ERRORS, ChatTemplate
from etl.text.tokenizer import Tokenizer
from etl.text.tool_calls import wanted_form, with_arguments
from etl.text.typed_tokens import TypedTokens

ArgumentForm = Literal["auto", "given", "object", "string"]

CONVERTED_ARGUMENTS = "tool calls whose arguments were put in the template's form"
RENAMED_ROLE = "messages given a role that the template knows"
INLINED_REASONING = "replies whose reasoning was put between <think> tags"
ADDED_STOP = "last replies given the token to stop at, which the template leaves out"
NO_TOOLS = "conversations whose tool definitions the template leaves out"

# What a template that lacks one of these roles calls it.
_SYNONYMS = {"developer": "system", "function": "tool", "ipython": "tool"}


class Rendered(NamedTuple):
    text: str
    spans: list[Span]
    findings: Sequence[str] = ()
    """What was changed or left out, with an entry for each time."""


class Settings(NamedTuple):
    roles: Collection[str]
    """The roles to train."""
    ends: EndPolicy
    arguments: ArgumentForm
    drop_reasoning: bool
    adds_stop: bool
    """Where the model stops at the token that opens the next turn, as GLM does, a last reply gets that token too."""
    checked: bool
    """Without this, as up to release 0.2.0, messages go to the template as they are and its text is not checked."""


class Renderer:
    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, settings: Settings) -> None:
        roles, ends, arguments, self._drops_reasoning, adds_stop, checked = settings
        self.finder = SpanFinder(template, roles, ends, tokenizer.markers)
        self._markers = tokenizer.markers
        self.writes_tools = "tools" in template.names
        self._converts = arguments != "given"
        self._form = wanted_form(template) if arguments == "auto" else dict if arguments == "object" else str
        self._typed = TypedTokens(template, self.finder.closings, tokenizer) if checked else None
        self._synonyms = _synonyms(template) if checked else {}
        self._inlines_reasoning = checked and _inlines_reasoning(template)
        # The tokens to add after a last reply of text, and after a last tool call.
        self.stops = ["", ""]
        if checked and adds_stop and not self.finder.marks_ends:
            self.stops = [self._stop_before([ASK, REPLY, AGAIN]), self._stop_before([ASK, CALL, RESULT])]
        if not checked:
            self.finder.omissions = None

    def render(self, conversation: Conversation) -> Rendered:
        """Raises BadConversation or BudgetExceeded."""
        messages, tools, first = conversation
        texts = [message.get("content") for message in messages if len(message) == 2]
        if not tools and len(texts) == len(messages) and set(map(type, texts)) == {str}:
            roles = tuple([message["role"] for message in messages])
            if rendered := self.render_plain(roles, texts, first):  # type: ignore[arg-type]
                return rendered
        typed = self._typed and self._typed.found_in(messages, tools)
        findings = [NO_TOOLS] if tools and not self.writes_tools else []
        messages, rendering = self.finder.render(*self._adapted(messages, tools, findings, typed=bool(typed)))
        if typed and ascii(ESCAPE)[1:-1] in rendering.text:
            raise BadConversation("special token in a message", "this template cannot write it as text")
        spans = self.finder.spans(messages, rendering, first, findings)
        if not spans and (lost := next((PARTIAL[each] for each in findings if each in PARTIAL), None)):
            raise BadConversation(LEFT_OUT, lost)
        return _stopped(
            Rendered(rendering.text, spans, findings), self.stops["tool_calls" in messages[-1]], messages[-1]["role"]
        )

    def render_plain(self, roles: tuple[str, ...], texts: list[str], first: int = 0) -> Rendered | None:
        """Messages that have only a role and a text, if they can be rendered without running the template."""
        skeleton = self.finder.skeleton(roles, first)
        if not skeleton or not all(texts) or any(map(str.isspace, texts)):
            return None
        joined = "".join(texts)
        if (self._typed and self._typed.found(joined)) or (self._drops_reasoning and "</think>" in joined):
            return None
        return _stopped(Rendered(*skeleton.fill(texts)), self.stops[0], roles[-1])

    def prompt(self, conversation: Conversation, whole: Rendered) -> str:
        """The text that a model is given in order to write the messages from `first` on."""
        messages, tools, first = conversation
        typed = bool(self._typed and self._typed.found_in(messages[:first], tools))
        before = whole.text[: whole.spans[0][0]]
        try:
            asked, rendering = self.finder.render(*self._adapted(messages[:first], tools, [], typed=typed), prompt=True)
        except (BadConversation, *RENDER_ERRORS):
            return before
        # Some templates write the prompt differently once it has a reply, as Mistral's moves the system message.
        end = rendering.text.rfind(text_of(asked[-1]).strip()) + len(text_of(asked[-1]).strip())
        return rendering.text if whole.text.startswith(rendering.text[:end]) else before

    def _stop_before(self, messages: list[Message]) -> str:
        """The trained token that starts the turn of the last message."""
        try:
            messages, rendering = self.finder.render(messages, TOOLS if CALL in messages else None)
            end = self.finder.spans(messages, rendering)[-1][1]
        except (BadConversation, IndexError):
            return ""
        return max((each for each in self._markers if rendering.text.endswith(each, 0, end)), key=len, default="")

    def _adapted(
        self, messages: list[Message], tools: list[Any] | None, findings: list[str], *, typed: bool
    ) -> tuple[list[Message], list[Any] | None]:
        messages = [self._adapted_message(message, findings) for message in messages]
        if not (typed and self._typed):
            return messages, tools
        messages = self._typed.written_once(messages, findings)
        # A template may refuse such tokens, as gpt-oss's does.
        self.finder.render(messages, tools)
        return self._typed.as_text(messages, findings), self._typed.as_text(tools, findings)

    def _adapted_message(self, message: Message, findings: list[str]) -> Message:
        if message["role"] in self._synonyms:
            findings.append(RENAMED_ROLE)
            message = message | {"role": self._synonyms[message["role"]]}
        if self._converts and "tool_calls" in message:
            given, [message] = functions_of(message), with_arguments([message], self._form)
            findings += [CONVERTED_ARGUMENTS for a, b in zip(given, functions_of(message), strict=True) if a != b]
        if self._drops_reasoning and message["role"] == "assistant":
            message = without_reasoning(message)
        if self._inlines_reasoning and message.get("reasoning_content") and "</think>" not in text_of(message):
            findings.append(INLINED_REASONING)
            message = message | {"content": f"<think>\n{message['reasoning_content']}\n</think>\n\n{text_of(message)}"}
        return message


def _stopped(rendered: Rendered, stop: str, last_role: str) -> Rendered:
    text, spans, findings = rendered
    if not (stop and spans and last_role == "assistant" and spans[-1][1] == len(text)) or text.endswith(stop):
        return rendered
    return Rendered(text + stop, [*spans[:-1], (spans[-1][0], len(text + stop))], [*findings, ADDED_STOP])


def _synonyms(template: ChatTemplate) -> dict[str, str]:
    """The roles that the template drops or refuses, with another name that it takes."""

    def writes(role: str) -> bool:
        message = {"role": role, "content": "Wuzzle"}
        return "Wuzzle" in probe(template, [message, ASK] if role in ("system", "developer") else [ASK, REPLY, message])

    return {role: other for role, other in _SYNONYMS.items() if not writes(role) and writes(other)}


def _inlines_reasoning(template: ChatTemplate) -> bool:
    """Whether the template is a reasoning model's, and takes reasoning only as the start of the content."""
    apart = REPLY | {"reasoning_content": "Wuzzle", "thinking": "Wuzzle"}
    inline = REPLY | {"content": f"<think>\nWuzzle\n</think>\n\n{REPLY['content']}"}
    if "<think>" not in template.source or "Wuzzle" in probe(template, [ASK, apart]):
        return False
    text = probe(template, [ASK, inline])
    return "Wuzzle" in text and text.count("<think>") == probe(template, [ASK]).count("<think>") + 1
