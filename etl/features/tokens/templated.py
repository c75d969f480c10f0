"""The base of `chat` and `preference`: a chat template, and records that are read as conversations."""

import datetime
from abc import ABC
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar

import numpy as np
import pyarrow as pa
from pydantic import Field, JsonValue, model_validator
from pydantic_core import to_json

from etl.errors import InputError, require
from etl.features.base import Assets, existing_column
from etl.features.ledger import Ledger
from etl.features.protocols import Coerces
from etl.features.tokens.base import TokenEncoder, TokenFeature
from etl.options import OptionError
from etl.text.conversations import BadConversation, Conversation, MessageReader, first_turn, last_turn
from etl.text.files import TEMPLATE, TOOL_TEMPLATE, read_file, tokenizer_files
from etl.text.nested import to_python
from etl.text.tokenizer import Tokenizer, load_tokenizer

if TYPE_CHECKING:
    from etl.text.renderer import ArgumentForm, Renderer
    from etl.text.spans import EndPolicy

T = TypeVar("T")

DROPPED_TURNS = "oldest turns dropped"
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class TemplateFeature(TokenFeature, ABC):
    tokenizer: str
    """A model on the Hugging Face Hub, a folder, or a tokenizer.json."""
    template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)
    """Further variables for the template, such as `enable_thinking`."""
    date: datetime.date = datetime.date(2024, 7, 26)
    """The date that a template is given as today's."""
    field_tools: str | None = "tools"
    """The column of tool definitions, if the source has it. In place of `tools`, OpenAI's older `functions`."""
    field_system: str | None = "system"
    """The column of system prompts, if the source has it."""
    drop_reasoning: bool = False
    """Remove the reasoning from every reply, so that the answers alone are trained."""
    too_long: Literal["reject", "filter", "truncate", "drop_oldest"] | None = None  # type: ignore[assignment]
    """What becomes of a conversation above `max_length`. By default it is rejected. `drop_oldest` drops whole turns."""

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        if reserved := [name for name in _RESERVED_VARIABLES if name in self.chat_template_kwargs]:
            raise OptionError("chat_template_kwargs", f"`{reserved[0]}` is set by the build.")
        return self

    def context_fields(self, available: Sequence[str]) -> dict[str, str]:
        """Return the source columns of tools and of system prompts, where there are any."""
        tools = self.field_tools
        if tools == "tools" and tools not in available and "functions" in available:
            tools = "functions"
        return optional_fields({"tools": tools, "system": self.field_system}, available)

    def assets(self, folder: str) -> dict[str, bytes]:
        files = tokenizer_files(
            self.tokenizer, self.revision, folder, templates=self.template is None, as_saved=self.tokenizer_as_saved
        )
        if self.template is not None:
            files[TEMPLATE] = read_file("template", self.template, folder).encode()
        return files

    def no_template(self) -> OptionError:
        return OptionError("tokenizer", f"`{self.tokenizer}` has no chat template. Give one with `template: FILE`.")


