"""Stretches of noise from a built dataset, of which a bounded part is held in memory."""

import os
from contextlib import closing
from typing import NamedTuple

import numpy as np

from etl.audio.effects import resampled
from etl.dataset import Dataset
from etl.errors import InputError
from etl.reader.tokens import items_key
from etl.storage.inventory import all_shards

_SPLIT = "train"
# A dataset that is too large to hold is read a part at a time, each for this many steps.
STEPS_A_PART = 1000


class Recordings(NamedTuple):
    clips: list[np.ndarray]
    ends: np.ndarray

    def stretch(self, length: int, random: np.random.Generator) -> np.ndarray:
        """Every sample is as likely a start as any other. A recording that ends too soon starts over."""
        start = random.integers(self.ends[-1])
        number = int(self.ends.searchsorted(start, "right"))
        clip = self.clips[number]
        first = start - self.ends[number] + len(clip)
        return np.concatenate(
            [clip[first : first + length], np.resize(clip[:length], max(0, first + length - len(clip)))]
        )


class Noise:
    def __init__(self, source: str | os.PathLike[str] | Dataset, held_s: float) -> None:
        self._data = data = source if isinstance(source, Dataset) else Dataset(source)
        columns = [column for column in data.manifest.columns if column.rate and not column.shape]
        shards = [shard for shard in all_shards(data.store, data.manifest) if shard.split == _SPLIT]
        if not columns or not shards:
            raise InputError(
                f"{data.store}: `noise` needs clips in the split `{_SPLIT}`, from an `audio` feature without `log_mel`."
            )
        self._column, self._rate = columns[0], columns[0].rate or 1
        self._most = held_s * self._rate
        self._fits = sum(shard.lengths[self._column.name].total for shard in shards) <= self._most
        self._held: tuple[tuple[float, int | None], Recordings] | None = None

    def recordings(self, rate: float, origin: tuple[int, ...], step: int) -> Recordings:
        """What to draw from at a step. It depends on the arguments alone, so that a resumed run gets the same."""
        part = np.random.default_rng([*origin, step // STEPS_A_PART])
        key = rate, None if self._fits else int(part.integers(1 << 62))
        if (held := self._held) is None or held[0] != key:
            # Dropped first, so that two parts are never held at once.
            self._held = held = None
            self._held = held = key, self._read(*key)
        return held[1]

    def _read(self, rate: float, seed: int | None) -> Recordings:
        order = {"shuffle": seed is not None, "seed": seed or 0, "rank": 0, "world_size": 1, "weights": False}
        batches = self._data.batches(_SPLIT, batch_size=1, columns=[self._column.name], **order)
        clips, room = [], max(1, int(self._most))
        with closing(iter(batches)) as reading:  # type: ignore[type-var]
            for batch in reading:
                clip = batch[items_key(self._column)][0]
                clips.append(resampled(clip, self._rate, rate))
                if (room := room - len(clip)) <= 0:
                    break
        return Recordings(clips, np.cumsum([len(clip) for clip in clips]))
