"""Draft a spec's features from a sample: for a graph, conversations, speech, a corpus of text, or a table."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, suggest
from etl.features.tokens.chat import Chat
from etl.options import OptionError
from etl.scaffold.columns import Guess, guess_column, guess_target
from etl.scaffold.draft import Draft
from etl.scaffold.sample import Sample, spread
from etl.scaffold.speech import audio_column, draft_speech, speaker_split
from etl.scaffold.trial import Trial, filter_missing, remark_on_rejections, try_feature
from etl.text.files import TEMPLATE

# Small, open, and with a chat template. It is a placeholder for the user's tokenizer.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# ChatML, as that tokenizer has it, with tools as Hermes and Qwen models write them.
TOOLS_TEMPLATE = r"""{% if tools %}
<|im_start|>system
<tools>
{% for tool in tools %}
{{ tool | tojson }}
{% endfor %}
</tools><|im_end|>
{% endif %}
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content or "" }}{% for call in message.tool_calls or [] %}
{% set arguments = call.function.arguments if call.function.arguments is string else call.function.arguments | tojson %}
<tool_call>{"name": {{ call.function.name | tojson }}, "arguments": {{ arguments }}}</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""

_LEFT_OUT = "left out by the template"
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SPLIT_ROWS, _TRIAL_ROWS, _LONGEST_ROWS = 100, 300, 20
_FRACTIONS = {"train": 0.9, "validation": 0.1}
_SHORTEST_PACK, _LONGEST_PACK = 2048, 131_072
_GROUPS: dict[str, tuple[str, dict[str, Any], str]] = {
    "number": ("numbers", {"type": "number"}, "numbers. A missing one gets the mean, and all are standardised"),
    "count": ("counts", {"type": "number", "transform": "log1p"}, "numbers with a long tail, so their logarithm"),
    "category": ("categories", {"type": "category"}, "categories: text, booleans, and numbers named like codes"),
    "time": ("times", {"type": "date", "parts": ["month", "weekday", "hour"]}, "times, as sines and cosines"),
    "day": ("dates", {"type": "date", "parts": ["month", "weekday"]}, "dates, as sines and cosines"),
}


def draft_features(draft: Draft, sample: Sample, target: str | None, tokenizer: str | None, spec: Path) -> None:
    if sample.format == "edges":
        if target is not None:
            raise InputError("--target names a column, and this looks like a graph's list of edges.")
        walks = {"length": 80, "per_node": 10, "p": 1, "q": 1, "directed": False}
        draft.source["walks"] = walks, "guess: the graph is undirected. The rest is node2vec's usual setting"
        draft.add("walk", {"type": "walk"}, "two ids a line are a list of edges")
    else:
        columns = {name: sample.rows[name].combine_chunks() for name in sample.rows.column_names}
        draft.left_out |= sample.unreadable
        if target in sample.unreadable:
            raise InputError(sample.unreadable[target])
        if target is not None and target not in columns:
            raise InputError(f"--target: the source has no column `{target}`. {suggest(target, columns)}")
        _Drafter(draft, sample, columns, tokenizer, spec).draft_all(target)
    if tokenizer and not any("tokenizer" in options for options, _ in draft.features.values()):
        sample.remarks.append("--tokenizer is not used, since no column was taken for text.")


def _holds_turns(values: pa.Array) -> bool:
    if values.type == pa.string():
        return bool(pc.all(pc.match_substring_regex(values, r"^\s*\[\s*[{\]]")).as_py())
    return pa.types.is_list(values.type) and pa.types.is_struct(values.type.value_type)


