"""Find which characters of a rendered conversation are trained.

A rendering says where each turn lies. What opens and closes a reply is learned once, from made-up conversations:
the template's generation prompt is given to the model and so is not trained, and all the rest of the turn is.
"""

import os
import re
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, Literal

from etl.options import OptionError
from etl.text.budget import BudgetExceeded
from etl.text.conversations import BadConversation, Message, text_of
from etl.text.omissions import Omissions
from etl.text.probes import AGAIN, ASK, CALL, FUNCTION, LAST, REPLY, RESULT, TOOLS
from etl.text.skeleton import Inspected, Placeholder, Skeleton, Span
from etl.text.template import RENDER_ERRORS, ChatTemplate, Rendering, Turn
from etl.text.tool_calls import other_forms

EndPolicy = Literal["turn", "all", "last", "none"]

ASSISTANT = "assistant"
_FIRST_CHARACTERS = 16
_MAX_SKELETON_TURNS = 64
_REASONING = re.compile(r"<think>\s*$|[<\[][^>\]]*$")


class SpanFinder:
    def __init__(self, template: ChatTemplate, roles: Collection[str], ends: EndPolicy, markers: Sequence[str]) -> None:
        """`markers` are the tokenizer's added tokens."""
        self.template, self._roles, self._ends = template, frozenset(roles), ends
        longest_first = sorted((marker for marker in markers if marker.strip()), key=len, reverse=True)
        self._marker = re.compile(rf"\s*({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
        self._eos = template.variables.get("eos_token")
        self._headers: tuple[str, ...] = ()
        self._bare_after: set[str] = set()
        self.closings: tuple[str, ...] = ()
        self._separates_results = True
        # None turns off the check of the text against the messages.
        self.omissions: Omissions | None = Omissions(template)
        try:
            plain = template.render([ASK, REPLY, AGAIN, LAST])
            self._tagged = bool(plain.tagged)
            self._learn([ASK], REPLY, None, [AGAIN, LAST])
        except RENDER_ERRORS as error:
            raise OptionError("template", f"the template fails on a plain conversation: {error}") from None
        self._check(plain)
        self._learn_tools()
        # With several headers, or no closing token for replies, the spans depend on how a text starts or ends.
        self._use_skeletons = self._roles == {ASSISTANT} and len(self._headers) <= 1 and bool(self.closings)
        self._skeleton = lru_cache(512)(self._new_skeleton)

    @property
    def marks_ends(self) -> bool:
        """Whether a last reply is followed by anything that a model could stop at."""
        text = self.template.render([ASK, REPLY]).text
        return bool(text.rpartition(REPLY["content"])[2].strip())

    def skeleton(self, roles: tuple[str, ...], first: int = 0) -> Skeleton | None:
        """A skeleton for conversations of these roles, with no tools and no blank text, if the template has one."""
        return self._skeleton(roles, first) if self._use_skeletons and len(roles) <= _MAX_SKELETON_TURNS else None

    def _new_skeleton(self, roles: tuple[str, ...], first: int) -> Skeleton | None:
        messages: list[Message] = [
            {"role": role, "content": Placeholder.for_message(n)} for n, role in enumerate(roles)
        ]
        try:
            rendering = self.template.render_placeholders(messages)
            for message in messages:
                message["content"] = message["content"].written
            return Skeleton(rendering.text, self.spans(messages, rendering, first), len(roles))
        except (Inspected, BadConversation, BudgetExceeded, *RENDER_ERRORS):
            return None

    def render(
        self, messages: list[Message], tools: list[Any] | None, *, prompt: bool = False
    ) -> tuple[list[Message], Rendering]:
        """Render a conversation, trying other forms of tool calls if need be. Also returns the form that worked."""
        try:
            return messages, self.template.render(messages, tools, prompt=prompt)
        except RENDER_ERRORS as error:
            detail = str(error)[:300]
        for form in other_forms(messages):
            try:
                return form, self.template.render(form, tools, prompt=prompt)
            except RENDER_ERRORS:
                continue
        raise BadConversation("refused by the template", detail)

    def spans(
        self, messages: list[Message], rendering: Rendering, first: int = 0, findings: list[str] | None = None
    ) -> list[Span]:
        """The trained spans from message `first` on, sorted and disjoint. Raises BadConversation.

        `findings` gains an entry for each part of a message that the template left out.
        """
        text = rendering.text
        if not self._separates_results and any(message["role"] == "tool" for message in messages):
            raise _unclear("the template writes tool results inside the assistant's turn")
        turns, tagged = self._turns(messages, rendering)
        wanted = {id(m) for m in messages[first:] if m["role"] in self._roles and m.get("weight") != 0}
        if self.omissions:
            # A template that marks replies may write part of one outside its marks.
            written = turns + rendering.turns if self._tagged else turns
            wanted = self.omissions.whole(messages, text, written, wanted, [] if findings is None else findings)
        # For each part of a turn: its trained text, and where its end-of-turn token ends.
        found: list[tuple[int, int, int]] = []
        opened: set[int] = set()
        known, role = set(map(id, messages)), ""
        for message, start, end in turns:
            previous, role = role, message["role"]
            trained = id(message) in wanted
            if id(message) not in known and role in self._roles:
                if len(wanted) < sum(other["role"] in self._roles for other in messages):
                    raise _unclear("the template merges the messages, so some cannot be left untrained")
                trained = True
            if not (trained or self._ends == "all") or (chunk := text[start:end]).isspace():
                continue
            close, stop = self._closing(text, chunk, start, end, role == ASSISTANT or self._tagged)
            if not trained:
                start = close
            elif role != ASSISTANT and start not in tagged:
                start = self._content_start(text, message, start, close)
            elif not self._tagged and id(message) not in opened:
                start += self._header_length(chunk, message, previous)
            opened.add(id(message))
            found.append((start, max(start, close), stop))
        ended = {"turn": 0, "all": 0, "last": len(found) - 1, "none": len(found)}[self._ends]
        spans: list[Span] = []
        for number, (start, close, stop) in enumerate(found):
            start, stop = max(start, spans[-1][1] if spans else 0), stop if number >= ended else close
            if start < stop:
                spans.append((start, stop))
        return spans

    def _turns(self, messages: list[Message], rendering: Rendering) -> tuple[list[Turn], set[int]]:
        """The turns in order, and the starts of those that the template marks itself."""
        turns = rendering.turns
        if self._tagged:
            others = [turn for turn in turns if turn.message["role"] != ASSISTANT]
            tagged: list[Turn] = []
            for turn in rendering.tagged:
                # A mark after the loop, as around a final EOS, belongs to the last reply.
                last = tagged[-1].message if tagged else {"role": ASSISTANT}
                tagged.append(turn._replace(message=turn.message or last))
            turns = sorted([*others, *tagged], key=lambda turn: turn.start)
        replies = [message for message in messages if message["role"] == ASSISTANT]
        written = dict.fromkeys(id(turn.message) for turn in turns if turn.message["role"] == ASSISTANT)
        if len(written) == len(replies) and written.keys().isdisjoint(map(id, replies)):
            # The template works on copies of the messages, one for each.
            originals = dict(zip(written, replies, strict=True))
            turns = [turn._replace(message=originals.get(id(turn.message), turn.message)) for turn in turns]
        return turns, {turn.start for turn in rendering.tagged} if self._tagged else set()

    def _closing(self, text: str, chunk: str, start: int, end: int, is_reply: bool) -> Span:
        """Where the token that ends a turn lies, with the white space after it."""
        body = chunk.rstrip()
        for closing in self.closings:
            if body.endswith(closing):
                close = start + len(body) - len(closing)
                break
        else:
            # Where replies have no closing of their own, the model stops at the token that opens the next turn.
            after = self._marker.match(text, end) if is_reply else None
            if after and (not self.closings or after[1] in self.closings):
                return end, after.end()
            close = end
        if is_reply and self._eos and len(text) - end < 64 and text[end:].strip() == self._eos:
            return close, len(text)
        return close, end

    def _header_length(self, chunk: str, message: Message, previous: str) -> int:
        for header in self._headers:
            if chunk.startswith(header):
                return len(header)
        content = text_of(message).strip()
        if (
            not self._headers
            or previous in self._bare_after
            or (content and chunk.lstrip().startswith(content[:_FIRST_CHARACTERS]))
        ):
            return 0
        raise _unclear(f"a reply does not start as the template's generation prompt does: {chunk[:60]!r}")

    def _content_start(self, text: str, message: Message, start: int, close: int) -> int:
        at = text.rfind(text_of(message).strip(), start, close)
        if at < 0:
            raise _unclear(f"the template rewrites a message of `{message['role']}`")
        return at

    def _learn(self, before: list[Message], reply: Message, tools: list[Any] | None, after: list[Message]) -> None:
        """Note how a reply opens and closes, both as the last turn and with others after it."""
        prompt = self.template.render(before, tools, prompt=True)
        for rest in ([], after):
            rendering = self.template.render([*before, reply, *rest], tools)
            content = text_of(reply) or str(FUNCTION["name"])
            turns = rendering.tagged if self._tagged else rendering.turns
            replies = (turn for turn in turns if turn.message.get("role", ASSISTANT) == ASSISTANT)
            turn = next((turn for turn in replies if content in rendering.text[turn.start : turn.end]), None)
            if turn is None:
                continue
            opening, _, ending = rendering.text[turn.start : turn.end].partition(content)
            if "add_generation_prompt" in self.template.names:
                headers = _headers(prompt, rendering.text[: turn.start], opening)
            else:
                headers = [opening.rstrip(" ")] if text_of(reply) else []
            # An empty header fits any turn, so it counts only after the role that it was seen after.
            if headers == [""]:
                self._bare_after.add(before[-1]["role"])
            self._headers = tuple(sorted({*self._headers, *headers} - {""}, key=len, reverse=True))
            markers = list(self._marker.finditer(ending.rstrip()))
            if text_of(reply) and ending.strip():
                closing = ending[markers[0].start(1) :] if markers else ending
                self.closings = (*self.closings, closing.strip())
            elif text_of(reply) and self._tagged and (next_to := self._marker.match(rendering.text, turn.end)):
                self.closings = (*self.closings, next_to[1])
            elif self.closings and markers and markers[-1].end() == len(ending.rstrip()) and not rest:
                self.closings = (*self.closings, markers[-1][1])
        self.closings = tuple(dict.fromkeys(self.closings))

    def _learn_tools(self) -> None:
        try:
            messages, rendering = self.render([ASK, CALL, RESULT, REPLY], TOOLS)
            self._learn(messages[:1], messages[1], TOOLS, messages[2:])
            self._learn(messages[:3], messages[3], TOOLS, [AGAIN, LAST])
        except (BadConversation, *RENDER_ERRORS):
            return
        replies = rendering.tagged or [turn for turn in rendering.turns if turn.message["role"] == ASSISTANT]
        self._separates_results = not any(RESULT["content"] in rendering.text[start:end] for _, start, end in replies)

    def _check(self, plain: Rendering) -> None:
        messages = [ASK, REPLY, AGAIN, LAST]
        try:
            trained = "".join(plain.text[start:end] for start, end in self.spans(messages, plain))
            if all((message["content"] in trained) == (message["role"] in self._roles) for message in messages):
                return
            finding = "it trains the wrong text"
        except BadConversation as error:
            finding = f"{error.reason}: {error.detail}"
        raise OptionError(
            "template",
            f"the turns of a plain conversation cannot be found in this template ({finding}). It must write the "
            "messages in a `for` loop outside any macro, or mark the replies with `{% generation %}`.",
        )


def _headers(prompt: Rendering, before: str, opening: str) -> list[str]:
    """The generation prompt as it may start a turn. `opening` is what one turn had before its content."""
    if prompt.text.startswith(before):
        asked = prompt.text[len(before) :]
    else:
        asked = prompt.text[prompt.turns[-1].end :] if prompt.turns else ""
    if not opening.startswith(asked):
        # The prompt opens the model's reasoning, and this turn has none.
        return [asked, _REASONING.sub("", os.path.commonprefix([asked, opening]))]  # noqa: RUF071
    if asked.endswith("\n"):
        # Line ends that follow one another become one token.
        return [asked, opening[: len(opening) - len(opening[len(asked) :].lstrip("\n"))]]
    return [asked]


def _unclear(detail: str) -> BadConversation:
    return BadConversation("trained spans unclear", detail)
