"""Lines without quotes, cut into cells by compiled loops. A column is read only when it is asked for."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.sources.csv import kernels
from etl.storage.arrays import pooled


class _Measured(NamedTuple):
    indexes: np.ndarray
    offsets: np.ndarray
    present: np.ndarray
    matches: np.ndarray


class UnquotedColumns(Sequence[pa.Array]):
    """The columns at `indexes`, as text. `trimmed` is given one whose cells may have spaces around them."""

    def __init__(
        self,
        data: bytes,
        delimiter: str,
        width: int,
        indexes: Sequence[int],
        trimmed: Callable[[pa.Array, int], pa.Array],
    ) -> None:
        self._width, self._indexes, self._trimmed = width, indexes, trimmed
        end = 1 + len(data) - data.endswith(b"\n")
        self._text = text = pooled((end + 1 + kernels.PADDING,), np.uint8)
        text[1 : len(data) + 1], text[0], text[end], text[end + 1 :] = np.frombuffer(data, np.uint8), 10, 10, 0
        # Every byte may be a delimiter. Only the pages that are written take memory.
        marks = pooled((len(text),), np.int32)
        self.rows = kernels.find_marks(text, ord(delimiter), width, marks)
        """0 if some line is not a row of `width` cells, or may be blank."""
        self._marks = marks[: self.rows * width + 1]

    def __len__(self) -> int:
        return len(self._indexes)

    def __getitem__(self, number: int) -> pa.Array:  # type: ignore[override]
        return self._column(self._indexes[number])

    def holds(self, index: int, word: str) -> bool:
        """Whether a cell of the file's column at `index` is this word, but for spaces around it."""
        if word and not self._measured(np.array([index]), (word,)).matches.any():
            return False
        return pc.equal(pc.utf8_trim_whitespace(self._column(index)).fill_null(""), word).true_count > 0

    def ordinary(self, numbers: Sequence[int], missing: tuple[str, ...]) -> set[int]:
        """Those of these columns in which no cell could need trimming, or be a word for a missing value."""
        return set(compress(numbers, self._measured(self._in_file(numbers), missing).matches == 0))

    def texts(self, numbers: Sequence[int], missing: tuple[str, ...]) -> dict[int, pa.Array]:
        """Those of these columns that are `ordinary`."""
        measured = self._measured(self._in_file(numbers), missing)
        return dict(compress(zip(numbers, self._copied(measured), strict=True), measured.matches == 0))

    def integers(self, numbers: Sequence[int], missing: tuple[str, ...]) -> dict[int, pa.Array]:
        """As int64, those of these columns whose cells are empty, or short integers that do not stand for a gap."""
        numbers = sorted(self.ordinary(numbers, missing)) if _has_integer(missing) else numbers
        shape, failed = (len(numbers), self.rows), np.zeros(len(numbers), np.bool_)
        values, present = pooled(shape, np.int64), pooled(shape, np.bool_)
        indexes, room = self._in_file(numbers), np.empty((3, kernels.TILE_ROWS), np.uint64)
        kernels.read_integers(self._text, self._marks, self._width, indexes, values, present, failed, room)
        return dict(compress(zip(numbers, _arrays(pa.int64(), present, values), strict=True), ~failed))

    def _in_file(self, numbers: Sequence[int]) -> np.ndarray:
        return np.array([self._indexes[number] for number in numbers], np.int64)

    def _column(self, index: int) -> pa.Array:
        [cells] = self._copied(measured := self._measured(np.array([index]), ()))
        return self._trimmed(cells, index) if measured.matches.any() else cells

    def _measured(self, indexes: np.ndarray, words: tuple[str, ...]) -> _Measured:
        offsets, present = pooled((len(indexes), self.rows + 1), np.int32), pooled((len(indexes), self.rows), np.bool_)
        offsets[:, 0], matches = 0, np.zeros(len(indexes), np.uint64)
        kernels.measure_texts(self._text, self._marks, self._width, indexes, _tables(words), offsets, present, matches)
        return _Measured(indexes, offsets, present, matches)

    def _copied(self, measured: _Measured) -> list[pa.Array]:
        places = np.append(0, np.cumsum(measured.offsets[:, -1] + kernels.SLACK))
        data = pooled((int(places[-1]),), np.uint8)
        kernels.copy_texts(self._text, self._marks, self._width, measured.indexes, places.copy(), data)
        parts = [data[start:end] for start, end in pairwise(places.tolist())]
        return _arrays(pa.string(), measured.present, measured.offsets, parts)


def _arrays(kind: pa.DataType, present: np.ndarray, *buffers: Iterable[np.ndarray]) -> list[pa.Array]:
    columns = zip(np.packbits(present, axis=1, bitorder="little"), *buffers, strict=True)
    return [pa.Array.from_buffers(kind, present.shape[1], list(map(pa.py_buffer, column))) for column in columns]


@lru_cache(16)
def _tables(words: tuple[str, ...]) -> np.ndarray:
    """For `measure_texts`, to match each of the words, and any cell that may begin or end with a space."""
    tables = np.ones((2, 256), np.uint64)
    tables[:, ord("!") : ord("~") + 1] = 0
    for word in filter(None, map(str.encode, words)):
        tables[[0, 1], [word[0], word[-1]]] |= np.uint64(1 << min(len(word), 63))
    return tables


@lru_cache(16)
def _has_integer(words: tuple[str, ...]) -> bool:
    return any(re.fullmatch(r"-?\d+", word) for word in words)