class _Drafter:
    def __init__(
        self, draft: Draft, sample: Sample, columns: dict[str, pa.Array], tokenizer: str | None, spec: Path
    ) -> None:
        self._draft, self._sample, self._columns, self._folder = draft, sample, columns, str(spec.parent.absolute())
        self._template = spec.with_suffix(".jinja").name
        self._tokenizer = tokenizer or TOKENIZER
        self._placeholder_note = "" if tokenizer else ". Put your model's `tokenizer` here"

    def draft_all(self, target: str | None) -> None:
        draft, rest = self._draft, {name: values for name, values in self._columns.items() if name != target}
        guesses = {name: guess_column(name, values) for name, values in rest.items()}
        texts = [name for name, guess in guesses.items() if guess.kind == "text"]
        if self._sample.format == "text" and "text" in rest:
            texts = ["text"]
        if audio := audio_column(rest, guesses):
            tokenizer = None if self._placeholder_note else self._tokenizer
            used = draft_speech(draft, self._sample, audio, rest, tokenizer)
            self._leave_out(rest, used, "only the audio and its transcript are taken")
        elif used := self._chat(rest):
            self._leave_out(rest, used, "only the conversation is taken")
        elif target is None and (texts == ["text"] or (texts and len(rest) == 1)):
            self._leave_out(rest, self._corpus(texts[0]), "only the text is taken")
        else:
            self._table(guesses)
        stratum = target is not None and self._label(target)
        if not draft.features:
            name = next(iter(self._columns), None)
            if name is None:
                raise InputError(next(iter(self._sample.unreadable.values()), "The source has no columns."))
            draft.left_out.pop(name, None)
            why = "no column could be encoded, so this one is kept as it is"
            draft.add(name, {"type": "copy", "column": name}, why)
        if len({file.split for file in self._sample.files}) == 1 and len(self._sample.rows) >= _SPLIT_ROWS:
            split = {"fractions": _FRACTIONS} | ({"stratify": target} if stratum else {})
            draft.keys["split"] = split, "guess: rows are independent. If not, split `by` a column, or by `time`"
            if audio:
                draft.keys |= speaker_split(rest, _FRACTIONS)

    def _leave_out(self, columns: dict[str, pa.Array], used: list[str], why: str) -> None:
        roots = (name for name in columns if name not in used and name.partition(".")[0] in (name, ""))
        self._draft.left_out |= dict.fromkeys(roots, why)

    def _label(self, name: str) -> bool:
        """Add the target's feature, and return whether the split can be stratified by that column."""
        values = self._columns[name]
        guess = guess_target(values)
        if guess.kind in ("label", "target"):
            feature = self._draft.add(guess.kind, {"type": guess.kind, "column": name}, guess.why)
            missing = pc.is_null(values, nan_is_null=True)
            filter_missing(self._draft, self._sample, name)
            self._try(feature, self._sample.rows.filter(pc.invert(missing)))
        else:
            self._draft.add("target", {"type": "copy", **guess.options, "column": name}, guess.why)
        return guess.kind == "label" and "binary" not in str(values.type) and len(pc.unique(values)) <= 1000

    def _chat(self, columns: dict[str, pa.Array]) -> list[str]:
        turns = any(_holds_turns(columns[name]) for name in _CONVERSATIONS if name in columns)
        if not turns and not {"instruction", "output"} <= columns.keys():
            return []
        options: dict[str, Any] = {"type": "chat", "tokenizer": self._tokenizer}
        why = "conversations, of which the replies are trained"
        if turns and "chosen" in columns:
            options["field_output"], why = "chosen", "conversations with a preferred reply, which is trained"
        # The longest conversations decide the length of a pack.
        sizes = sum(_characters(values) for values in columns.values())
        picks = sorted({*spread(range(len(self._sample.rows)), _TRIAL_ROWS), *np.argsort(sizes)[-_LONGEST_ROWS:]})
        rows = self._sample.rows.take(picks)
        trial = self._try_chat(options, rows)
        if _LEFT_OUT in trial.rejected and self._placeholder_note:
            options["template"], self._draft.template = self._template, TOOLS_TEMPLATE
            why += f". The tokenizer's template has no tool calls, so {self._template} stands in"
            trial = self._try_chat(options, rows)
        name = self._draft.add("input_ids", options, why + self._placeholder_note)
        remark_on_rejections(self._sample, name, trial)
        length = int(np.clip(1 << max(0, trial.longest - 1).bit_length(), _SHORTEST_PACK, _LONGEST_PACK))
        if trial.longest > length:
            self._sample.remarks.append(f"A conversation of {trial.longest:,} tokens will be rejected as too long.")
        why = f"guess: the model's context. The longest in the sample has about {trial.longest:,} tokens"
        self._draft.keys["pack"] = {"feature": name, "length": length}, why
        return trial.columns

    def _corpus(self, column: str) -> list[str]:
        options = {"type": "text", "column": column, "tokenizer": self._tokenizer, "eos": True}
        name = self._draft.add("input_ids", options, f"text to pre-train on{self._placeholder_note}")
        pack = {"feature": name, "length": 2048, "strategy": "concatenate"}
        self._draft.keys["pack"] = pack, "guess: the model's context. Documents are joined, and cut to it"
        filter_missing(self._draft, self._sample, column, text=True)
        if self._sample.format == "text":
            self._draft.source["record"] = (
                "paragraph",
                "guess: empty lines separate the documents. Or `line`, or `file`",
            )
        return [column]

    def _table(self, guesses: dict[str, Guess]) -> None:
        draft = self._draft
        for kind, (name, options, why) in _GROUPS.items():
            if columns := [column for column, guess in guesses.items() if guess.kind == kind]:
                large = kind == "category" and len(self._sample.rows) >= 10_000
                limits = {"min_count": 2, "max_size": 1_000_000} if large else {}
                draft.add(name, {**options, "columns": columns, **limits}, why)
        for column, guess in guesses.items():
            values = self._columns[column]
            if guess.kind == "list":
                draft.add(column, guess.options | {"column": column}, guess.why)
            elif guess.kind == "text" and not values.null_count and pc.min(pc.binary_length(values)).as_py():
                options = {"type": "text", "column": column, "tokenizer": self._tokenizer}
                options |= {"max_length": 512, "too_long": "truncate"}
                draft.add(column, options, guess.why + self._placeholder_note)
            elif guess.kind == "text":
                draft.left_out[column] = "free text with gaps. `type: text` takes it once `derive` has filled those"
            elif guess.kind == "out":
                draft.left_out[column] = f"{guess.why}. {self._sample.hints.get(column, '')}".strip(" .")
        for name, (options, _) in draft.features.items():
            if "tokenizer" not in options:
                self._try(name, self._sample.rows)
        self._sample.remarks += [
            f"Column `{column}`: {hint}" for column, hint in self._sample.hints.items() if column not in draft.left_out
        ]

    def _try(self, feature: str, rows: pa.Table) -> None:
        # The build reports options that do not suit a column, with their line in the spec.
        with suppress(OptionError):
            remark_on_rejections(self._sample, feature, try_feature(self._draft.features[feature][0], rows))

    def _try_chat(self, options: dict[str, Any], rows: pa.Table) -> Trial:
        template = {TEMPLATE: self._draft.template.encode()} if self._draft.template else {}
        try:
            return try_feature(options | {"template": None}, rows, self._folder, template)
        except OptionError as error:
            if error.key != "tokenizer" or not self._placeholder_note:
                raise InputError(f"These look like conversations, but {error.message}") from None
            self._sample.remarks.append(f"The conversations were not tried: {error.message}")
        # Without the tokenizer, a token is taken to be three characters.
        columns = Chat.model_validate(options | {"template": None}).inputs(rows.column_names)
        return Trial(columns, len(rows), longest=int(np.max(sum(_characters(rows[name]) for name in columns))) // 3)


def _characters(values: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """About how much text each row holds."""
    if not (pa.types.is_list(values.type) or values.type == pa.string()):
        return np.zeros(len(values), np.int64)
    return np.array([len(str(value)) for value in values.to_pylist()])
