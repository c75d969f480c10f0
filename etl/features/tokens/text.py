"""The options of `text`: documents as token ids, and the tasks made of them."""

from collections.abc import Sequence
from typing import Literal, Self

import pyarrow as pa
from pydantic import Field, model_validator

from etl.features.base import Assets, Encoder, Feature, Traits, existing_column
from etl.features.tokens.base import LABELS, TokenFeature
from etl.features.tokens.completions import CompletionEncoder
from etl.features.tokens.documents import CharacterEncoder, TextEncoder
from etl.features.tokens.given_ids import IdsEncoder, holds_ids
from etl.features.tokens.pairs import PairEncoder
from etl.features.tokens.transcripts import WhisperEncoder
from etl.features.tokens.translations import TranslationEncoder, marks_languages
from etl.features.tokens.words import TagEncoder, WordEncoder
from etl.options import Count, OptionError, Whole
from etl.text.files import tokenizer_files, vocabulary_file
from etl.text.tokenizer import VOCABULARY, Tokenizer, load_tokenizer
from etl.text.whisper import START

CHARACTERS = "characters"

_WHISPER = ("language", "language_column", "task")
# For each option that sets a task, those that cannot go with it.
_EXCLUDED = {
    "prompt": ("columns", "words", "target", "labels_column", *_WHISPER),
    "columns": ("column", "words", "labels_column", "bos", "eos", *_WHISPER),
    "words": ("column", "labels_column", *_WHISPER),
    "tags": ("target",),
    "target": ("labels_column", "language_column", "task"),
    "language": ("language_column", "bos"),
    "language_column": ("bos",),
    "task": ("bos",),
}


