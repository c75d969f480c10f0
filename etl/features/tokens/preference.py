"""Preference data as token ids: a chosen and a rejected reply to one prompt, or one reply with a label."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import listed, suggest
from etl.features.base import Assets, Encoder, Fitted, Traits, existing_column
from etl.features.ledger import Ledger
from etl.features.tokens.templated import DROPPED_TURNS, TemplateEncoder, TemplateFeature, holds_text
from etl.options import OptionError
from etl.storage.arrays import offsets_of, to_arrow
from etl.storage.columns import Column, describe
from etl.text.conversations import BadConversation, Conversation, MessageReader
from etl.text.files import TEMPLATE
from etl.text.preferences import USUAL_COLUMNS, PlainTexts, find_columns, label_of, read_record
from etl.text.sequences import Sequences, ranges

LABEL = "label"
_PARTS = ("prompt", "chosen", "rejected", "completion", LABEL)
_KEYS = {"items": "input_ids", "attention_mask": "attention_mask", "completion_mask": "completion_mask"}


class Preference(TemplateFeature):
    """Tokenize a prompt with a chosen and a rejected reply, or with one reply and a label. Only replies are scored."""

    traits = Traits(kind="chat", default_columns=USUAL_COLUMNS)
    type: Literal["preference"]
    prompt: str | None = None
    """The column of prompts: text or messages. Without one, the prompt is what both replies start with."""
    chosen: str | None = None
    """The column of preferred replies, by default `chosen` or `preferred_output`."""
    rejected: str | None = None
    """The column of the other replies, by default `rejected` or `non_preferred_output`."""
    completion: str | None = None
    """Unpaired: the column of replies, or of conversations whose last turn is the reply."""
    label: str | None = None
    """Unpaired: the column that is true for a desirable reply, by default `label` or `kto_tag`."""
    use_template: bool | None = None
    """Whether a prompt and replies that are all text go through the chat template. By default, not in TRL's layout."""
    message_property_mappings: dict[str, str] = Field(default_factory=dict)
    """As for `chat`."""
    roles: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """As for `chat`."""
    tool_arguments: Literal["auto", "given", "object", "string"] = "auto"
    """As for `chat`."""

    @model_validator(mode="after")
    def _paired_or_not(self) -> Self:
        if (self.chosen or self.rejected) and (key := "completion" if self.completion else self.label and LABEL):
            raise OptionError(key, "give either `chosen` and `rejected`, or `completion` and `label`.")
        if self.chosen and self.chosen == self.rejected:
            raise OptionError("rejected", "`chosen` and `rejected` name the same column.")
        return self

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        raise OptionError("type", "a preference loss needs each reply in a row of its own. Use `bucket`, not `pack`.")

    def named_columns(self) -> list[str]:
        return [*super().named_columns(), *self._given.values()]

    def untrimmed_columns(self) -> list[str]:
        return [] if self.use_template else [self._given.get(part, part) for part in _PARTS if part != LABEL]

    @property
    def _given(self) -> dict[str, str]:
        return {part: name for part in _PARTS if (name := getattr(self, part))}

    def fields(self, available: Sequence[str]) -> dict[str, str]:
        """Return the source column of each part of a record."""
        found = {part: existing_column(part, name, available) for part, name in self._given.items()}
        found = find_columns(available, found)
        needed = ("completion", LABEL) if found.keys() & {"completion", LABEL} else ("chosen", "rejected")
        if lacking := [part for part in needed if part not in found]:
            raise OptionError(
                lacking[0],
                f"name the column for {listed(lacking)}. Preference data has `chosen` and `rejected`, or "
                f"`completion` and `label`. {suggest(lacking[0], available)}",
            )
        if found.get("prompt") == "instruction":
            found |= {name: name for name in ("input", "history") if name in available}
        return found | self.context_fields(available)

    def inputs(self, available: Sequence[str]) -> list[str]:
        return list(dict.fromkeys(self.fields(available).values()))

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        fields = self.fields(inputs.names)
        for part, column in fields.items():
            kind, key = inputs.field(column).type, part if part in _PARTS else f"field_{part}"
            if part == LABEL:
                if pa.types.is_nested(kind):
                    raise OptionError(key, f"column `{column}` holds {kind}, not true or false.")
            elif not (holds_text(kind) or (part not in ("system", "input") and pa.types.is_nested(kind))):
                raise OptionError(key, f"column `{column}` holds {kind}, neither text nor messages.")
        # TRL's standard layout has no more than these columns, and is trained as it is.
        plain = fields.keys() <= {*_PARTS} and fields.get("prompt") not in ("instruction", "question")
        as_chat = bool(self.template or (TEMPLATE in assets and not plain))
        as_chat = as_chat if self.use_template is None else self.use_template
        if TEMPLATE not in assets and (as_chat or any(map(pa.types.is_nested, inputs.types))):
            raise self.no_template()
        if not as_chat and (extra := [part for part in fields if part not in _PARTS]):
            raise OptionError(
                "template",
                f"column `{fields[extra[0]]}` needs a chat template. Give one with `template: FILE`, or use `derive` "
                "to make one column of whole prompts.",
            )
        return PreferenceEncoder(name, inputs, self, assets, as_chat=as_chat)


