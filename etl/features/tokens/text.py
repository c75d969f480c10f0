"""Documents as token ids."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import model_validator

from etl.features.base import Assets, Encoder, Fitted, Traits, existing_column
from etl.features.ledger import Ledger
from etl.features.tokens.base import TokenEncoder, TokenFeature
from etl.options import Count, OptionError, Whole
from etl.storage.arrays import as_lists, from_values, to_arrow, to_numpy, validity
from etl.text.files import tokenizer_files, vocabulary_file
from etl.text.sequences import Sequences, id_dtype, ranges
from etl.text.tokenizer import VOCABULARY, Tokenizer, code_points, load_tokenizer
from etl.vocabulary.rule import VocabularyRule

CHARACTERS = "characters"
UNTRAINED = -100

# In a fitted character vocabulary these are ordinary values, numbered past the last code point until counted.
_SPECIAL_TOKENS = {"bos_token": (0x110000, "<s>"), "eos_token": (0x110001, "</s>")}


class Text(TokenFeature):
    """Tokenize a column of text, or take the token ids that a column holds."""

    traits = Traits(kind="text")
    type: Literal["text"]
    column: str = "text"
    """The source column: text, or lists of token ids."""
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
    eos: bool | None = None
    """Whether each document ends with the EOS token. By default, as the tokenizer does it."""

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
        labels = [existing_column("labels_column", self.labels_column, available)] if self.labels_column else []
        return [existing_column("column", self.column, available), *labels]

    def assets(self, folder: str) -> dict[str, bytes]:
        if self.vocabulary is not None:
            return {VOCABULARY: vocabulary_file(self.vocabulary, folder)}
        if self.tokenizer in (None, CHARACTERS):
            return {}
        return tokenizer_files(
            str(self.tokenizer), self.revision, folder, templates=False, as_saved=self.tokenizer_as_saved
        )

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        kind, tokenizer = inputs.field(0).type, load_tokenizer(assets, self.special_tokens)  # type: ignore[arg-type]
        if _holds_ids(kind):
            if self.case or (self.tokenizer and not tokenizer):
                key = "case" if self.case else "tokenizer"
                raise OptionError(key, f"column `{self.column}` holds token ids already. Remove `{key}`.")
            if not _holds_ids(inputs.field(-1).type):
                raise OptionError("labels_column", f"the column holds {inputs.field(-1).type}, not lists of ids.")
            return IdsEncoder(name, inputs, self, tokenizer)
        if not (pa.types.is_string(kind) or pa.types.is_null(kind)):
            raise OptionError("column", f"column `{self.column}` holds {kind}, neither text nor lists of token ids.")
        if self.tokenizer is None:
            raise OptionError("tokenizer", "text needs a `tokenizer`: a model's name, a path, or `characters`.")
        if self.labels_column:
            raise OptionError("labels_column", f"`labels_column` is for token ids, and `{self.column}` holds text.")
        return (TextEncoder if tokenizer else CharacterEncoder)(name, inputs, self, tokenizer)


class TextEncoder(TokenEncoder):
    options: Text

    def __init__(self, name: str, inputs: pa.Schema, options: Text, tokenizer: Tokenizer | None) -> None:
        super().__init__(name, inputs, options, tokenizer, tokenizer.size if tokenizer else options.vocabulary_size)
        self.masked = options.labels_column is not None
        prefix, suffix = self.default_affixes()
        bos = [self.special_id("bos")] if options.bos else []
        self._prefix = prefix if options.bos is None else bos
        # The tokenizer's suffix ends every row, as BERT needs. EOS marks only the real end of a document.
        self._suffix = suffix if options.eos is None else []
        self._end = [self.special_id("eos")] if options.eos else []
        if options.max_length and options.max_length <= len(self._prefix) + len(self._suffix) + len(self._end):
            raise OptionError("max_length", "the special tokens leave no room for text.")

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        return (self.tokenizer.prefix, self.tokenizer.suffix) if self.tokenizer else ((), ())

    def special_id(self, key: str) -> int:
        number = self.tokenizer.special_id(f"{key}_token") if self.tokenizer else None
        if number is None:
            raise OptionError(key, f"there is no `{key}_token`. Name a `tokenizer` with one, or use `special_tokens`.")
        return number

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        ledger.reject(~validity(rows.column(0)), "missing text", f"`{self.options.column}` is null")
        documents = self.documents(rows, ledger)
        if self.options.min_length != 0:
            ledger.reject(documents.lengths == 0, "empty text", f"`{self.options.column}` has no tokens")
        for token in self._end:
            documents = self.with_end(documents, token)
        added = len(self._prefix) + len(self._suffix)
        self.apply_limits(documents.lengths + added, ledger)
        room = (self.options.max_length or 0) - added
        counts = np.ones(rows.num_rows, np.int64)
        if self.options.too_long == "truncate":
            ledger.count("truncated tokens", np.maximum(documents.lengths - room, 0))
            documents = documents.cut(documents.starts, np.minimum(documents.lengths, room))
        elif self.needs.splits_records:
            counts = np.maximum(1, -(-documents.lengths // room))
            before = ranges(np.zeros_like(counts), counts) * room
            lengths = np.minimum(np.repeat(documents.lengths, counts) - before, room)
            documents = Sequences(documents.ids, lengths, documents.trained)
        if documents.trained is not None:
            trained = np.bincount(np.repeat(np.arange(len(counts)), counts), documents.counts(documents.trained))
            ledger.reject(np.flatnonzero(trained == 0), "nothing to train on", "every label that is left is -100")
        all_rows = np.ones(len(documents.lengths), np.bool_)
        for token in reversed(self._prefix):
            documents = documents.framed(token, all_rows, front=True)
        for token in self._suffix:
            documents = documents.framed(token, all_rows, front=False)
        array = self.as_arrow(documents)
        return as_lists(array, counts) if self.needs.splits_records else array

    def with_end(self, documents: Sequences, token: int) -> Sequences:
        return documents.framed(token, np.ones(len(documents.lengths), np.bool_), front=False)

    def texts(self, rows: pa.RecordBatch, ledger: Ledger) -> list[str]:
        texts = [text or "" for text in self.python_values(rows.column(0), ledger, lambda values: values.to_pylist())]
        return list(map(getattr(str, self.options.case), texts)) if self.options.case else texts

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        assert self.tokenizer is not None
        texts = self.texts(rows, ledger)
        documents = self.tokenizer.encode(texts)
        if self.options.vocabulary is not None:
            starts, unknown_mask = documents.starts, documents.ids < 0
            ledger.reject(
                documents.counts(unknown_mask) > 0,
                "character not in the vocabulary",
                lambda row: repr(texts[row][unknown_mask[starts[row] : starts[row] + len(texts[row])].argmax()]),
            )
        unknown = self.tokenizer.special_id("unk_token")
        if unknown is not None and unknown != self.tokenizer.special_id("eos_token"):
            ledger.count("unknown tokens", documents.counts(documents.ids == unknown))
        return documents


class CharacterEncoder(TextEncoder):
    def __init__(self, name: str, inputs: pa.Schema, options: Text, tokenizer: Tokenizer | None) -> None:
        super().__init__(name, inputs, options, tokenizer)
        self.vocabularies = (
            VocabularyRule(options.column, pa.string(), ceilings=(1 << 8, 1 << 16), remedy="Give a `vocabulary`."),
        )

    def special_id(self, key: str) -> int:
        return _SPECIAL_TOKENS[f"{key}_token"][0]

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        return code_points(self.texts(rows, ledger))

    def as_arrow(self, rows: Sequences) -> pa.Array:
        present = np.zeros(rows.ids.max(initial=0) + 1, np.bool_)
        present[rows.ids] = True
        special = dict(_SPECIAL_TOKENS.values())
        points = np.flatnonzero(present).tolist()
        values = from_values([special.get(point) or chr(point) for point in points], pa.string())
        return as_lists(values.take(to_arrow(np.cumsum(present, dtype=np.int32)[rows.ids] - 1)), rows.lengths)

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        return {self.name: prepared.cast(pa.list_(pa.from_numpy_dtype(id_dtype(fitted.cardinalities[0]))))}


class IdsEncoder(TextEncoder):
    """Takes token ids from the source. A special token is added only if it is asked for and absent."""

    def default_affixes(self) -> tuple[Sequence[int], Sequence[int]]:
        return (), ()

    def with_end(self, documents: Sequences, token: int) -> Sequences:
        last = np.append(documents.ids, 0)[np.cumsum(documents.lengths) - 1]
        return documents.framed(token, (last != token) | (documents.lengths == 0), front=False)

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        documents, limit = _numbers(rows.column(0)), self.size or 1 << 32
        ids, lengths, trained = documents.ids, documents.lengths, None
        outside = documents.counts((ids < 0) | (ids >= limit)) > 0
        ledger.reject(outside, "token id out of range", f"ids must be from 0 to {limit - 1}, and not null")
        if self.options.labels_column:
            labels = _numbers(rows.column(-1))
            uneven = labels.lengths != lengths
            ledger.reject(uneven, "labels do not match", lambda row: f"{labels.lengths[row]} for {lengths[row]} ids")
            given = np.full(len(ids), UNTRAINED)
            even = np.where(uneven, 0, lengths)
            given[ranges(documents.starts, even)] = labels.ids[ranges(labels.starts, even)]
            trained = given != UNTRAINED
            differing = documents.counts(trained & (given != ids)) > 0
            ledger.reject(differing, "labels do not match", "a label is neither -100 nor the id at its place")
        documents = Sequences(ids, lengths, trained)
        if self.options.bos:
            has_bos = (np.append(ids, -1)[documents.starts] == self._prefix[0]) & (lengths > 0)
            documents = documents.cut(documents.starts + has_bos, lengths - has_bos)
        return documents


def _holds_ids(kind: pa.DataType) -> bool:
    return (pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind)) and pa.types.is_integer(kind.value_type)


def _numbers(lists: pa.Array) -> Sequences:
    """Read lists of integers, with -1 for a null item."""
    items = lists.flatten()
    lengths = to_numpy(pc.list_value_length(lists)).astype(np.int64) * validity(lists)
    return Sequences(np.where(validity(items), to_numpy(items).astype(np.int64), -1), lengths)
