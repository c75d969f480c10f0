"""Put a unit's training rows in folds, and stage the target's sums for each value, sorted by key."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from etl.features.folds import OutOfFoldEncoder, added_up, sums_type
from etl.pipeline.context import BuildContext
from etl.shuffle.keys import draws, salt
from etl.storage.records import FileRef, put

# By feature: staged files of `sums_type` entries.
SumFiles = dict[str, list[FileRef]]

# Floating-point sums depend on where files are cut, so this does not depend on the memory.
_ENTRIES = 1 << 16


def folds_of(identities: np.ndarray, folds: int) -> np.ndarray:
    """The fold of each row identity, independent of its split. Stored datasets depend on it, so it must not change."""
    return (draws(identities, salt("fold", 0)) * folds).astype(np.int64)


class TargetSums:
    def __init__(self, context: BuildContext) -> None:
        self._staging = context.staging
        self._encoders = [encoder for encoder in context.encoders if isinstance(encoder, OutOfFoldEncoder)]
        self._held = {encoder.name: np.zeros(0, sums_type(encoder.folds)) for encoder in self._encoders}
        self._files: SumFiles = {encoder.name: [] for encoder in self._encoders}

    def __bool__(self) -> bool:
        """Whether any feature needs the sums."""
        return bool(self._encoders)

    def add(
        self, prepared: Mapping[str, pa.Array], identities: np.ndarray, training: np.ndarray
    ) -> dict[str, pa.Array]:
        """Add the training rows to the sums, and return `prepared` with their folds."""
        arrays = dict(prepared)
        for encoder in self._encoders:
            name, step = encoder.name, max(1, _ENTRIES // len(encoder.inputs))
            folds = np.where(training, folds_of(identities, encoder.folds), encoder.folds)
            arrays[name] = encoder.with_folds(arrays[name], folds)
            for start in range(0, len(training), step):
                self._held[name] = added_up([self._held[name], encoder.sums(arrays[name].slice(start, step))])
                if len(self._held[name]) >= _ENTRIES:
                    self._flush(name)
        return arrays

    def close(self) -> SumFiles:
        for name in self._held:
            self._flush(name)
        return self._files

    def _flush(self, name: str) -> None:
        if len(held := self._held[name]):
            self._files[name].append(put(self._staging, "counts/sums", "", held.tobytes(), durable=False))
            self._held[name] = np.zeros(0, held.dtype)


def joined(parts: list[SumFiles]) -> SumFiles:
    return {name: [ref for part in parts for ref in part[name]] for first in parts[:1] for name in first}
