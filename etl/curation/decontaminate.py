"""Apply the spec's `decontaminate` to a chunk of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from etl.curation.ngrams import NO_MATCH, Lengths, NgramIndex
from etl.curation.words import as_text, word_hashes
from etl.features.ledger import Ledger
from etl.rows.transforms import Columns
from etl.storage.arrays import from_values, to_arrow, to_numpy
from etl.storage.records import FileRef, get, table_from_bytes
from etl.storage.store import Store

# A worker keeps the index of its last build, by checksum.
_loaded: dict[str, NgramIndex] = {}


@dataclass(frozen=True)
class DecontaminateStep:
    columns: tuple[str, ...]
    lengths: Lengths
    names: tuple[str, ...] = ()
    """The benchmarks' names, by number."""
    index: tuple[Store, FileRef] | None = None
    """Where the index of n-grams is. None until the build has staged it."""

    def __call__(self, columns: Columns, ledger: Ledger) -> Columns:
        if not len(rows := np.flatnonzero(ledger.kept)):
            return columns
        index, found = self._index(), np.full(len(rows), NO_MATCH)
        for values in (columns[name] for name in self.columns):
            texts = _without_json(as_text(values if len(rows) == len(values) else values.take(to_arrow(rows))))
            found = np.minimum(found, index.search(word_hashes(texts), self.lengths))
        for number in np.unique(found[found != NO_MATCH]).tolist():
            ledger.filter(rows[found == number], f"decontaminate: {self.names[number]}")
        return columns

    def _index(self) -> NgramIndex:
        assert self.index is not None
        store, ref = self.index
        if (index := _loaded.get(ref.checksum)) is None:
            release_index()
            index = _loaded[ref.checksum] = NgramIndex(table_from_bytes(get(store, ref)).to_batches()[0])
        return index


def release_index() -> None:
    _loaded.clear()


def texts_in(value: Any) -> Iterator[str]:
    """The texts in a Python value, or in JSON text, which is how files of JSON or CSV give a conversation."""
    yield from _strings(_parsed(value) if isinstance(value, str) and value.startswith(("[", "{")) else value)


def _parsed(text: Any) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return text


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([value[key] for key in sorted(value) if key not in ("role", "from")])
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner)


def _without_json(texts: pa.Array) -> pa.Array:
    """Replace JSON by the texts in it. Escapes and keys would otherwise change the words and come between them."""
    raw = texts.cast(pa.binary())
    is_json = pc.or_(pc.starts_with(raw, "["), pc.starts_with(raw, "{")).fill_null(False)
    if not to_numpy(is_json).any():
        return texts
    plain = ["\n".join(texts_in(text.decode(errors="replace"))) for text in raw.filter(is_json).to_pylist()]
    return pc.replace_with_mask(texts, is_json, from_values(plain, pa.string()))