class Text(TokenFeature):
    """Tokenize text, or take the token ids that a column holds. A feature named `labels` is a model's target."""

    traits = Traits(kind="text")
    type: Literal["text"]
    column: str = "text"
    """The source column: text, or lists of token ids."""
    prompt: str | None = None
    """A column of text that is put before `column`, with nothing between them, and is not trained."""
    columns: tuple[str, ...] | None = None
    """Two columns of text, joined as the tokenizer joins a pair."""
    words: str | None = None
    """A column with a list of words, each of which is tokenized alone."""
    tags: str | None = None
    """A column with a tag for each of the `words`. It gives `labels`, with the tag on each word's first token."""
    tag_names: tuple[str, ...] | None = Field(None, min_length=1)
    """The tags in the order of their ids. Without it, numbers are kept and names are numbered in sorted order."""
    target: str | None = None
    """A column of text for a sequence-to-sequence model to write. It gives `labels`."""
    language: str | None = None
    """For Whisper: the language that is spoken, such as `de` or `German`. For mBART and NLLB: that of `column`."""
    target_language: str | None = None
    """For mBART and NLLB: the language of `target`, such as `de_DE` or `deu_Latn`."""
    language_column: str | None = None
    """For Whisper: a column with each row's language."""
    task: Literal["transcribe", "translate"] | None = None
    """For Whisper: whether the text is a transcript, which is the default, or a translation into English."""
    tokenizer: str | None = None
    """A model on the Hugging Face Hub, a folder, a tokenizer.json, a SentencePiece model, or `characters`."""
    vocabulary: str | tuple[str, ...] | dict[str, Whole] | None = None
    """For `characters`: a file, a list or a mapping to ids. Without it, the vocabulary is fitted."""
    vocabulary_size: Count | None = None
    """For ids in the source without a `tokenizer`: all are below this."""
    labels_column: str | None = None
    """For ids in the source: a column that repeats them, with -100 at those that are not trained."""
    case: Literal["lower", "upper"] | None = None
    """Change the text's case first."""
    bos: bool | None = None
    """Whether each row starts with the BOS token. By default, as the tokenizer does it."""
    eos: bool | Literal["auto"] | None = None
    """Whether each document ends with the EOS token. `auto`, the default with `pack`, `prompt` or `target`, adds it
    unless the tokenizer ends a text itself. Otherwise, by default, as the tokenizer does it."""
    split_special_tokens: bool | None = None
    """Whether a special token that the text spells stays text. By default BOS, EOS and the pad token do, unless the
    text starts or ends with a special token."""

    @model_validator(mode="after")
    def _one_task(self) -> Self:
        for key in filter(self._is_given, _EXCLUDED):
            for other in filter(self._is_given, _EXCLUDED[key]):
                raise OptionError(other, f"`{other}` cannot go with `{key}`.")
            if self.too_long == "split":
                raise OptionError("too_long", f"a row with `{key}` cannot be split. Use `truncate` or `filter`.")
        for key, needed in (("tags", "words"), ("tag_names", "tags"), ("target_language", "target")):
            if self._is_given(key) and not self._is_given(needed):
                raise OptionError(key, f"`{key}` needs `{needed}`.")
        if self.columns is not None and len(self.columns) != 2:
            raise OptionError("columns", "`columns` takes the two texts of a pair. `derive` can join more.")
        read = self._columns()
        for number, (key, column) in enumerate(read):
            if key != "labels_column" and column in (earlier for _, earlier in read[:number]):
                raise OptionError(key, f"`{key}` names the column `{column}` a second time.")
        if self.tag_names and len(set(self.tag_names)) < len(self.tag_names):
            raise OptionError("tag_names", f"it has the tag `{max(self.tag_names, key=self.tag_names.count)}` twice.")
        return self

    @model_validator(mode="after")
    def _options_apply(self) -> Self:
        if self.vocabulary is not None and self.tokenizer != CHARACTERS:
            raise OptionError("vocabulary", "`vocabulary` needs `tokenizer: characters`.")
        if self.vocabulary_size and self.tokenizer:
            raise OptionError("vocabulary_size", "the tokenizer has a size of its own. Remove `vocabulary_size`.")
        if self.revision and self.tokenizer in (None, CHARACTERS):
            raise OptionError("revision", "`revision` needs a `tokenizer` on the Hugging Face Hub.")
        if self.tokenizer_as_saved and self.tokenizer in (None, CHARACTERS):
            raise OptionError("tokenizer_as_saved", "`tokenizer_as_saved` needs a Hugging Face `tokenizer`.")
        if self.special_tokens and self.tokenizer in (None, CHARACTERS) and self.vocabulary is None:
            raise OptionError("special_tokens", "`special_tokens` needs a tokenizer or a `vocabulary` that has them.")
        return self

    def inputs(self, available: Sequence[str]) -> list[str]:
        return [existing_column(key, column, available) for key, column in self._columns()]

    def named_columns(self) -> list[str]:
        return [column for _, column in self._columns()]

    def untrimmed_columns(self) -> list[str]:
        return self.named_columns() if self.prompt else []

    def outputs(self, columns: Sequence[str]) -> list[tuple[str, ...]]:
        return []

    def expanded(self, name: str) -> dict[str, Feature]:
        """The features that these options stand for: a `target` or `tags` is a feature `labels` of its own."""
        if self.target and name == LABELS:
            raise OptionError("target", "a feature named `labels` is the target itself. Name its text with `column`.")
        if self.target:
            # Some tokenizers add no EOS, without which a model never learns to stop.
            eos = "auto" if self.eos is None else self.eos
            both = self.model_copy(update={"target": None, "target_language": None, "eos": eos})
            text = {"column": self.target, "language": self.target_language}
            text |= dict.fromkeys(("columns", "words", "min_length"))
            source = both.model_copy(update={"eos": None}) if self.columns else both
            return {name: source, LABELS: both.model_copy(update=text)}
        if self.tags and name != LABELS:
            return {name: self.model_copy(update={"tags": None, "tag_names": None}), LABELS: self}
        return {name: self}

    def for_packing(self, length: int, *, cuts: bool) -> Self:
        for key in filter(self._is_given, ("columns", "tags", "target")):
            raise OptionError(key, f"rows with `{key}` cannot be packed. `bucket` cuts their padding.")
        if cuts and self.prompt:
            raise OptionError("prompt", "`strategy: concatenate` would cut prompts off. Use `best_fit`.")
        packed = super().for_packing(length, cuts=cuts)
        return packed.model_copy(update={"eos": "auto"}) if self.eos is None and self.tokenizer else packed

    def assets(self, folder: str) -> dict[str, bytes]:
        if self.vocabulary is not None:
            return {VOCABULARY: vocabulary_file(self.vocabulary, folder)}
        if self.tokenizer in (None, CHARACTERS):
            return {}
        return tokenizer_files(
            str(self.tokenizer), self.revision, folder, templates=False, as_saved=self.tokenizer_as_saved
        )

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        tokenizer = load_tokenizer(assets, self.special_tokens)  # type: ignore[arg-type]
        tasks = [key for key in ("prompt", "columns", "words", *_WHISPER) if getattr(self, key)]
        if not tasks and holds_ids(inputs.field(0).type):
            return self._ids_encoder(name, inputs, tokenizer)
        for key, column in () if self.words else self._columns():
            if key != "labels_column" and (kind := inputs.field(column).type) not in (pa.string(), pa.null()):
                raise OptionError(key, f"column `{column}` holds {kind}, {_wanted_instead(kind, tasks)}")
        if self.tokenizer is None:
            raise OptionError("tokenizer", "text needs a `tokenizer`: a model's name, a path, or `characters`.")
        if self.labels_column:
            raise OptionError("labels_column", f"`labels_column` is for token ids, and `{self.column}` holds text.")
        if tokenizer is None:
            if tasks:
                raise OptionError(tasks[0], f"`{tasks[0]}` needs a model's tokenizer, or a `vocabulary`.")
            return CharacterEncoder(name, inputs, self, tokenizer)
        if self.words:
            return (TagEncoder if self.tags and name == LABELS else WordEncoder)(name, inputs, self, tokenizer)
        if self.prompt or self.columns:
            if name == LABELS:
                raise OptionError(tasks[0], f"a feature with `{tasks[0]}` is a model's input. Name it `input_ids`.")
            return (CompletionEncoder if self.prompt else PairEncoder)(name, inputs, self, tokenizer)
        is_whisper = tokenizer.token_id(START) is not None
        if tasks in ([], ["language"]) and self.state_revision > 1 and marks_languages(tokenizer):
            return TranslationEncoder(name, inputs, self, tokenizer)
        if tasks and not is_whisper:
            whose = "Whisper's tokenizer, or that of mBART or NLLB" if tasks == ["language"] else "Whisper's tokenizer"
            raise OptionError(tasks[-1], f"`{tasks[-1]}` needs {whose}.")
        if is_whisper and (tasks or (name == LABELS and self.state_revision > 1)):
            return WhisperEncoder(name, inputs, self, tokenizer)
        return TextEncoder(name, inputs, self, tokenizer)

    def _ids_encoder(self, name: str, inputs: pa.Schema, tokenizer: Tokenizer | None) -> Encoder:
        if self.case or (self.tokenizer and not tokenizer):
            key = "case" if self.case else "tokenizer"
            raise OptionError(key, f"column `{self.column}` holds token ids already. Remove `{key}`.")
        if not holds_ids(inputs.field(-1).type):
            raise OptionError("labels_column", f"the column holds {inputs.field(-1).type}, not lists of ids.")
        return IdsEncoder(name, inputs, self, tokenizer)

    def _columns(self) -> list[tuple[str, str]]:
        """The columns that are read, each with its option. The text, or the first of a pair, is first."""
        first = [("words", self.words)] if self.words else [("columns", column) for column in self.columns or ()]
        others = [(key, getattr(self, key)) for key in ("prompt", "tags", "language_column", "labels_column")]
        return [*(first or [("column", self.column)]), *((key, column) for key, column in others if column)]

    def _is_given(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].default


def _wanted_instead(kind: pa.DataType, tasks: Sequence[str]) -> str:
    if pa.types.is_list(kind) and pa.types.is_struct(kind.value_type):
        return "not text. Messages need `type: chat`."
    if pa.types.is_list(kind) and pa.types.is_string(kind.value_type):
        return "not text. Name a list of words with `words`, and their tags with `tags`."
    return "not text." if tasks else "neither text nor lists of token ids."
