"""Draft the features for each layout of text, so that a batch trains the model of `--tokenizer` on the right tokens."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import InputError
from etl.options import OptionError
from etl.scaffold.draft import Draft, bucket_count, quoted
from etl.scaffold.layouts import Layout
from etl.scaffold.model import Model, Wanted, needed
from etl.scaffold.sample import Sample, spread
from etl.scaffold.trial import Trial, filter_missing, record_trial, try_feature

_CAUSAL, _ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google-bert/bert-base-cased"
# What each layout is called, the kinds of model that can learn from it, and a tokenizer to give as an example.
_LAYOUTS = {
    "preference": ("preferences", ("causal", "encoder"), _CAUSAL),
    "unpaired": ("preferences", ("causal",), _CAUSAL),
    "chat": ("conversations", ("causal",), _CAUSAL),
    "tags": ("words with tags", ("encoder", "causal", "seq2seq"), _ENCODER),
    "answer": ("texts with an answer to write", ("causal", "seq2seq"), _CAUSAL),
    "pair": ("pairs of texts with a label", ("encoder", "causal", "seq2seq"), _ENCODER),
    "classes": ("texts with a label", ("encoder", "causal", "seq2seq"), _ENCODER),
    "documents": ("documents", ("causal", "encoder", "seq2seq"), _CAUSAL),
}
_MODELS = {
    "causal": "a causal language model",
    "encoder": "an encoder",
    "seq2seq": "a sequence-to-sequence model",
    "whisper": "a speech model",
    "ctc": "a speech model",
}
_TRIAL_ROWS, _LONGEST_ROWS = 300, 20
_SHORTEST_PACK, _LONGEST_PACK, _ENCODER_CONTEXT = 2048, 131_072, 512


def draft_text(draft: Draft, sample: Sample, layout: Layout, wanted: Wanted) -> list[str]:
    """Add the layout's features, all but its label. Returns the columns that they read."""
    what, kinds, example = _LAYOUTS[layout.kind]
    model = needed(wanted.model, what, example)
    if model.kind not in kinds:
        raise InputError(
            f"These look like {what}, which train {_MODELS[kinds[0]]}, and `{model.tokenizer}` is "
            f"{_MODELS[model.kind]}. Name another --tokenizer, or the column to predict with --target."
        )
    try:
        return [*layout.columns, *getattr(_Drafter(draft, sample, model, wanted), layout.kind)(layout).columns]
    except OptionError as error:
        remedy = " --language takes the codes of the two texts, with a comma between." * (error.key == "language")
        raise InputError(f"These look like {what}, but {error.message}{remedy}") from None


