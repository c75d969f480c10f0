"""Which split a row of the `train` source goes to. Stored datasets depend on this, so it must never change."""

import math
from collections.abc import Callable, Mapping
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.features.ledger import Ledger
from etl.options import OptionError
from etl.pipeline.context import SplitBoundaries
from etl.pipeline.prepare.identity import value_hashes
from etl.pipeline.prepare.time_axis import TimeAxis
from etl.rows.mapping import listed_values
from etl.shuffle.keys import draws, mix, salt
from etl.spec.split import Split
from etl.storage.arrays import to_numpy
from etl.vocabulary.table import hashes_of
from etl.vocabulary.values import canonical, canonical_text, canonical_type, composed

_GOLDEN = (5**0.5 - 1) / 2


class SplitAssigner:
    """Assigns rows to the split's `parts`. `field` looks up a column. Raises OptionError if one is unsuitable."""

    def __init__(self, split: Split, field: Callable[[str], pa.Field]) -> None:
        self.split = split
        self.bounds = np.cumsum(split.shares)[:-1]
        self.splits = np.array([split.names.index(name) for name in split.parts])
        """For each part, the index of its split."""
        for key, name in split.columns:
            kind = field(name).type
            unfit = canonical_type(kind) is None or pa.types.is_null(kind)
            if unfit or (key == "stratify" and "binary" in str(kind)):
                raise OptionError(key, f"column `{name}` holds {kind}, not values to split by.")
        if split.time is not None:
            self.axis = TimeAxis(field(split.time))
            self.gap = self.axis.length("gap", split.gap or "0")
            self.given_cutoffs = tuple(self.axis.moment("cutoffs", text) for text in (split.cutoffs or {}).values())
            if sorted(set(self.given_cutoffs)) != list(self.given_cutoffs):
                raise OptionError("cutoffs", "each must be later than the one before.")
            self.last_lengths = [self.axis.length("last", text) for text in (split.last or {}).values()]
            if not all(self.last_lengths):
                raise OptionError("last", "each length must be above 0.")
        if split.column is not None:
            listed = list((split.values or {}).values())
            try:
                self._values = composed(listed_values(field(split.column), [text for own in listed for text in own]))
            except ValueError as error:
                raise OptionError("values", f"{error}.") from None
            if len(pc.unique(self._values)) < len(self._values):
                raise OptionError("values", "a value is listed twice.")
            self._value_parts = np.array([number for number, texts in enumerate(listed) for _ in texts] + [-1])

    def groups(self, columns: Mapping[str, pa.Array], *, composes: bool) -> np.ndarray:
        """A hash of each row's values of `by`. `composes` normalises accents first, which format 1 did not do."""
        names = sorted(self.split.groups)
        if len(names) > 1:
            return np.sum([mix(value_hashes(columns[name]) ^ salt(name, 0)) for name in names], axis=0)
        values = columns[names[0]]
        return value_hashes(values) if composes else hashes_of(canonical_text(values))

    def at_random(
        self,
        hashes: np.ndarray,
        numbers: np.ndarray | None,
        columns: Mapping[str, pa.Array],
        seed: int,
        boundaries: SplitBoundaries,
    ) -> np.ndarray:
        """Each row's part. Rows with one hash and successive `numbers` spread over the parts as evenly as can be."""
        drawn = split_draws(hashes, seed)
        if numbers is not None:
            drawn = (drawn + numbers * _GOLDEN) % 1
        if not boundaries.strata or self.split.stratify is None:
            return self.bounds.searchsorted(drawn, "right")
        names, places = strata_of(columns[self.split.stratify])
        bounds = np.array([boundaries.strata.get(name, self.bounds) for name in names])
        return (drawn[:, None] >= bounds.reshape(len(names), len(self.bounds))[places]).sum(axis=1)

    def by_value(self, values: pa.Array, ledger: Ledger, training: np.ndarray) -> np.ndarray:
        """Each row's part. `training` rows that fit none are dropped in `ledger`."""
        found = self._value_parts[to_numpy(pc.index_in(composed(canonical(values)), self._values).fill_null(-1))]
        ledger.filter(training & (found < 0), f"`{self.split.column}` is in no split")
        return np.maximum(found, 0)

    def by_time(
        self, values: pa.Array, boundaries: SplitBoundaries, ledger: Ledger, training: np.ndarray
    ) -> np.ndarray:
        """Each row's part. `training` rows that fit none are dropped in `ledger`."""
        split, times, cutoffs = self.split, self.axis.values(values), np.array(boundaries.times)
        ledger.reject(training & np.isnan(times), "missing time", self.axis.lacking)
        found = cutoffs.searchsorted(times, "right")
        if split.cutoffs and pa.types.is_integer(values.type):
            # As floats, integers above 2**53 would equal a cut-off that they only come near.
            found = np.sum([to_numpy(values) >= math.ceil(Decimal(text)) for text in split.cutoffs.values()], axis=0)
        for number, name in enumerate(split.names[1:] if self.gap else ()):
            in_gap = (found == number) & (times >= cutoffs[number] - self.gap)
            ledger.filter(training & in_gap, f"in the gap before {name}")
        return found


def split_draws(hashes: np.ndarray, seed: int) -> np.ndarray:
    return draws(hashes, salt("split", seed))


def strata_of(values: pa.Array) -> tuple[list[str], np.ndarray]:
    """The names of the distinct values, and each row's place among them. Missing is a value too."""
    encoded = pc.dictionary_encode(canonical_text(values), null_encoding="encode")
    names = ["missing" if text is None else f"={text}" for text in encoded.dictionary.to_pylist()]
    return names, to_numpy(encoded.indices)
