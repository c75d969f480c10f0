"""The ways to store a clip: as 16-bit samples, FLAC, normalized floats, log-mel frames or the frames of Whisper."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.audio.mel import WHISPER_FRAMES, WHISPER_SECONDS
from etl.audio.normalize import normalized
from etl.features.audio.base import FULL_SCALE, AudioEncoder, LoadedClip, as_floats
from etl.features.audio.options import AudioOptions
from etl.features.base import Fitted, Summary
from etl.features.numbers import moments
from etl.features.protocols import plain_column
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.storage.codecs import ENCODED, encode_audio, lengths_of
from etl.storage.columns import Column


class SamplesEncoder(AudioEncoder):
    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return Column(
            name=self.name,
            feature=self.name,
            layout="ragged",
            dtype="float32",
            scale=None if self.options.normalize else 1 / FULL_SCALE,
            rate=self.options.sample_rate,
            codec="flac" if self.options.storage == "flac" else None,
            keys=self.keys,
        )


class NormalizedEncoder(SamplesEncoder):
    """Stores floats, since scaling a quiet clip up would scale up the error of rounding it to 16 bits."""

    empty = np.zeros(0, np.float32)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return normalized(as_floats(samples))


class PcmEncoder(SamplesEncoder):
    empty = np.zeros(0, np.int16)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        if samples.dtype == np.int16:
            return samples
        if max(samples.max(), -samples.min()) > 1:
            notes.append("clips had samples beyond full scale, which were clipped")
        return np.rint(np.clip(samples, -1, (FULL_SCALE - 1) / FULL_SCALE) * FULL_SCALE).astype(np.int16)


class FlacEncoder(PcmEncoder):
    empty = np.zeros(0, np.uint8)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return np.frombuffer(encode_audio(super().encode(samples, notes), self.options.sample_rate, "flac"), np.uint8)

    def array(self, offsets: pa.Array, values: np.ndarray, clips: Sequence[LoadedClip]) -> pa.Array:
        files = pa.Array.from_buffers(pa.binary(), len(clips), [None, offsets.buffers()[1], pa.py_buffer(values)])
        lengths = to_arrow(np.array([clip.samples for clip in clips], np.int32))
        return pa.StructArray.from_arrays([lengths, files], fields=list(ENCODED))

    def lengths(self, prepared: pa.Array) -> np.ndarray:
        return lengths_of(prepared)


class FramesEncoder(AudioEncoder):
    def __init__(self, name: str, inputs: pa.Schema, options: AudioOptions) -> None:
        super().__init__(name, inputs, options)
        assert options.log_mel is not None
        self.mel = options.log_mel.mel(options.sample_rate)
        self.scaled = options.log_mel.scale != "none"
        self.empty = np.zeros((0, self.mel.n_mels), np.float32)


class MelEncoder(FramesEncoder):
    needs = replace(FramesEncoder.needs, statistics=True)
    merge = staticmethod(moments.merge)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return self.mel.log(np.clip(as_floats(samples), -FULL_SCALE, FULL_SCALE))

    def summarize(self, prepared: pa.Array) -> Summary:
        return moments.measure(to_numpy(prepared.flatten()))

    def fit(self, summary: Summary) -> dict[str, Any]:
        deviation = np.sqrt(summary["squares"] / np.maximum(summary["count"], 1))
        return {"frames": int(summary["count"][0]), "mean": summary["mean"].tolist(), "std": deviation.tolist()}

    def finish(self, prepared: pa.Array, fitted: Fitted) -> dict[str, pa.Array]:
        if not self.scaled:
            return {self.name: prepared}
        mean, deviation = (np.array(fitted.state[key], np.float32) for key in ("mean", "std"))
        scaled = (to_numpy(prepared.flatten()) - mean) / np.where(deviation > 0, deviation, np.float32(1))
        offsets = offsets_of(prepared)
        return {self.name: pa.ListArray.from_arrays(to_arrow(offsets - offsets[0]), to_arrow(scaled))}

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        rate = self.mel.rate / self.mel.hop_length
        return plain_column(self, column).model_copy(update={"rate": rate, "keys": self.keys})


class WhisperEncoder(FramesEncoder):
    """Whisper always takes 30 s, but only the frames that overlap the clip are stored."""

    def __init__(self, name: str, inputs: pa.Schema, options: AudioOptions) -> None:
        super().__init__(name, inputs, options)
        if self.limit_s > WHISPER_SECONDS:
            self.limit_s = WHISPER_SECONDS
            self.too_long = f"Whisper takes {WHISPER_SECONDS} s at most. `max_duration_s` filters such clips out"

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return self.mel.whisper(np.clip(as_floats(samples), -FULL_SCALE, FULL_SCALE))

    def lengths(self, prepared: pa.Array) -> None:
        return None

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        shape = (self.mel.n_mels, WHISPER_FRAMES)
        return Column(
            name=self.name, feature=self.name, layout="fixed", dtype="float32", shape=shape, codec="hold_last"
        )