class _Drafter:
    """Has a method for each kind of layout."""

    def __init__(self, draft: Draft, sample: Sample, model: Model, wanted: Wanted) -> None:
        self._draft, self._sample, self._model, self._wanted = draft, sample, model, wanted
        # The longest rows decide the length of a pack.
        sizes = sum(map(_characters, sample.rows.columns))
        picks = {*spread(range(len(sample.rows)), _TRIAL_ROWS), *np.argsort(sizes)[-_LONGEST_ROWS:]}
        self._rows = sample.rows.take(sorted(picks))
        self._limit = {"max_length": model.context} if model.context else {}
        self._cut = {"max_length": min(model.context or _ENCODER_CONTEXT, _LONGEST_PACK), "too_long": "truncate"}

    def preference(self, layout: Layout) -> Trial:
        task = "a chosen and a rejected reply, for DPO or a reward model. Only the replies are scored"
        return self._padded({"type": "preference"} | self._limit, task, "pair")

    def unpaired(self, layout: Layout) -> Trial:
        task = "replies marked good or bad, for KTO. Only the reply after the prompt is scored"
        return self._padded({"type": "preference"} | self._limit, task)

    def chat(self, layout: Layout) -> Trial:
        return self._packed({"type": "chat"}, "conversations, of which the replies are trained")

    def tags(self, layout: Layout) -> Trial:
        words, tags = layout.columns
        options = {"type": "text", "words": words, "tags": tags} | self._numbered_tags(tags) | self._cut
        return self._padded(options, f"words with tags. `{tags}` is trained, on each word's first token")

    def answer(self, layout: Layout) -> Trial:
        first, *context, answer = layout.columns
        source = " and ".join(f"`{name}`" for name in layout.columns[:-1])
        filter_missing(self._draft, self._sample, answer, text=True)
        if self._model.kind == "seq2seq":
            options: dict[str, Any] = {"type": "text", "column": self._prompt(first, context), "target": answer}
            options |= self._languages(first, answer) | self._cut
            return self._padded(options, f"the model reads {source}, and is trained to write `{answer}`")
        # What is named a prompt is taken as it stands, as TRL takes it.
        apart = first.lower() != "prompt" and (context or self._run_together(first, answer))
        prompt = self._prompt(first, context, "\n" if apart else "")
        task = f"`{answer}` is trained, and follows {source} {'on a new line' if apart else 'directly'}"
        return self._packed({"type": "text", "prompt": prompt, "column": answer}, f"{task}, with no chat template")

    def pair(self, layout: Layout) -> Trial:
        options = {"type": "text", "columns": list(layout.columns)} | self._cut
        return self._padded(options, f"pairs of texts, from which `{layout.label}` is predicted")

    def classes(self, layout: Layout) -> Trial:
        filter_missing(self._draft, self._sample, layout.columns[0], text=True)
        options = {"type": "text", "column": layout.columns[0]} | self._cut
        return self._padded(options, f"texts, from which `{layout.label}` is predicted")

    def documents(self, layout: Layout) -> Trial:
        draft, options = self._draft, {"type": "text", "column": layout.columns[0]}
        filter_missing(draft, self._sample, layout.columns[0], text=True)
        if self._sample.format == "text":
            draft.source["record"] = "paragraph", "guess: empty lines separate the documents. Or `line`, or `file`"
        if self._model.kind != "causal":
            # Under the name `input_ids`, a batch would have the unmasked tokens as its labels.
            task = (
                "text to pre-train on. This model learns from masked tokens, so mask them in the loader's `transform`"
            )
            return self._padded(options | self._cut | {"too_long": "split"}, task, "tokens")
        trial = self._try("input_ids", options)
        self._add("input_ids", options, "text to pre-train on, of which every token is trained", trial)
        length = min(self._model.context or _SHORTEST_PACK, _SHORTEST_PACK)
        pack = {"feature": "input_ids", "length": length, "strategy": "concatenate"}
        draft.keys["pack"] = pack, "guess: the model's context. Documents are joined, and cut to it"
        return trial

    def _padded(self, options: dict[str, Any], task: str, name: str = "input_ids") -> Trial:
        trial = self._try(name, options)
        self._add(name, options, task, trial)
        self._bucket(name, *(["labels"] if "target" in options else []))
        return trial

    def _packed(self, options: dict[str, Any], task: str) -> Trial:
        trial = self._try("input_ids", options)
        self._add("input_ids", options, task, trial)
        most = min(self._model.context or _LONGEST_PACK, _LONGEST_PACK)
        length = min(max(1 << max(0, trial.longest - 1).bit_length(), _SHORTEST_PACK), most)
        if trial.longest > length:
            self._sample.remarks.append(
                f"Rows above {length:,} tokens will be rejected, and one has {trial.longest:,}. See `too_long`."
            )
        why = f"guess: the model's context. The longest in the sample has about {trial.longest:,} tokens"
        self._draft.keys["pack"] = {"feature": "input_ids", "length": length}, why
        return trial

    def _try(self, name: str, options: dict[str, Any]) -> Trial:
        return try_feature(options | {"tokenizer": self._model.tokenizer}, self._rows, self._wanted.folder, name=name)

    def _add(self, name: str, options: dict[str, Any], task: str, trial: Trial) -> None:
        self._draft.add(name, {"type": options["type"], "tokenizer": self._model.tokenizer} | options, task)
        self._draft.task = task
        record_trial(self._draft, self._sample, name, trial)

    def _bucket(self, *names: str) -> None:
        if (count := bucket_count(len(self._sample.rows) // len(names))) > 1:
            bucket = (
                {"features": list(names), "count": [count, 2]} if names[1:] else {"feature": names[0], "count": count}
            )
            self._draft.keys["bucket"] = bucket, "Rows of like length go together, to save padding"

    def _prompt(self, question: str, context: list[str], end: str = "") -> str:
        """The column that the model reads. If need be it is derived: the question, its context, and then `end`."""
        if not (context or end):
            return question
        name, rows = "_and_".join([question, *(context or ["line_break"])]).replace(".", "_"), self._rows
        parts = [f"coalesce('\n\n' || nullif({quoted(column)}, ''), '')" for column in context]
        expression = " || ".join([quoted(question), *parts, *([f"'{end}'"] if end else [])])
        why = f"the model needs `{context[0]}` too" if context else "the answer starts on a new line"
        self._draft.keys["derive"] = {name: expression}, f"guess: {why}"
        texts = [rows[column].fill_null("") for column in context]
        added = [pc.if_else(pc.equal(text, ""), "", pc.binary_join_element_wise("", text, "\n\n")) for text in texts]
        self._rows = rows.append_column(name, pc.binary_join_element_wise(rows[question], *added, end, ""))
        return name

    def _run_together(self, question: str, answer: str) -> bool:
        """Whether most rows have no white space between the two texts."""
        ends, starts = self._rows[question], self._rows[answer]
        apart = pc.or_(pc.match_substring_regex(ends, r"\s$"), pc.match_substring_regex(starts, r"^\s"))
        return (pc.mean(apart).as_py() or 0) < 0.5

    def _languages(self, source: str, target: str) -> dict[str, str]:
        if not self._model.marks_languages:
            return {}
        if given := self._wanted.language:
            codes = [given.partition(",")[0].strip(), given.rpartition(",")[2].strip()]
        elif source.startswith("translation.") and target.startswith("translation."):
            codes = [source.partition(".")[2], target.partition(".")[2]]
        else:
            raise InputError(
                f"`{self._model.tokenizer}` is told the language of `{source}` and of `{target}`. "
                "Name their codes with --language, as in `--language en_XX,de_DE` or `--language eng_Latn,deu_Latn`."
            )
        return dict(zip(("language", "target_language"), codes, strict=True))

    def _numbered_tags(self, tags: str) -> dict[str, list[str]]:
        """Numbers in text could be names or ids, so their feature asks for `tag_names`. Here they are ids."""
        values = self._sample.rows[tags]
        texts = pc.list_flatten(values) if pa.types.is_list(values.type) else values
        if texts.type != pa.string() or not pc.all(pc.match_substring_regex(texts, r"^[\d\s,\[\]'\"]*$")).as_py():
            return {}
        numbers = pc.list_flatten(pc.split_pattern_regex(texts, r"\D+")).unique().to_pylist()
        count = 1 + max((int(number) for number in numbers if number), default=0)
        return {"tag_names": [str(number) for number in range(count)]} if count <= 1000 else {}


def _characters(values: pa.ChunkedArray) -> np.ndarray:
    """About how much text each row holds."""
    if not (pa.types.is_nested(values.type) or values.type == pa.string()):
        return np.zeros(len(values), np.int64)
    return np.array([len(str(value)) for value in values.to_pylist()])
