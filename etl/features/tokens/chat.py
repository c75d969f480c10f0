"""Conversations as token ids, with a mask of the tokens that are trained."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import listed, suggest
from etl.features.base import Assets, Encoder, Fitted, Traits, existing_column
from etl.features.ledger import Ledger
from etl.features.tokens.templated import DROPPED_TURNS, TemplateEncoder, TemplateFeature, holds_text, optional_fields
from etl.options import OptionError
from etl.text.alignment import Aligner
from etl.text.conversations import (
    MESSAGE_COLUMNS,
    BadConversation,
    Conversation,
    Message,
    MessageReader,
    alpaca_messages,
    continued,
    last_turn,
    tools_of,
    with_system,
)
from etl.text.files import TEMPLATE
from etl.text.sequences import Sequences
from etl.text.tokenizer import TOKENIZER

if TYPE_CHECKING:
    from etl.text.renderer import Rendered


class Chat(TemplateFeature):
    """Render conversations with a chat template, tokenize them, and train on the replies."""

    traits = Traits(kind="chat", default_columns=(*MESSAGE_COLUMNS, "instruction", "output", "prompt", "completion"))
    type: Literal["chat"]
    column: str | None = None
    """The column of messages. By default `messages`, `conversations` or `conversation`, or else Alpaca's or TRL's."""
    field_messages: str | None = None
    """Another name for `column`."""
    field_instruction: str | None = None
    """Alpaca: the column of instructions, by default `instruction`."""
    field_input: str | None = "input"
    """Alpaca: the column that follows the instruction after an empty line, if the source has it."""
    field_history: str | None = "history"
    """Alpaca: the column of earlier [instruction, reply] pairs, if the source has it."""
    field_output: str | None = None
    """The column of final replies, as text or messages: by default `output` for Alpaca, `completion` after `prompt`."""
    message_property_mappings: dict[str, str] = Field(default_factory=dict)
    """For `role`, `content` and other keys of a message, the source's name. `from` and `value` need no entry."""
    roles: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For a role of the template, the source's names for it."""
    roles_to_train: tuple[str, ...] = Field(("assistant",), min_length=1)
    """The roles whose messages are trained, unless a message has `weight: 0`."""
    train_on_eos: Literal["turn", "all", "last", "none"] = "turn"
    """Which end-of-turn tokens are trained: those of trained turns, of all turns, of the last trained one, or none."""
    tool_arguments: Literal["auto", "given", "object", "string"] = "auto"
    """The form in which the template gets a tool call's arguments. By default, the one that it writes properly."""
    train_on: Literal["every_turn", "last_turn"] | None = None
    """Which replies are trained. By default all, or only `field_output` where that follows a column of messages."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        given = [key for key in ("column", "field_messages", "field_instruction") if getattr(self, key)]
        if len(given) > 1:
            raise OptionError(given[1], f"give only one of {listed(given)}.")
        return self

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        if cuts:
            raise OptionError("type", "`strategy: concatenate` would cut conversations apart. Use `best_fit`.")
        return super().for_packing(length, cuts=cuts)

    def fields(self, available: Sequence[str]) -> dict[str, str]:
        """Return the source column of each part of a conversation."""
        key = "column" if self.column else "field_messages"
        messages, output = self.column or self.field_messages, self.field_output
        if not (messages or self.field_instruction):
            messages = next((name for name in MESSAGE_COLUMNS if name in available), None)
            if messages is None and "instruction" not in available:
                output = output or ("completion" if "completion" in available else None)
                if not (output and "prompt" in available):
                    raise OptionError("column", f"name the column of messages with `column`. {suggest('', available)}")
                messages = "prompt"
        if messages:
            found = {"messages": existing_column(key, messages, available)}
        else:
            instruction = self.field_instruction or "instruction"
            found = {"instruction": existing_column("field_instruction", instruction, available)}
        if output or not messages:
            found["output"] = existing_column("field_output", output or "output", available)
        alpaca = {"input": self.field_input, "history": self.field_history}
        if messages and (named := [f"field_{part}" for part, name in alpaca.items() if name not in (part, None)]):
            raise OptionError(named[0], f"`{named[0]}` is for Alpaca's layout, not for messages.")
        return found | self.context_fields(available) | ({} if messages else optional_fields(alpaca, available))

    def inputs(self, available: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.fields(available).values()))

    def assets(self, folder: str) -> dict[str, bytes]:
        files = super().assets(folder)
        if TOKENIZER not in files:
            raise OptionError("tokenizer", "chat needs a tokenizer.json: a SentencePiece model has no turn tokens.")
        if TEMPLATE not in files:
            raise self.no_template()
        return files

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        fields = self.fields(inputs.names)
        for part, column in fields.items():
            kind = inputs.field(column).type
            if not (
                holds_text(kind) or (part in ("messages", "tools", "history", "output") and pa.types.is_nested(kind))
            ):
                key = "column" if part == "messages" else f"field_{part}"
                raise OptionError(key, f"column `{column}` holds {kind}, which cannot be the {part} of a conversation.")
        return ChatEncoder(name, inputs, self, assets)


class ChatEncoder(TemplateEncoder):
    options: Chat

    def __init__(self, name: str, inputs: pa.Schema, options: Chat, assets: Assets) -> None:
        reader = MessageReader(options.message_property_mappings, options.roles)
        super().__init__(name, inputs, options, assets, options.fields(inputs.names), reader)
        self._aligner = Aligner(self.tokenizer)
        known = reader.roles
        for role in options.roles_to_train:
            if role not in known:
                raise OptionError("roles_to_train", f"there is no role `{role}`. {suggest(role, known)}")
        roles = {"assistant" if known[role] == "function_call" else known[role] for role in options.roles_to_train}
        self.load_templates(assets, roles, options.train_on_eos, options.tool_arguments, adds_stop=True)
        self._output_only = options.train_on is None and "messages" in self.fields and options.state_revision > 1
        self._output_only &= roles == {"assistant"}

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        found = self._plain_rows(rows)
        others = [row for row in range(rows.num_rows) if row not in found]
        found |= self.each_row(self.records(rows, ledger, others), ledger, self._rendered)
        tokens, unaligned = self._tokenized(found, rows.num_rows)
        limit = self.options.max_length
        if limit and self.options.too_long == "drop_oldest" and (tokens.lengths > limit).any():
            long = np.flatnonzero(tokens.lengths > limit).tolist()
            found |= self.each_row(self.records(rows, ledger, long), ledger, self._shortened)
            tokens, unaligned = self._tokenized(found, rows.num_rows)
        ledger.reject(unaligned, "trained spans unclear", "the tokens cannot be matched to the text")
        self.apply_limits(tokens.lengths, ledger)
        detail = f"it has no message of {listed(self.options.roles_to_train)} to train"
        untrained = [row for row, rendered in found.items() if not rendered.spans]
        ledger.reject(np.array(untrained, np.int64), "nothing to train on", detail)
        if limit and self.options.too_long == "truncate":
            ledger.count("truncated tokens", np.maximum(tokens.lengths - limit, 0))
            if (tokens.lengths > limit).any():
                tokens = tokens.cut(tokens.starts, np.minimum(tokens.lengths, limit))
            detail = f"none of its first {limit} tokens is trained"
        assert tokens.trained is not None
        counts = tokens.counts(tokens.trained)
        ledger.reject(counts == 0, "nothing to train on", detail)
        ledger.count("tokens", tokens.lengths)
        ledger.count("trained tokens", counts)
        self.count_findings({row: each.findings for row, each in found.items() if each.findings}, ledger)
        return self.as_arrow(tokens)

    def notes(self, fitted: Fitted) -> list[str]:
        notes = []
        if "tools" in self.fields and not self.renderer(tools=True).writes_tools:
            notes.append(f"the template does not write the tools in column `{self.fields['tools']}`.")
        if not ((renderer := self.renderer(tools=False)).finder.marks_ends or renderer.stops[0]):
            notes.append("the template writes nothing after a last reply, so a model cannot learn to stop there.")
        return [f"Feature `{self.name}`: {note}" for note in notes]

    def _plain_rows(self, rows: pa.RecordBatch) -> dict[int, "Rendered"]:
        """The rows that need neither messages nor the template, which most rows of most Parquet files are."""
        if self.fields.keys() != {"messages"} or self.options.train_on == "last_turn":
            return {}
        render, plain = self.renderer(tools=False).render_plain, self.reader.plain(rows.column(0))
        return {row: rendered for row, roles, texts in plain if (rendered := render(roles, texts))}

    def _rendered(self, record: dict[str, Any]) -> "Rendered":
        talk = self._conversation(record)
        return self.renderer(tools=bool(talk.tools)).render(talk)

    def _shortened(self, record: dict[str, Any]) -> "Rendered":
        [talk], dropped = self.without_oldest([self._conversation(record)])
        rendered = self.renderer(tools=bool(talk.tools)).render(talk)
        return rendered._replace(findings=[*rendered.findings, *[DROPPED_TURNS] * dropped])

    def _tokenized(self, found: dict[int, "Rendered"], count: int) -> tuple[Sequences, np.ndarray]:
        texts, spans = [""] * count, [[]] * count  # type: ignore[var-annotated]
        for row, rendered in found.items():
            texts[row], spans[row] = rendered.text, rendered.spans
        return self._aligner.encode(texts, spans)

    def _conversation(self, record: dict[str, Any]) -> Conversation:
        first = 0
        if "output" not in record:
            messages = self.reader.messages(record["messages"])
        else:
            if "messages" in record:
                messages = self.reader.prompt(record["messages"])
            else:
                messages = alpaca_messages(record["instruction"], record.get("input"), record.get("history"))
            replies = self._replies(record["output"], alpaca="messages" not in record and not self.options.field_output)
            messages, start = continued(messages, replies)
            first = start if self._output_only else 0
        if self.options.train_on == "last_turn":
            first = max(0, last_turn(messages))
        if len(record) == 1:
            return Conversation(messages, None, first)
        return with_system(Conversation(messages, tools_of(record.get("tools")), first), record)

    def _replies(self, output: Any, *, alpaca: bool) -> list[Message]:
        is_text = bool(output) and type(output) is str
        # Release 0.2.0 stored any such output as text, but for one message after a column of messages.
        if is_text and self.options.state_revision == 1 and not ("messages" in self.fields and output[:2] == '{"'):
            return [{"role": "assistant", "content": output}]
        if not (alpaca and is_text):
            return self.reader.replies(output)
        # An instruction may ask for a dialogue in JSON.
        with suppress(BadConversation):
            if (replies := self.reader.replies(output))[0]["role"] == "assistant":
                return replies
        return [{"role": "assistant", "content": output}]
