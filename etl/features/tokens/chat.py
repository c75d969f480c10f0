"""Conversations as token ids, with a mask of the tokens that are trained."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue, model_validator
from pydantic_core import to_json

from etl.errors import InputError, listed, require, suggest
from etl.features.base import Assets, Encoder, Fitted, Traits, existing_column
from etl.features.ledger import Ledger
from etl.features.protocols import Coerces
from etl.features.tokens.base import TokenEncoder, TokenFeature
from etl.options import OptionError
from etl.text.alignment import Aligner
from etl.text.conversations import (
    BadConversation,
    Message,
    MessageReader,
    alpaca_messages,
    functions_of,
    to_python,
    tools_of,
    with_arguments,
)
from etl.text.files import TEMPLATE, TOOL_TEMPLATE, read_file, tokenizer_files
from etl.text.tokenizer import TOKENIZER, Tokenizer, load_tokenizer

_DEFAULT_COLUMNS = ("messages", "conversations", "conversation")
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Chat(TokenFeature):
    """Render conversations with a chat template, tokenize them, and train on the replies."""

    traits = Traits(kind="chat", default_columns=(*_DEFAULT_COLUMNS, "instruction", "output"))
    type: Literal["chat"]
    tokenizer: str
    """A model on the Hugging Face Hub, a folder, or a tokenizer.json."""
    template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""
    date: datetime.date = datetime.date(2024, 7, 26)
    """The date that a template is given as today's."""
    column: str | None = None
    """The column of messages. By default `messages`, `conversations` or `conversation`, or else Alpaca's columns."""
    field_messages: str | None = None
    """Another name for `column`."""
    field_tools: str | None = "tools"
    """The column of tool definitions, if the source has it."""
    field_system: str | None = "system"
    """The column of system prompts, if the source has it."""
    field_instruction: str | None = None
    """Alpaca: the column of instructions, by default `instruction`."""
    field_input: str | None = "input"
    """Alpaca: the column that follows the instruction after an empty line, if the source has it."""
    field_history: str | None = "history"
    """Alpaca: the column of earlier [instruction, reply] pairs, if the source has it."""
    field_output: str | None = None
    """The column of final replies: by default `output` for Alpaca, and none after a column of messages."""
    message_property_mappings: dict[str, str] = Field(default_factory=dict)
    """For `role`, `content` and other keys of a message, the source's name. `from` and `value` need no entry."""
    roles: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """For a role of the template, the source's names for it."""
    roles_to_train: tuple[str, ...] = Field(("assistant",), min_length=1)
    """The roles whose messages are trained, unless a message has `weight: 0`."""
    train_on_eos: Literal["turn", "all", "last", "none"] = "turn"
    """Which end-of-turn tokens are trained: those of trained turns, of all turns, of the last trained one, or none."""
    tool_arguments: Literal["given", "object", "string"] = "given"
    """The form in which the template gets a tool call's arguments."""
    too_long: Literal["reject", "filter", "truncate"] | None = None
    """What becomes of a conversation above `max_length`. By default it is rejected."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        given = [key for key in ("column", "field_messages", "field_instruction") if getattr(self, key)]
        if len(given) > 1:
            raise OptionError(given[1], f"give only one of {listed(given)}.")
        if reserved := [name for name in _RESERVED_VARIABLES if name in self.chat_template_kwargs]:
            raise OptionError("chat_template_kwargs", f"`{reserved[0]}` is set by the build.")
        return self

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        if cuts:
            raise OptionError("type", "`strategy: concatenate` would cut conversations apart. Use `best_fit`.")
        return super().for_packing(length, cuts=cuts)

    def fields(self, available: Sequence[str]) -> dict[str, str]:
        """Return the source column of each part of a conversation."""
        key = "column" if self.column else "field_messages"
        messages = self.column or self.field_messages
        if not (messages or self.field_instruction):
            messages = next((name for name in _DEFAULT_COLUMNS if name in available), None)
            if messages is None and "instruction" not in available:
                raise OptionError("column", f"name the column of messages with `column`. {suggest('', available)}")
        if messages:
            found = {"messages": existing_column(key, messages, available)}
        else:
            instruction = self.field_instruction or "instruction"
            found = {"instruction": existing_column("field_instruction", instruction, available)}
        if self.field_output or not messages:
            found["output"] = existing_column("field_output", self.field_output or "output", available)
        for part in ("tools", "system", "input", "history"):
            name = getattr(self, f"field_{part}")
            if messages and part in ("input", "history"):
                if name not in (part, None):
                    raise OptionError(f"field_{part}", f"`field_{part}` is for Alpaca's layout, not for messages.")
            elif name is not None and (name != part or name in available):
                found[part] = existing_column(f"field_{part}", name, available)
        return found

    def inputs(self, available: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.fields(available).values()))

    def assets(self, folder: str) -> dict[str, bytes]:
        files = tokenizer_files(
            self.tokenizer, self.revision, folder, templates=self.template is None, as_saved=self.tokenizer_as_saved
        )
        if TOKENIZER not in files:
            raise OptionError("tokenizer", "chat needs a tokenizer.json: a SentencePiece model has no turn tokens.")
        if self.template is not None:
            files[TEMPLATE] = read_file("template", self.template, folder).encode()
        if TEMPLATE not in files:
            raise OptionError("tokenizer", f"`{self.tokenizer}` has no chat template. Give one with `template: FILE`.")
        return files

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        fields = self.fields(inputs.names)
        for part, column in fields.items():
            kind = inputs.field(column).type
            nested = part in ("messages", "tools", "history") or (part == "output" and "messages" in fields)
            if not (pa.types.is_string(kind) or pa.types.is_null(kind) or (nested and pa.types.is_nested(kind))):
                key = "column" if part == "messages" else f"field_{part}"
                raise OptionError(key, f"column `{column}` holds {kind}, which cannot be the {part} of a conversation.")
        tokenizer = load_tokenizer(assets, self.special_tokens)  # type: ignore[arg-type]
        assert tokenizer is not None
        return ChatEncoder(name, inputs, self, tokenizer, assets)


class ChatEncoder(TokenEncoder, Coerces):
    options: Chat
    needs = replace(TokenEncoder.needs, nested=True)
    masked = True

    def __init__(self, name: str, inputs: pa.Schema, options: Chat, tokenizer: Tokenizer, assets: Assets) -> None:
        super().__init__(name, inputs, options, tokenizer, tokenizer.size)
        require("jinja2", "text")
        from etl.text.budget import BudgetExceeded
        from etl.text.spans import SpanFinder
        from etl.text.template import ChatTemplate

        self._fields = options.fields(inputs.names)
        self._reader = MessageReader(options.message_property_mappings, options.roles)
        self._aligner = Aligner(tokenizer)
        known = self._reader.roles
        for role in options.roles_to_train:
            if role not in known:
                raise OptionError("roles_to_train", f"there is no role `{role}`. {suggest(role, known)}")
        roles = {"assistant" if known[role] == "function_call" else known[role] for role in options.roles_to_train}
        variables = tokenizer.special | options.chat_template_kwargs
        try:
            finders = {
                file: SpanFinder(
                    ChatTemplate(assets[file].decode(), variables, options.date),
                    roles,
                    options.train_on_eos,
                    tokenizer.markers,
                )
                for file in (TEMPLATE, TOOL_TEMPLATE)
                if file == TEMPLATE or (file in assets and "tools" in self._fields)
            }
        except BudgetExceeded as error:
            raise OptionError("template", str(error)) from None
        self._without_tools, self._with_tools = finders[TEMPLATE], finders.get(TOOL_TEMPLATE, finders[TEMPLATE])

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        from etl.text.budget import BudgetExceeded

        columns = [self.python_values(rows.column(name), ledger, to_python) for name in self._fields.values()]
        texts, spans = [""] * rows.num_rows, [[] for _ in range(rows.num_rows)]  # type: ignore[var-annotated]
        quoted = np.zeros(rows.num_rows, np.int64)
        for row, values in enumerate(zip(*columns, strict=True)):
            try:
                messages, tools = self._conversation(dict(zip(self._fields, values, strict=False)))
                finder = self._with_tools if tools else self._without_tools
                if not tools and (found := finder.shortcut(messages)):
                    texts[row], spans[row] = found
                    continue
                messages, rendering = finder.render(messages, tools)
                texts[row], spans[row] = rendering.text, finder.spans(messages, rendering)
                if finder.quotes_arguments:
                    quoted[row] = sum(type(f.get("arguments")) is str for m in messages for f in functions_of(m))
            except BadConversation as error:
                ledger.reject(np.array([row]), error.reason, error.detail.encode(errors="replace").decode())
            except BudgetExceeded as error:
                raise InputError(f"Feature `{self.name}`: {error}") from None
        tokens, unaligned = self._aligner.encode(texts, spans)
        ledger.reject(unaligned, "trained spans unclear", "the tokens cannot be matched to the text")
        self.apply_limits(tokens.lengths, ledger)
        detail = f"it has no message of {listed(self.options.roles_to_train)} to train"
        ledger.reject(np.array([not row_spans for row_spans in spans], np.bool_), "nothing to train on", detail)
        if self.options.too_long == "truncate" and (limit := self.options.max_length):
            ledger.count("truncated tokens", np.maximum(tokens.lengths - limit, 0))
            tokens = tokens.cut(tokens.starts, np.minimum(tokens.lengths, limit))
            detail = f"none of its first {limit} tokens is trained"
        assert tokens.trained is not None
        counts = tokens.counts(tokens.trained)
        ledger.reject(counts == 0, "nothing to train on", detail)
        ledger.count("tokens", tokens.lengths)
        ledger.count("trained tokens", counts)
        ledger.count("tool calls whose arguments the template quotes (see `tool_arguments`)", quoted)
        return self.as_arrow(tokens)

    def notes(self, fitted: Fitted) -> list[str]:
        notes = []
        if "tools" in self._fields and "tools" not in self._with_tools.template.names:
            notes.append(f"the template does not write the tools in column `{self._fields['tools']}`.")
        if not self._without_tools.marks_ends:
            notes.append("the template writes nothing after a last reply, so a model cannot learn to stop there.")
        return [f"Feature `{self.name}`: {note}" for note in notes]

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array([v if v is None or type(v) is str else to_json(v).decode() for v in values], pa.string())

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_string(values.type) or values.type == kind:
            return values
        return self.from_python(values.to_pylist() if "large_list" in str(values.type) else to_python(values), kind)

    def _conversation(self, record: dict[str, Any]) -> tuple[list[Message], list[Any] | None]:
        if "messages" in record:
            messages = self._reader.messages(record["messages"])
        else:
            messages = alpaca_messages(record["instruction"], record.get("input"), record.get("history"))
        if "output" in record:
            messages += self._reader.replies(record["output"], nested="messages" in record)
        if (system := record.get("system")) and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": system})
        if self.options.tool_arguments != "given":
            messages = with_arguments(messages, dict if self.options.tool_arguments == "object" else str)
        return messages, tools_of(record.get("tools"))
