"""`text` with Whisper's tokenizer: a transcript after the tokens of its language and task."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.errors import suggest
from etl.features.ledger import Ledger
from etl.features.tokens.documents import TextEncoder
from etl.options import OptionError
from etl.text.sequences import Sequences
from etl.text.tokenizer import Tokenizer
from etl.text.whisper import CODES, MAX_LABELS, NO_TIMESTAMPS, START, language_token

if TYPE_CHECKING:
    from etl.features.tokens.text import Text

_TIMESTAMP = re.compile(r"\s*<\|\d+\.\d\d\|>")
# The id of START in the models for English alone, which take no language.
_ENGLISH_START = 50257


class WhisperEncoder(TextEncoder):
    """A feature named `labels` leaves out the start token, since the model puts it before the labels itself."""

    tokenizer: Tokenizer

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        super().__init__(
            name, inputs, options.model_copy(update={"max_length": options.max_length or MAX_LABELS}), tokenizer
        )
        self._start = self._id(START)
        names_language = bool(options.language or options.language_column)
        if options.language and self._language_id(options.language) is None:
            raise OptionError("language", self._unknown(options.language))
        if options.task and not names_language:
            raise OptionError("task", "`task` needs the `language` that is spoken, or a `language_column`.")
        # A tokenizer that was saved with a language has its token in the prefix.
        if not names_language and len(tokenizer.prefix) <= 2 and self._start != _ENGLISH_START:
            raise OptionError(
                "tokenizer",
                "this Whisper is told the language when it generates, so it must be trained with it too. "
                "Give `language`, such as `en`, or a `language_column`.",
            )
        if options.max_length and options.max_length <= 5:
            raise OptionError("max_length", "the special tokens leave no room for text.")

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        return (), self.tokenizer.suffix

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        documents = super().documents(rows, ledger)
        languages = [self.options.language] * rows.num_rows
        if self.options.language_column:
            languages = self.python_values(rows.column(1), ledger, lambda values: values.to_pylist())
            ledger.reject(
                np.array([not language for language in languages], np.bool_),
                "missing language",
                f"`{self.options.language_column}` has no value",
            )
        prefixes = {language: self._prefix_for(language) for language in set(languages)}
        unknown = np.array([prefixes[language] is None for language in languages], np.bool_)
        ledger.reject(unknown, "unknown language", lambda row: self._unknown(str(languages[row])))
        texts, own = self.strings(rows.column(0), ledger), documents.has(self._start, front=True)
        before = []
        for language, text, has_prefix in zip(languages, texts, own, strict=True):
            prefix = [] if has_prefix else prefixes[language] or []
            timed = _TIMESTAMP.match(text) and prefix[-1:] == [self._id(NO_TIMESTAMPS)]
            before.append(np.array(prefix[:-1] if timed else prefix, np.int64))
        documents = Sequences.of(before).followed_by(documents)
        return documents.without(self._start, front=True) if self.is_target else documents

    def _prefix_for(self, language: str | None) -> list[int] | None:
        if not language:
            return list(self.tokenizer.prefix) if self.options.bos is None else []
        if (number := self._language_id(language)) is None:
            return None
        return [self._start, number, self._id(f"<|{self.options.task or 'transcribe'}|>"), self._id(NO_TIMESTAMPS)]

    def _language_id(self, language: str) -> int | None:
        token = language_token(language)
        return self.tokenizer.token_id(token) if token else None

    def _unknown(self, language: str) -> str:
        known = [name for name in CODES if self._language_id(name) is not None]
        return f"this model does not know the language `{language}`. {suggest(language.lower(), known)}"

    def _id(self, token: str) -> int:
        if (number := self.tokenizer.token_id(token)) is None:
            raise OptionError("tokenizer", f"it has Whisper's `{START}`, but no `{token}`.")
        return number
