"""`Augment`: changes each clip of a batch, by a generator that the batch's place in training seeds."""

import os
from functools import cache
from typing import Any

import numpy as np

from etl.audio import effects
from etl.audio.mel import WHISPER_FRAMES, WHISPER_RATE, WHISPER_SECONDS, Mel
from etl.audio.normalize import normalized
from etl.augment.noise import Noise
from etl.augment.options import AugmentOptions
from etl.augment.seeds import generator, origin
from etl.dataset import Dataset
from etl.errors import InputError, suggest
from etl.features.audio.options import LogMel
from etl.options import OptionError
from etl.reader.batch import Batch
from etl.reader.collate import padded
from etl.reader.tokens import derived_keys, items_key
from etl.spec.problems import Problems
from etl.storage.columns import Column

_WHISPER_CODEC, _WHISPER_SAMPLES = "hold_last", WHISPER_RATE * WHISPER_SECONDS
# Each effect has a generator of its own, so that turning one on leaves the others as they were.
_SPEED, _NOISE, _GAIN, _MASKS, _NOISE_PART = range(5)


class Augment:
    """A `transform` that applies, in this order: `speeds`, `noise`, `gain_db`, `log_mel` and `spec_augment`.

    `noise` is a dataset of clips. The other options are those of `AugmentOptions`. A batch's lengths and attention
    mask follow its clips. The result depends only on the loader's seed, the epoch, the step and the rank.
    """

    def __init__(self, *, noise: str | os.PathLike[str] | Dataset | None = None, **options: Any) -> None:
        problems = Problems("Augment", {})
        checked = problems.validate(AugmentOptions, options)
        problems.check()
        assert checked is not None
        self.options = checked
        if noise is None and (unused := [key for key in options if key.startswith(("noise_", "snr_"))]):
            raise InputError(f"Augment: `{unused[0]}` needs `noise`, a dataset of clips.")
        self._noise = None if noise is None else Noise(noise, checked.noise_seconds)
        wanted = {
            "speeds": checked.speeds,
            "noise": self._noise,
            "gain_db": checked.gain_db,
            "log_mel": checked.log_mel,
        }
        self._on_samples = [name for name, given in wanted.items() if given]
        if not self._on_samples and not checked.spec_augment:
            raise InputError("Augment: name an effect: `speeds`, `noise`, `gain_db` or `spec_augment`.")

    def __call__(self, batch: Batch) -> Batch:
        column = self._column_of(batch)
        key, keys = items_key(column), derived_keys(column)
        values = np.asarray(batch[key])
        if column.codec == _WHISPER_CODEC:
            values, lengths = values.copy(), _heard_frames(values)
        else:
            lengths = np.asarray(batch[keys["length"]] if "length" in keys else batch[keys["attention_mask"]].sum(1))
            values = values.copy() if column.shape else values
        whisper = column.codec == _WHISPER_CODEC or bool(self.options.log_mel and self.options.log_mel.preset)
        if self._on_samples:
            values, lengths = self._changed_samples(batch, column, values, lengths, whisper)
        if masks := self.options.spec_augment:
            random = generator(batch, _MASKS)
            for row, length in zip(values.swapaxes(1, 2) if whisper else values, lengths.tolist(), strict=True):
                mean = float(row[:length].mean()) if length else 0
                effects.mask_rows(row[:length].T, masks.frequency_masks, masks.frequency_bins, mean, random)
                effects.mask_rows(row[:length], masks.time_masks, int(masks.time_share * length), mean, random)
        entries = {key: values}
        if not whisper:
            found = {"length": lengths, "attention_mask": np.arange(values.shape[1]) < lengths[:, None]}
            entries |= {name: found[kind] for kind, name in keys.items()}
        kept = {name: entry for name, entry in batch.items() if name not in keys.values() or name in entries}
        return batch.holding(kept | {name: _like(batch[name], entry) for name, entry in entries.items()})

    def _column_of(self, batch: Batch) -> Column:
        options = self.options
        if not isinstance(batch, Batch) or not batch.columns:
            raise InputError("Augment takes a batch as a loader made it. Call it first in your `transform`.")
        found = {column.name: column for column in batch.columns if column.rate or column.codec == _WHISPER_CODEC}
        if not found:
            raise InputError("Augment: the batch has no `audio` feature.")
        if (name := options.column or next(iter(found))) not in found:
            raise InputError(f"Augment: the batch has no audio feature `{name}`. {suggest(name, found)}")
        if options.column is None and len(found) > 1:
            raise InputError(f"Augment: the batch has the audio features {', '.join(found)}. Name one with `column`.")
        column = found[name]
        if column.shape and self._on_samples:
            raise InputError(
                f"Augment: `{self._on_samples[0]}` needs samples, and `{name}` holds log-mel frames. "
                "Build it without `log_mel`, and give that option to Augment."
            )
        if not column.shape and options.spec_augment and not options.log_mel:
            raise InputError(f"Augment: `spec_augment` needs frames, and `{name}` holds samples. Add `log_mel=True`.")
        if _is_normalized(column) and options.gain_db:
            raise InputError(f"Augment: `{name}` is normalized, which undoes any gain. Leave `gain_db` out.")
        return column

    def _changed_samples(
        self, batch: Batch, column: Column, values: np.ndarray, lengths: np.ndarray, whisper: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        options, rate = self.options, column.rate or 1
        mel = _mel(options.log_mel, round(rate)) if options.log_mel else None
        if whisper and lengths.max() > _WHISPER_SAMPLES:
            raise InputError(
                f"Augment: Whisper takes {WHISPER_SECONDS} s at most, and a clip lasts {lengths.max() / rate:.1f} s. "
                f"Build `{column.name}` with `max_duration_s: {WHISPER_SECONDS}`."
            )
        clips = [row[:length] for row, length in zip(values, lengths.tolist(), strict=True)]
        if options.speeds:
            room = _WHISPER_SAMPLES if whisper else values.shape[1] if batch.fixed_shape else np.inf
            draws = generator(batch, _SPEED).random(len(clips))
            clips = [_at_a_speed(clip, options.speeds, draw, room) for clip, draw in zip(clips, draws, strict=True)]
        if self._noise:
            recordings = self._noise.recordings(rate, origin(batch, _NOISE_PART), batch.step)
            random = generator(batch, _NOISE)
            for row in np.flatnonzero(random.random(len(clips)) < options.noise_probability):
                noise = recordings.stretch(len(clips[row]), random)
                clips[row] = effects.with_noise(clips[row], noise, random.uniform(*options.snr_db))
        if options.gain_db:
            gains = 10 ** (generator(batch, _GAIN).uniform(*options.gain_db, len(clips)) / 20)
            clips = [clip * np.float32(gain) for clip, gain in zip(clips, gains, strict=True)]
        if _is_normalized(column):
            clips = [normalized(clip) if len(clip) else clip for clip in clips]
        width = values.shape[1] if batch.fixed_shape else padded(max(map(len, clips)), batch.multiple)
        if mel and whisper:
            return _whisper_input([mel.whisper(clip) for clip in clips])
        if mel:
            clips = [mel.log(clip)[: None if len(clip) else 0] for clip in clips]
            width = padded(1 + width // mel.hop_length, batch.multiple)
        changed = np.zeros((len(clips), width, *clips[0].shape[1:]), np.float32)
        for row, clip in zip(changed, clips, strict=True):
            row[: len(clip)] = clip
        return changed, np.array([len(clip) for clip in clips])


@cache
def _mel(options: LogMel, rate: int) -> Mel:
    try:
        return options.checked_mel(rate)
    except OptionError as error:
        raise InputError(f"Augment: `log_mel` does not suit clips at {rate} Hz: {error.message}") from None


def _is_normalized(column: Column) -> bool:
    return not column.shape and column.scale is None


def _at_a_speed(clip: np.ndarray, speeds: tuple[float, ...], draw: float, room: float) -> np.ndarray:
    """Choose among the speeds at which the clip still fits, since its transcript forbids cutting it."""
    fitting = [speed for speed in speeds if len(clip) / speed <= room]
    return effects.at_speed(clip, fitting[int(draw * len(fitting))]) if fitting else clip


def _whisper_input(clips: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    values = np.stack([np.pad(frames.T, [(0, 0), (0, WHISPER_FRAMES - len(frames))], "edge") for frames in clips])
    return values, _heard_frames(values)


def _heard_frames(values: np.ndarray) -> np.ndarray:
    """For each row of Whisper's input, the frames before its padding, which is flat and repeats to the end."""
    heard = (values != values[:, :1, -1:]).any(axis=1)
    return np.where(heard.any(axis=1), heard.shape[1] - heard[:, ::-1].argmax(axis=1), 0)


def _like(entry: Any, values: np.ndarray) -> Any:
    """The values as an array or a tensor, whichever the entry is, and of its type."""
    return values.astype(entry.dtype, copy=False) if isinstance(entry, np.ndarray) else entry.new_tensor(values)
