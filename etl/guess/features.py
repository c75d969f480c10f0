"""From a sample to a spec's features: for a graph, conversations, speech, a corpus of text, or a table."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError, suggest
from etl.features.ledger import Ledger
from etl.features.registry import FEATURES
from etl.guess.columns import Guess, guess_column, guess_target
from etl.guess.draft import Draft
from etl.guess.sample import Sample, spread
from etl.options import OptionError
from etl.text.files import TEMPLATE

# Small, open, and with a chat template. It only stands in for the user's own.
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

_UNSHOWN = "left out by the template"
_TRANSCRIPTS = ("text", "sentence", "transcript", "transcription", "normalized_text")
_CONVERSATIONS = ("messages", "conversations", "conversation")
_SPLIT_ROWS, _TRIAL_ROWS = 100, 300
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
        return
    columns = {name: sample.rows[name].combine_chunks() for name in sample.rows.column_names}
    draft.left_out |= sample.unreadable
    _Drafter(draft, sample, columns, tokenizer, spec).draft_all(_target(target, columns, sample))


def _target(target: str | None, columns: dict[str, pa.Array], sample: Sample) -> str | None:
    if target in sample.unreadable:
        raise InputError(sample.unreadable[target])
    if target is not None and target not in columns:
        raise InputError(f"--target: the source has no column `{target}`. {suggest(target, columns)}")
    return target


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
        self._own_tokenizer = "" if tokenizer else ". Put your model's `tokenizer` here"
        self._rejected = sample.bad_share

    def draft_all(self, target: str | None) -> None:
        draft, rest = self._draft, {name: values for name, values in self._columns.items() if name != target}
        guesses = {name: guess_column(name, values) for name, values in rest.items()}
        texts = [name for name, guess in guesses.items() if guess.kind == "text"]
        if self._sample.format == "text" and "text" in rest:
            texts = ["text"]
        if audio := next(
            (name for name in ("audio", *guesses) if name in rest and guesses[name].kind == "audio"), None
        ):
            self._leave_out(rest, self._speech(audio, rest), "only the sound and its transcript are taken")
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
            draft.add(
                name, {"type": "copy", "column": name}, "no column could be encoded, so this one is kept as it is"
            )
        if len({file.split for file in self._sample.files}) == 1 and len(self._sample.rows) >= _SPLIT_ROWS:
            split = {"fractions": {"train": 0.9, "validation": 0.1}} | ({"stratify": target} if stratum else {})
            draft.keys["split"] = split, "guess: rows are independent. If not, split `by` a column, or by `time`"
        if self._rejected > 0.05:
            limit = f"{min(100, 10 + 10 * math.ceil(10 * self._rejected))}%"
            draft.keys["max_rejected"] = limit, f"guess: {self._rejected:.0%} of the sample would be rejected"

    def _leave_out(self, columns: dict[str, pa.Array], used: list[str], why: str) -> None:
        roots = (name for name in columns if name not in used and name.partition(".")[0] in (name, ""))
        self._draft.left_out |= dict.fromkeys(roots, why)

    def _label(self, name: str) -> bool:
        """Whether the split can be stratified by it."""
        values = self._columns[name]
        guess = guess_target(values)
        if guess.kind in ("label", "target"):
            self._draft.add(guess.kind, {"type": guess.kind, "column": name}, guess.why)
            self._rejected += pc.is_null(values, nan_is_null=True).true_count / len(values)
        else:
            self._draft.add("target", {"type": "copy", **guess.options, "column": name}, guess.why)
        return guess.kind == "label" and "binary" not in str(values.type) and len(pc.unique(values)) <= 1000

    def _speech(self, audio: str, columns: dict[str, pa.Array]) -> list[str]:
        draft = self._draft
        name = draft.add("audio", {"type": "audio", "column": audio, "sample_rate": 16_000}, "sound, wanted at 16 kHz")
        count = max(1, min(30, len(self._sample.rows) // 20))
        draft.keys["bucket"] = {"feature": name, "count": count}, "Clips of like length go together, to save padding"
        spoken = (own for own in _TRANSCRIPTS if own in columns and columns[own].type == pa.string())
        if text := next((own for own in spoken if 2 * columns[own].null_count < len(columns[own])), None):
            draft.add("transcript", {"type": "text", "column": text, "tokenizer": "characters"}, "the transcripts")
            self._rejected += columns[text].null_count / len(columns[text])
        return [audio, str(text), "offset", "duration"]

    def _chat(self, columns: dict[str, pa.Array]) -> list[str]:
        turns = any(_holds_turns(columns[name]) for name in _CONVERSATIONS if name in columns)
        if not turns and not {"instruction", "output"} <= columns.keys():
            return []
        options: dict[str, Any] = {"type": "chat", "tokenizer": self._tokenizer}
        why = "conversations, of which the replies are trained"
        if turns and "chosen" in columns:
            options["field_output"], why = "chosen", "conversations with a preferred reply, which is trained"
        used, reasons, lengths = self._trial(options)
        if reasons[_UNSHOWN] and self._own_tokenizer:
            options["template"], self._draft.template = self._template, TOOLS_TEMPLATE
            why += f". The tokenizer's template has no tool calls, so {self._template} stands in"
            used, reasons, lengths = self._trial(options)
        length = int(np.clip(2 ** np.ceil(np.log2(np.quantile(lengths, 0.99) + 1)), 2048, 131_072))
        if reasons:
            self._rejected += reasons.total() / min(_TRIAL_ROWS, len(self._sample.rows))
            why += ". A trial rejected " + ", ".join(f"{count} as {reason}" for reason, count in reasons.items())
        name = self._draft.add("input_ids", options, why + self._own_tokenizer)
        why = "guess: the model's context. Nearly all conversations fit, and longer ones are rejected"
        self._draft.keys["pack"] = {"feature": name, "length": length}, why
        return used

    def _corpus(self, column: str) -> list[str]:
        options = {"type": "text", "column": column, "tokenizer": self._tokenizer, "eos": True}
        name = self._draft.add("input_ids", options, f"text to pre-train on{self._own_tokenizer}")
        pack = {"feature": name, "length": 2048, "strategy": "concatenate"}
        self._draft.keys["pack"] = pack, "guess: the model's context. Documents are joined, and cut to it"
        if self._sample.format == "text":
            self._draft.source["record"] = "paragraph", "guess: empty lines part the documents. Or `line`, or `file`"
        return [column]

    def _table(self, guesses: dict[str, Guess]) -> None:
        draft = self._draft
        for kind, (name, options, why) in _GROUPS.items():
            if columns := [column for column, guess in guesses.items() if guess.kind == kind]:
                rare = kind == "category" and len(self._sample.rows) >= 10_000
                draft.add(
                    name,
                    options | {"columns": columns} | ({"min_count": 2, "max_size": 1_000_000} if rare else {}),
                    why,
                )
        for column, guess in guesses.items():
            values = self._columns[column]
            if guess.kind == "list":
                draft.add(column, guess.options | {"column": column}, guess.why)
            elif guess.kind == "text" and not values.null_count and pc.min(pc.binary_length(values)).as_py():
                options = {"type": "text", "column": column, "tokenizer": self._tokenizer}
                draft.add(
                    column, options | {"max_length": 512, "too_long": "truncate"}, guess.why + self._own_tokenizer
                )
            elif guess.kind == "text":
                draft.left_out[column] = "free text with gaps. `type: text` takes it once `derive` has filled those"
            elif guess.kind == "out":
                draft.left_out[column] = f"{guess.why}. {self._sample.hints.get(column, '')}".strip(" .")
        self._sample.remarks += [
            f"Column `{column}`: {hint}" for column, hint in self._sample.hints.items() if column not in draft.left_out
        ]

    def _trial(self, options: dict[str, Any]) -> tuple[list[str], Counter[str], np.ndarray]:
        """The columns that a chat feature reads, and of a few records, those rejected by reason and the lengths."""
        kind = FEATURES.get("chat")
        assert kind is not None
        feature, table = kind.model_validate(options | {"template": None}), self._sample.rows
        try:
            used = feature.inputs(table.column_names)
            rows = table.select(used).take(spread(range(len(table)), _TRIAL_ROWS)).combine_chunks().to_batches()[0]
            assets = feature.assets(self._folder)
            assets |= {TEMPLATE: self._draft.template.encode()} if self._draft.template else {}
            encoder, ledger = feature.encoder("trial", rows.schema, assets), Ledger(len(rows))
        except OptionError as error:
            if error.key != "tokenizer" or not self._own_tokenizer:
                raise InputError(f"These look like conversations, but {error.message}") from None
            self._sample.remarks.append(f"The conversations were not tried: {error.message}")
            return used, Counter(), np.array([4000])
        lengths = encoder.lengths(encoder.prepare(rows, ledger))
        assert lengths is not None
        reasons = sum((Counter({own.reason: len(own.rows)}) for own in ledger.rejections), Counter[str]())
        return used, reasons, lengths
