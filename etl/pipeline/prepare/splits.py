"""Which split a row of the `train` source goes to. Stored datasets depend on this, so it must never change."""

import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.ledger import Ledger
from etl.options import OptionError, parse_duration
from etl.parsing.floats import nearest, widen_floats
from etl.parsing.times import NO_TIME, read_times
from etl.parsing.typed import is_number, is_time, only_reading, read_as
from etl.pipeline.context import SplitBoundaries
from etl.rows.mapping import listed_values
from etl.shuffle.keys import draws, salt
from etl.spec.split import Split
from etl.storage.arrays import to_numpy, validity
from etl.vocabulary.table import hashes_of
from etl.vocabulary.values import canonical, canonical_text, canonical_type


class SplitAssigner:
    """Assigns rows to splits. `field` is the column to split by, if any. Raises OptionError if it is unsuitable."""

    def __init__(self, split: Split, field: pa.Field | None) -> None:
        self.split, self._field = split, field
        self.bounds = np.cumsum(list((split.fractions or {}).values()))[:-1]
        if field is None or split.key is None:
            return
        kind = field.type
        timed = is_time(kind) or is_number(kind) or kind == pa.string()
        unfit = canonical_type(kind) is None or pa.types.is_null(kind) or (split.time and not timed)
        if unfit or (split.stratify and "binary" in str(kind)):
            raise OptionError(split.key, f"column `{field.name}` holds {kind}, not values to split by.")
        self._gap = self._parsed("gap", split.gap or "0")
        self.given_cutoffs = tuple(self._parsed("cutoffs", text) for text in (split.cutoffs or {}).values())
        if sorted(set(self.given_cutoffs)) != list(self.given_cutoffs):
            raise OptionError("cutoffs", "each must be later than the one before.")
        listed = list((split.values or {}).values())
        try:
            self._values = listed_values(field, [text for texts in listed for text in texts])
        except ValueError as error:
            raise OptionError("values", f"{error}.") from None
        if len(pc.unique(self._values)) < len(self._values):
            raise OptionError("values", "a value is listed twice.")
        self._value_splits = np.array([number for number, texts in enumerate(listed) for _ in texts] + [-1])

    def assign(
        self,
        values: pa.Array | None,
        keys: np.ndarray,
        seed: int,
        boundaries: SplitBoundaries,
        ledger: Ledger,
        training: np.ndarray,
    ) -> np.ndarray:
        """Each row's index in the split's names. `training` rows that fit no split are dropped in `ledger`."""
        split = self.split
        if values is None or split.by is not None:
            hashes = keys if values is None else hashes_of(canonical_text(values))
            return self.bounds.searchsorted(split_draws(hashes, seed), "right")
        if split.stratify is not None:
            names, places = strata_of(values)
            bounds = np.array([boundaries.strata.get(name, self.bounds) for name in names])
            bounds = bounds.reshape(len(names), len(self.bounds))
            return (split_draws(keys, seed)[:, None] >= bounds[places]).sum(axis=1)
        if split.column is not None:
            found = self._value_splits[to_numpy(pc.index_in(canonical(values), self._values).fill_null(-1))]
            ledger.filter(training & (found < 0), f"`{split.column}` is in no split")
            return np.maximum(found, 0)
        times, cutoffs = self.times(values), np.array([*boundaries.times, math.inf])
        detail = f"`{split.time}` has no value, or none that is plainly a time"
        ledger.reject(training & np.isnan(times), "missing time", detail)
        found = cutoffs[:-1].searchsorted(times, "right")
        if split.cutoffs and pa.types.is_integer(values.type):
            # As floats, integers above 2**53 would equal a cut-off that they only come near.
            found = np.sum([to_numpy(values) >= math.ceil(Decimal(text)) for text in split.cutoffs.values()], axis=0)
        for number, name in enumerate(split.names[1:] if self._gap else ()):
            in_gap = (found == number) & (times >= cutoffs[number] - self._gap)
            ledger.filter(training & in_gap, f"in the gap before {name}")
        return found

    def times(self, values: pa.Array) -> np.ndarray:
        """Numbers as they are, and times as microseconds since 1970. NaN for a missing one."""
        kind = values.type
        if kind == pa.string():
            micros = only_reading(*read_times(pc.utf8_trim_whitespace(values))[:2])
            return np.where(micros == NO_TIME, np.nan, micros)
        if is_time(kind):
            values = values.cast(pa.timestamp("us", getattr(kind, "tz", None)), safe=False).view(pa.int64())
        elif pa.types.is_decimal(kind):
            values = widen_floats(values)
        numbers = to_numpy(values.cast(pa.float64(), safe=False))
        return np.where(validity(values) & np.isfinite(numbers), numbers, np.nan)

    def _parsed(self, key: str, text: str) -> float:
        assert self._field is not None
        kind = self._field.type
        try:
            if is_number(kind):
                value = float(text) if key == "gap" else nearest(float(text), kind)
            elif key == "gap":
                value = parse_duration(text) * 1e6
            else:
                texts = pa.array([text])
                exact = pa.timestamp("us", getattr(kind, "tz", None))
                value = float(self.times(texts if kind == pa.string() else read_as(texts, exact))[0])
        except ValueError as error:
            if key == "gap" and not is_number(kind):
                raise OptionError(key, f"{error}.") from None
            value = math.nan
        if not math.isfinite(value) or (key == "gap" and value < 0):
            wanted = "a number" if is_number(kind) else "a time such as 2024-06-01 or 2024-06-01 18:30"
            raise OptionError(key, f"column `{self._field.name}` holds {kind}, so `{text}` must be {wanted}.")
        return value


def split_draws(hashes: np.ndarray, seed: int) -> np.ndarray:
    return draws(hashes, salt("split", seed))


def strata_of(values: pa.Array) -> tuple[list[str], np.ndarray]:
    """The names of the distinct values, and each row's place among them. Missing is a value too."""
    encoded = pc.dictionary_encode(canonical_text(values), null_encoding="encode")
    names = ["missing" if text is None else f"={text}" for text in encoded.dictionary.to_pylist()]
    return names, to_numpy(encoded.indices)