class _Row(NamedTuple):
    prompt: str
    texts: list[str]
    """The prompt with each reply."""
    talks: Sequence[Conversation] = ()
    """What the texts were rendered from, unless they are plain."""
    findings: Sequence[str] = ()


class PreferenceEncoder(TemplateEncoder):
    """Prepares a struct of the columns to store."""

    options: Preference

    def __init__(self, name: str, inputs: pa.Schema, options: Preference, assets: Assets, *, as_chat: bool) -> None:
        reader = MessageReader(options.message_property_mappings, options.roles)
        super().__init__(name, inputs, options, assets, options.fields(inputs.names), reader)
        self.load_templates(assets, ["assistant"], "turn", options.tool_arguments, adds_stop=False)
        self._as_chat, self._has_template = as_chat, TEMPLATE in assets
        # The column of ids for each reply.
        self._columns = [name] if LABEL in self.fields else [name, f"{name}_rejected"]

    def may_have_tools(self) -> bool:
        """OpenAI's layout has them in the prompt."""
        return True

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        found = self.each_row(self.records(rows, ledger, range(rows.num_rows)), ledger, self._read)
        sides, starts = self._tokenized(found, rows.num_rows)
        limit, lengths = self.options.max_length, np.max([side.lengths for side in sides], axis=0)
        if limit and self.options.too_long == "drop_oldest" and (long := np.flatnonzero(lengths > limit).tolist()):
            found |= self.each_row(((row, found[row]) for row in long if found[row].talks), ledger, self._shortened)
            sides, starts = self._tokenized(found, rows.num_rows)
            lengths = np.max([side.lengths for side in sides], axis=0)
            ledger.reject(lengths > limit, "too long", lambda row: f"{lengths[row]} tokens, and no turns to drop")
        self.apply_limits(lengths, ledger)
        alike = "the template and tokenizer give both the same tokens"
        if limit and self.options.too_long == "truncate":
            ledger.count("truncated tokens", np.sum([np.maximum(side.lengths - limit, 0) for side in sides], axis=0))
            ledger.reject(starts >= limit, "nothing to train on", f"the prompt fills the first {limit} tokens")
            sides = [side.cut(side.starts, np.minimum(side.lengths, limit)) for side in sides]
            alike = f"their first {limit} tokens are the same"
        if len(sides) == 2:
            ledger.reject(_shared_tokens(*sides) == np.maximum(*(s.lengths for s in sides)), "equal replies", alike)
        columns: dict[str, pa.Array] = {}
        for name, side in zip(self._columns, sides, strict=True):
            ledger.reject(side.lengths <= starts, "empty reply", "it has no tokens after the prompt")
            scored = np.arange(len(side.ids)) >= np.repeat(side.starts + starts, side.lengths)
            array = self.as_arrow(Sequences(side.ids, side.lengths, scored))
            columns |= {name: array.field(0), f"{name}_trained": array.field(1)}
            ledger.count("tokens", side.lengths)
            ledger.count("trained tokens", side.lengths - starts)
        if LABEL in self.fields:
            columns[LABEL] = self._labels(rows.column(self.fields[LABEL]), ledger)
        self.count_findings({row: each.findings for row, each in found.items()}, ledger)
        return pa.StructArray.from_arrays(list(columns.values()), list(columns))

    def lengths(self, prepared: pa.Array) -> np.ndarray:
        return np.max([np.diff(offsets_of(prepared.field(name))) for name in self._columns], axis=0)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {field.name: prepared.field(field.name) for field in prepared.type}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        plain = describe(column.name, self.name, column.type)
        if column.name not in self._columns:
            return plain
        changes: dict[str, Any] = {"dtype": "int64", "pad": self._pad_id(), "mask": f"{column.name}_trained"}
        if column.name == self.name:
            changes |= {"keys": _KEYS, "below": next(iter(self._columns[1:]), None)}
        return plain.model_copy(update=changes)

    def reserved_names(self, *, packed: bool) -> list[str]:
        others = [*self._columns[1:], *(f"{name}_trained" for name in self._columns), *[LABEL] * (LABEL in self.fields)]
        return [*others, *(key for key in _KEYS.values() if key != self.name or key != _KEYS["items"])]

    def _read(self, record: dict[str, Any]) -> _Row:
        read = read_record(record, self.reader, as_chat=self._as_chat)
        if not isinstance(read, PlainTexts):
            return self._rendered(read)
        end = self.tokenizer.special.get("eos_token", "")
        findings = ["records of plain text, trained without the chat template"] * self._has_template
        findings += ["pairs with no prompt"] * (not read.prompt)
        texts = [read.prompt + reply.removesuffix(end) + end for reply in read.replies]
        return _Row(read.prompt, texts, (), findings)

    def _rendered(self, talks: Sequence[Conversation]) -> _Row:
        from etl.text.omissions import LEFT_OUT, PARTIAL

        renderer = self.renderer(tools=bool(talks[0].tools))
        rendered = [renderer.render(talk) for talk in talks]
        findings = [finding for each in rendered for finding in each.findings]
        if lost := next((PARTIAL[finding] for finding in findings if finding in PARTIAL), None):
            raise BadConversation(LEFT_OUT, lost)
        if not all(each.spans for each in rendered):
            raise BadConversation("empty reply", "the template writes nothing for it")
        return _Row(renderer.prompt(talks[0], rendered[0]), [each.text for each in rendered], talks, findings)

    def _shortened(self, row: _Row) -> _Row:
        talks, dropped = self.without_oldest(row.talks)
        row = self._rendered(talks)
        return row._replace(findings=[*row.findings, *[DROPPED_TURNS] * dropped])

    def _tokenized(self, found: dict[int, _Row], count: int) -> tuple[list[Sequences], np.ndarray]:
        """The ids for each reply, and how many of them are the prompt's. A token that spans both is the reply's."""
        absent = _Row("", [""] * len(self._columns))
        rows = [found.get(row, absent) for row in range(count)]
        prompts = self.tokenizer.encode([row.prompt for row in rows])
        sides = [self.tokenizer.encode([row.texts[side] for row in rows]) for side in range(len(self._columns))]
        starts = np.min([_shared_tokens(prompts, side) for side in sides], axis=0)
        # A template writes the special tokens itself. Plain text gets the tokenizer's, unless it has them already.
        plain = np.array([row is not absent and not row.talks for row in rows], np.bool_)
        if prefix := self.tokenizer.prefix:
            lacking = plain & ((np.append(prompts.ids, -1)[prompts.starts] != prefix[0]) | (prompts.lengths == 0))
            for token in reversed(prefix):
                sides, starts = [side.framed(token, lacking, front=True) for side in sides], starts + lacking
        for token in self.tokenizer.suffix:
            if token != self.tokenizer.special_id("eos_token"):
                sides = [side.framed(token, plain, front=False) for side in sides]
        return sides, starts

    def _labels(self, values: pa.Array, ledger: Ledger) -> pa.Array:
        given = self.python_values(values, ledger, lambda array: array.to_pylist())
        labels = list(map(label_of, given))
        invalid = np.array([label is None for label in labels], np.bool_)
        ledger.reject(invalid, "invalid label", lambda row: f"{given[row]!r:.80} is neither true nor false")
        desirable = np.array(list(map(bool, labels)), np.bool_)
        ledger.count("desirable replies", desirable)
        ledger.count("undesirable replies", ~desirable)
        return to_arrow(desirable)


def _shared_tokens(first: Sequences, second: Sequences) -> np.ndarray:
    """For each row, how many tokens both start with."""
    lengths = np.minimum(first.lengths, second.lengths)
    differing = np.flatnonzero(first.ids[ranges(first.starts, lengths)] != second.ids[ranges(second.starts, lengths)])
    starts = np.cumsum(lengths) - lengths
    return np.minimum(np.append(differing, lengths.sum())[differing.searchsorted(starts)] - starts, lengths)