class TemplateEncoder(TokenEncoder, Coerces, ABC):
    options: TemplateFeature
    tokenizer: Tokenizer
    needs = replace(TokenEncoder.needs, nested=True)
    masked = True

    def __init__(
        self,
        name: str,
        inputs: pa.Schema,
        options: TemplateFeature,
        assets: Assets,
        fields: Mapping[str, str],
        reader: MessageReader,
    ) -> None:
        """`fields` has the source column of each part of a record."""
        tokenizer = load_tokenizer(assets, options.special_tokens)  # type: ignore[arg-type]
        assert tokenizer is not None
        super().__init__(name, inputs, options, tokenizer, tokenizer.size)
        self.fields, self.reader = fields, reader
        self._renderers: list[Renderer] = []

    def load_templates(
        self, assets: Assets, roles: Collection[str], ends: "EndPolicy", arguments: "ArgumentForm", *, adds_stop: bool
    ) -> None:
        require("jinja2", "text")
        from etl.text.budget import BudgetExceeded
        from etl.text.renderer import Renderer, Settings
        from etl.text.template import ChatTemplate

        options = self.options
        variables = self.tokenizer.special | options.chat_template_kwargs
        settings = Settings(
            roles, ends, arguments, options.drop_reasoning, adds_stop, checked=options.state_revision > 1
        )
        try:
            for file in (file for file in (TEMPLATE, TOOL_TEMPLATE) if file in assets):
                if file == TEMPLATE or self.may_have_tools():
                    template = ChatTemplate(assets[file].decode(), variables, options.date)
                    self._renderers.append(Renderer(template, self.tokenizer, settings))
        except BudgetExceeded as error:
            raise OptionError("template", str(error)) from None

    def may_have_tools(self) -> bool:
        return "tools" in self.fields

    def renderer(self, *, tools: bool) -> "Renderer":
        if not self._renderers:
            raise InputError(f"Feature `{self.name}`: {self.options.no_template().message}")
        return self._renderers[-tools]

    def records(
        self, rows: pa.RecordBatch, ledger: Ledger, chosen: Sequence[int]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """The chosen rows by number, each with the value of every part."""
        if not chosen:
            return
        columns = [self.python_values(rows.column(name), ledger, to_python) for name in self.fields.values()]
        for row in chosen:
            yield row, {part: column[row] for part, column in zip(self.fields, columns, strict=True)}

    def each_row(self, rows: Iterator[tuple[int, Any]], ledger: Ledger, work: Callable[[Any], T]) -> dict[int, T]:
        """The result of `work` for each numbered value, but for those that it rejects."""
        from etl.text.budget import BudgetExceeded

        results = {}
        for row, value in rows:
            try:
                results[row] = work(value)
            except BadConversation as error:
                ledger.reject(np.array([row]), error.reason, error.detail.encode(errors="replace").decode())
            except BudgetExceeded as error:
                raise InputError(f"Feature `{self.name}`: {error}") from None
        return results

    def without_oldest(self, talks: Sequence[Conversation]) -> tuple[list[Conversation], int]:
        """Drop the fewest of the first turns, which the conversations share, so that all fit. Also counts them."""
        messages, tools, first = talks[0]
        start, renderer = first_turn(messages), self.renderer(tools=bool(tools))
        end = min(last_turn(messages), first or len(messages)) + 1
        cuts = [place for place in range(start + 1, end) if messages[place]["role"] == "user"]

        def cut_at(place: int) -> list[Conversation]:
            kept = first and first - place + start
            return [Conversation(talk.messages[:start] + talk.messages[place:], tools, kept) for talk in talks]

        def length(place: int) -> int:
            return int(self.tokenizer.encode([renderer.render(talk).text for talk in cut_at(place)]).lengths.max())

        limit = self.options.max_length or 0
        dropped = bisect_left(cuts, True, key=lambda place: length(place) <= limit)
        if dropped == len(cuts):
            least = length(cuts[-1] if cuts else start)
            raise BadConversation("too long", f"{least} tokens in its last turn alone, and `{self.name}` takes {limit}")
        return cut_at(cuts[dropped]), dropped + 1

    def count_findings(self, findings: Mapping[int, Sequence[str]], ledger: Ledger) -> None:
        counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(ledger.kept), np.int64))
        for row, found in findings.items():
            for finding in found:
                counts[finding][row] += 1
        for finding in sorted(counts):
            ledger.count(finding, counts[finding])

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        return pa.array([v if v is None or type(v) is str else to_json(v).decode() for v in values], pa.string())

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_string(values.type) or values.type == kind:
            return values
        return self.from_python(values.to_pylist() if "large_list" in str(values.type) else to_python(values), kind)


def optional_fields(names: Mapping[str, str | None], available: Sequence[str]) -> dict[str, str]:
    """The column of each part. One that has its part's name may be absent."""
    return {
        part: existing_column(f"field_{part}", name, available)
        for part, name in names.items()
        if name is not None and (name != part or name in available)
    }


def holds_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_null(kind)
