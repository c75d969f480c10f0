"""`text` with `words` and `tags`: the tokens of a list of words, and a label on each word's first token."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import to_json

from etl.errors import InputError, suggest
from etl.features.base import Fitted
from etl.features.ledger import Ledger
from etl.features.lists import is_list, items_of
from etl.features.protocols import Coerces
from etl.features.tokens.documents import TextEncoder
from etl.options import OptionError
from etl.parsing.literals import MalformedList, read_list
from etl.parsing.typed import is_number
from etl.storage.arrays import as_lists, to_arrow, to_numpy, validity
from etl.storage.columns import UNTRAINED, Column
from etl.text.sequences import Sequences
from etl.text.tokenizer import Tokenizer
from etl.vocabulary.rule import REFUSED, VocabularyRule
from etl.vocabulary.values import canonical_text

if TYPE_CHECKING:
    from etl.features.tokens.text import Text

_INTEGER = r"^-?[0-9]{1,9}$"
# A sentence such as `[ Applause ]` is no printed list.
_LIST_START = re.compile(r"""\s*(array\()?\[(?!\s+[^\s\d'"-])""")


class WordEncoder(TextEncoder, Coerces):
    tokenizer: Tokenizer
    needs = replace(TextEncoder.needs, nested=True)

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        super().__init__(name, inputs, options, tokenizer)
        for key, field in zip(("words", "tags"), inputs, strict=False):
            item = field.type.value_type if is_list(field.type) else field.type
            if not (item in (pa.string(), pa.null()) or (key == "tags" and is_list(field.type) and is_number(item))):
                raise OptionError(key, f"column `{field.name}` holds {field.type}, not lists of {key}.")
        # Every word has its place, even one that spells a special token.
        self._adds_once = False
        # A byte-level tokenizer, such as RoBERTa's, knows a word by the space before it.
        self._space = "" if np.array_equal(tokenizer.encode(["a", "a"]).ids, tokenizer.encode(["a a"]).ids) else " "

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        documents, _, _ = self.tokenized(rows, ledger)
        self.count_unknown(documents, ledger)
        return documents

    def tokenized(self, rows: pa.RecordBatch, ledger: Ledger) -> tuple[Sequences, np.ndarray, np.ndarray]:
        """Each row's tokens, the number of its words, and the number of each word's tokens."""
        self.reject_missing(rows, 0, ledger)
        words, counts = self.items(rows, 0, ledger)
        distinct = pc.dictionary_encode(words, null_encoding="encode")
        unreadable = Ledger(len(distinct.dictionary))
        texts = self.strings(distinct.dictionary, unreadable)
        if self.options.split_special_tokens:
            texts = [self.tokenizer.escape(text)[0] for text in texts]
        known = self.tokenizer.encode([self._space + text.removeprefix(self._space) if text else "" for text in texts])
        picks = to_numpy(distinct.indices)
        by_row, tokens = Sequences(picks, counts), known.cut(known.starts[picks], known.lengths[picks])
        name = self.options.words
        ledger.reject(by_row.counts(~unreadable.kept[picks]) > 0, "not UTF-8", f"a word of `{name}`")
        ledger.reject(by_row.counts(~validity(words)) > 0, "missing word", f"`{name}` holds a null")
        self.count(ledger, "words without tokens", by_row.counts(tokens.lengths == 0))
        lengths = np.diff(np.append(0, np.cumsum(tokens.lengths))[np.append(0, np.cumsum(counts))])
        documents = Sequences(tokens.ids, lengths)
        ledger.reject(documents.counts(tokens.ids < 0) > 0, "character not in the vocabulary", f"in `{name}`")
        self.reject_empty(lengths, str(name), ledger)
        return documents, counts, tokens.lengths

    def items(self, rows: pa.RecordBatch, column: int, ledger: Ledger) -> tuple[pa.Array, np.ndarray]:
        """A column's items as text, and how many each row has. Text is a printed list, or is cut at white space."""
        values = rows.column(column)
        if pa.types.is_string(values.type):
            lists: list[Any] = []
            for row, text in enumerate(self.python_values(values, ledger, lambda values: values.to_pylist())):
                try:
                    lists.append(_listed(text or ""))
                except MalformedList as error:
                    ledger.reject(
                        np.array([row]), "malformed list", f"the list in `{rows.schema.names[column]}` {error}"
                    )
                    lists.append([])
            values = pa.array(lists, pa.list_(pa.string()))
        items, counts = items_of(values)
        return canonical_text(items), counts

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array:
        as_json = partial(to_json, fallback=lambda value: value.tolist())
        return pa.array([v if v is None or isinstance(v, str) else as_json(v).decode() for v in values], pa.string())

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        return values if is_list(values.type) else values.cast(pa.string())


class TagEncoder(WordEncoder):
    """Gives the labels for the tokens of a `WordEncoder` with the same options."""

    def __init__(self, name: str, inputs: pa.Schema, options: "Text", tokenizer: Tokenizer) -> None:
        super().__init__(name, inputs, options, tokenizer)
        kind, self._names = inputs.field(1).type, list(options.tag_names or ())
        self.size = len(self._names) or None
        if not (self._names or (is_list(kind) and is_number(kind.value_type))):
            rule = VocabularyRule(
                str(options.tags),
                pa.string(),
                first_id=0,
                missing_id=UNTRAINED,
                unknown_id=REFUSED,
                order="value",
                refusal="unseen tag",
                remedy="`tags` must name the column of tags, not of words.",
            )
            self.vocabularies = (rule,)

    def prepare(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        # While the rows are cut and framed, a word's first token is -1 less the word's number, and the others are 0.
        framed = super().prepare(rows, ledger)
        marks = Sequences(to_numpy(framed.flatten()), self.lengths(framed))
        tags = self._tags(rows, ledger)
        labels = tags.take(pa.array(-1 - marks.ids, mask=(marks.ids >= 0) | (-marks.ids > len(tags))))
        if not self.vocabularies:
            labels = labels.fill_null(UNTRAINED)
        trained = marks.counts(validity(labels) if self.vocabularies else to_numpy(labels) != UNTRAINED)
        if self.options.min_length != 0:
            ledger.reject(trained == 0, "nothing to train on", "every tag that is left is -100")
        ledger.count("tagged words", trained)
        return as_lists(labels, marks.lengths)

    def documents(self, rows: pa.RecordBatch, ledger: Ledger) -> Sequences:
        documents, words, sizes = self.tokenized(rows, ledger)
        _, tags = self.items(rows, 1, ledger)
        ledger.reject(~validity(rows.column(1)), "missing tag", f"`{self.options.tags}` is null")
        ledger.reject(words != tags, "tags do not match", lambda row: f"{tags[row]} tags for {words[row]} words")
        numbers = np.arange(len(sizes)) + np.repeat((np.cumsum(tags) - tags) - (np.cumsum(words) - words), words)
        marks = np.zeros(len(documents.ids), np.int64)
        marks[(np.cumsum(sizes) - sizes)[sizes > 0]] = -1 - numbers[sizes > 0]
        return Sequences(marks, documents.lengths)

    def as_arrow(self, rows: Sequences) -> pa.Array:
        return as_lists(to_arrow(rows.ids), rows.lengths)

    def count(self, ledger: Ledger, name: str, amounts: np.ndarray) -> None:
        """The feature of the words has counted their tokens."""

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return Column(name=self.name, feature=self.name, layout="ragged", dtype="int64", pad=UNTRAINED, keys={})

    def given_vocabulary(self) -> list[Any] | None:
        return self._names or None

    def decode(self, ids: list[int], vocabulary: Sequence[Any] | None) -> str:
        names = vocabulary or self._names
        if names and max(ids, default=0) >= len(names):
            raise InputError(f"Feature `{self.name}` has {len(names)} tags, and {max(ids)} is outside that range.")
        return " ".join(names[number] if names else str(number) for number in ids)

    def _tags(self, rows: pa.RecordBatch, ledger: Ledger) -> pa.Array:
        """The tags of all rows: as text if their vocabulary is fitted, or else as ids."""
        tags, counts = self.items(rows, 1, ledger)
        by_row = Sequences(np.arange(len(tags)), counts)
        starts = by_row.starts

        def reject(bad: np.ndarray, reason: str, detail: Callable[[str], str]) -> None:
            def first(row: int) -> str:
                found = tags.cast(pa.binary())[starts[row] + bad[starts[row] :].argmax()].as_py() or b""
                return detail(found.decode(errors="replace"))

            ledger.reject(by_row.counts(bad) > 0, reason, first)

        reject(~validity(tags), "missing tag", lambda _: f"`{self.options.tags}` holds a null")
        integers = pc.match_substring_regex(tags, _INTEGER).fill_null(False)
        if self.vocabularies:
            reject(to_numpy(integers), "tag is a number in text", lambda tag: f"say what {tag} is with `tag_names`")
            return tags
        numbers = to_numpy(pc.if_else(integers, tags, "-1").cast(pa.int32()))
        named = to_numpy(pc.index_in(tags, pa.array(self._names, pa.string())).fill_null(-1))
        ids = np.where(named >= 0, named, numbers)
        unknown = ((ids < 0) & (ids != UNTRAINED)) | (ids >= (self.size or 1 << 31))

        def why(tag: str) -> str:
            if self._names:
                return f"`{tag}` is not among the {self.size} `tag_names`. {suggest(tag, self._names)}"
            return f"`{tag}` is neither a whole number from 0 nor -100"

        reject(unknown, "unknown tag", why)
        return to_arrow(ids.astype(np.int32))


def _listed(text: str) -> list[str | None]:
    found = read_list(text, " " if "," not in text else ",") if _LIST_START.match(text) else None
    return list(text.split()) if found is None else found
