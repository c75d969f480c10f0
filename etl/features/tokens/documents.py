"""The encoders of `text` for one column of documents. Those of its other tasks build on `TextEncoder`."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from etl.features.base import Fitted
from etl.features.ledger import Ledger
from etl.features.tokens.base import LABELS, TokenEncoder
from etl.options import OptionError
from etl.storage.arrays import as_lists, from_values, to_arrow, validity
from etl.storage.columns import UNTRAINED, Column
from etl.text.characters import Characters, code_points
from etl.text.control_tokens import SpelledTokens
from etl.text.sequences import Sequences, id_dtype, ranges
from etl.text.tokenizer import Tokenizer
from etl.vocabulary.rule import VocabularyRule

if TYPE_CHECKING:
    from etl.features.tokens.text import Text

# In a fitted character vocabulary these are ordinary values, numbered past the last code point until counted.
_SPECIAL_TOKENS = {"bos_token": (0x110000, "<s>"), "eos_token": (0x110001, "</s>")}


class TextEncoder(TokenEncoder):
    options: "Text"
    # Why a row has nothing to train on.
    untrained_detail = "every label that is left is -100"

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer | None) -> None:
        super().__init__(name, inputs, options, tokenizer, tokenizer.size if tokenizer else options.vocabulary_size)
        # Revision 1 had no targets, and added BOS and EOS to a text that spelled them.
        self._adds_once = options.state_revision > 1
        self.is_target = name == LABELS and options.state_revision > 1
        prefix, suffix = self.default_affixes()
        bos = [self.special_id("bos")] if options.bos else []
        self._prefix = prefix if options.bos is None else bos
        # The tokenizer's suffix ends every row, as BERT needs. EOS marks only the real end of a document.
        self._suffix = suffix if options.eos in (None, "auto") else []
        self._wants_end = options.eos == "auto" and not suffix
        ends = options.eos is True or (self._wants_end and self.has_eos())
        self._end = [self.special_id("eos")] if ends else []
        if self._wants_end and not ends and (options.prompt or self.is_target):
            raise OptionError(
                "tokenizer",
                "it has no EOS token, so a model could not learn where to stop. Name one, as in "
                "`special_tokens: {eos_token: ...}`, or set `eos: false`.",
            )
        if options.max_length and options.max_length <= len(self._prefix) + len(self._suffix) + len(self._end):
            raise OptionError("max_length", "the special tokens leave no room for text.")

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        return (self.tokenizer.prefix, self.tokenizer.suffix) if self.tokenizer else ((), ())

    def has_eos(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.special_id("eos_token") is not None

    def special_id(self, key: str) -> int:
        number = self.tokenizer.special_id(f"{key}_token") if self.tokenizer else None
        if number is None:
            raise OptionError(key, f"there is no `{key}_token`. Name a `tokenizer` with one, or use `special_tokens`.")
        return number

    def notes(self, fitted: Fitted) -> list[str]:
        if not self._wants_end or self._end:
            return []
        return [f"Feature `{self.name}`: there is no EOS token to end a document. `special_tokens` can name one."]

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        documents, whole = self.documents(rows, ledger), self.whole_rows(rows, ledger)
        if self._adds_once:
            for token in self._prefix:
                documents = documents.without(token, front=True)
            for token in reversed(self._suffix):
                documents = documents.without(token, front=False)
        for token in self._end:
            spelled = documents.has(token, front=False) & self._adds_once
            documents = documents.framed(token, whole & ~spelled, front=False)
        documents, counts = self._within_limits(documents, ledger)
        records = np.repeat(np.arange(rows.num_rows), counts)
        for token in reversed(self._prefix):
            documents = documents.framed(token, np.ones(len(records), np.bool_), front=True)
        for token in self._suffix:
            documents = documents.framed(token, whole[records], front=False)

        def by_record(amounts: np.ndarray) -> np.ndarray:
            return np.bincount(records, amounts, rows.num_rows)

        if documents.trained is not None:
            trained = by_record(documents.counts(documents.trained))
            ledger.reject(whole & (trained == 0), "nothing to train on", self.untrained_detail)
            self.count(ledger, "trained tokens", trained)
        self.count(ledger, "target tokens" if self.is_target else "tokens", by_record(documents.lengths))
        array = self.as_arrow(documents)
        return as_lists(array, counts) if self.needs.splits_records else array

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        """Each record's tokens, before special ones are added and limits apply."""
        documents = self.encode(self.escaped(self.texts(rows, 0, ledger), ledger), ledger)
        self.reject_empty(documents.lengths, rows.schema.names[0], ledger)
        return documents

    def whole_rows(self, rows: pa.RecordBatch, ledger: Ledger) -> np.ndarray:
        """Which records are whole, and not a start for a model to continue."""
        return np.ones(rows.num_rows, np.bool_)

    def texts(self, rows: pa.RecordBatch, column: int, ledger: Ledger) -> list[str]:
        self.reject_missing(rows, column, ledger)
        return self.strings(rows.column(column), ledger)

    def strings(self, values: pa.Array, ledger: Ledger) -> list[str]:
        texts = [text or "" for text in self.python_values(values, ledger, lambda values: values.to_pylist())]
        return list(map(getattr(str, self.options.case), texts)) if self.options.case else texts

    def escaped(self, texts: list[str], ledger: Ledger) -> list[str]:
        """Mark the special tokens that the texts spell and that are to stay text."""
        if self.spelled is None:
            return texts
        texts, as_text, as_tokens = self.spelled.escape(texts)
        self.count(ledger, "special tokens kept as text", as_text)
        self.count(ledger, "special tokens read from the text", as_tokens)
        return texts

    @cached_property
    def spelled(self) -> SpelledTokens | None:
        tokenizer = self.tokenizer
        if not (tokenizer and tokenizer.control_tokens and self.options.state_revision > 1):
            return None
        first, last = ([tokenizer.tokens[n] or "" for n in ids] for ids in (self._prefix, [*self._end, *self._suffix]))
        return SpelledTokens(
            tokenizer.control_tokens, tokenizer.boundary_tokens, first, last, self.options.split_special_tokens
        )

    def encode(self, texts: list[str], ledger: Ledger) -> Sequences:
        assert self.tokenizer is not None
        documents = self.tokenizer.encode(texts)
        if isinstance(self.tokenizer, Characters):
            starts, unknown_mask = documents.starts, documents.ids < 0
            ledger.reject(
                documents.counts(unknown_mask) > 0,
                "character not in the vocabulary",
                lambda row: repr(texts[row][unknown_mask[starts[row] : starts[row] + len(texts[row])].argmax()]),
            )
        self.count_unknown(documents, ledger)
        return documents

    def count_unknown(self, documents: Sequences, ledger: Ledger) -> None:
        assert self.tokenizer is not None
        unknown = self.tokenizer.special_id("unk_token")
        if unknown is not None and unknown != self.tokenizer.special_id("eos_token"):
            self.count(ledger, "unknown tokens", documents.counts(documents.ids == unknown))

    def count(self, ledger: Ledger, name: str, amounts: np.ndarray) -> None:
        ledger.count(name, amounts)

    def reject_missing(self, rows: pa.RecordBatch, column: int, ledger: Ledger) -> None:
        ledger.reject(~validity(rows.column(column)), "missing text", f"`{rows.schema.names[column]}` is null")

    def reject_empty(self, lengths: np.ndarray, column: str, ledger: Ledger) -> None:
        if self.options.min_length != 0:
            ledger.reject(lengths == 0, "empty text", f"`{column}` has no tokens")

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        described = super().describe(column, fitted)
        if self.is_target and not self.masked:
            return described.model_copy(update={"pad": UNTRAINED, "keys": {}})
        return described

    def _within_limits(self, documents: Sequences, ledger: Ledger) -> tuple[Sequences, np.ndarray]:
        """The rows, with room for the tokens around each, and how many of them each record gives."""
        added = len(self._prefix) + len(self._suffix)
        self.apply_limits(documents.lengths + added, ledger)
        room = (self.options.max_length or 0) - added
        counts = np.ones(len(documents.lengths), np.int64)
        if self.options.too_long == "truncate":
            self.count(ledger, "truncated tokens", np.maximum(documents.lengths - room, 0))
            documents = documents.cut(documents.starts, np.minimum(documents.lengths, room))
        elif self.needs.splits_records:
            counts = np.maximum(1, -(-documents.lengths // room))
            before = ranges(np.zeros_like(counts), counts) * room
            lengths = np.minimum(np.repeat(documents.lengths, counts) - before, room)
            documents = Sequences(documents.ids, lengths, documents.trained)
        return documents, counts


class CharacterEncoder(TextEncoder):
    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer | None) -> None:
        super().__init__(name, inputs, options, tokenizer)
        self.vocabularies = (
            VocabularyRule(options.column, pa.string(), ceilings=(1 << 8, 1 << 16), remedy="Give a `vocabulary`."),
        )

    def special_id(self, key: str) -> int:
        return _SPECIAL_TOKENS[f"{key}_token"][0]

    def has_eos(self) -> bool:
        return True

    def encode(self, texts: list[str], ledger: Ledger) -> Sequences:
        return code_points(texts)

    def as_arrow(self, rows: Sequences) -> pa.Array:
        present = np.zeros(rows.ids.max(initial=0) + 1, np.bool_)
        present[rows.ids] = True
        special = dict(_SPECIAL_TOKENS.values())
        points = np.flatnonzero(present).tolist()
        values = from_values([special.get(point) or chr(point) for point in points], pa.string())
        return as_lists(values.take(to_arrow(np.cumsum(present, dtype=np.int32)[rows.ids] - 1)), rows.lengths)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared.cast(pa.list_(pa.from_numpy_dtype(id_dtype(fitted.cardinalities[0]))))}
