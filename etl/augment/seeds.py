"""Generators that a batch's place in training seeds, so that a resumed run draws what the first would have."""

import numpy as np

from etl.reader.batch import Batch


def origin(batch: Batch, effect: int) -> tuple[int, ...]:
    # A generator takes no negative number, and reads a large one as several.
    return *divmod(batch.seed % (1 << 64), 1 << 32), effect, batch.epoch, batch.rank


def generator(batch: Batch, effect: int) -> np.random.Generator:
    return np.random.default_rng([*origin(batch, effect), batch.step])
