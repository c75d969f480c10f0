"""The encoders of the `audio` feature: one way to load a clip, and five to store it."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.audio.mel import WHISPER_FRAMES, WHISPER_SECONDS
from etl.audio.normalize import normalized
from etl.audio.request import BadAudio, ChannelsCancel, DecodeRequest, TooLong, rounding_s
from etl.features.audio.clips import Clip, clips_of, holds_clips
from etl.features.audio.options import AudioOptions
from etl.features.base import Fitted, Needs, Summary
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder, RowFile
from etl.features.numbers import moments
from etl.features.protocols import Coerces, plain_column
from etl.storage.arrays import offsets_of, to_arrow, to_numpy
from etl.storage.codecs import ENCODED, encode_flac, lengths_of
from etl.storage.columns import Column
from etl.storage.links import Link, Links

_FULL_SCALE = 32768


@dataclass(frozen=True)
class LoadedClip:
    """A clip's encoded values, or the reason why it was rejected or filtered out."""

    values: np.ndarray | None = None
    samples: int = 0
    rejected: tuple[str, str] | None = None
    filtered: str | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def size_bytes(self) -> int:
        return 0 if self.values is None else self.values.nbytes


class AudioEncoder(LoadingEncoder[LoadedClip], Coerces):
    # What `encode` would return for no samples.
    empty: np.ndarray
    # JSON gives an audio struct as text, and so too a list among channels that are numbers.
    needs = Needs(
        statistics=False,
        nested=True,
        stores_input_types=False,
        unit_bytes=32 << 20,
        chunk_bytes=8 << 20,
        large_values=True,
    )

    def __init__(self, name: str, inputs: pa.Schema, options: AudioOptions) -> None:
        super().__init__(name, inputs)
        self.options = options
        self.limit_s = options.limit_s
        self.too_long = f"it lasts more than `limit_s`, {options.limit_s:g} s"
        kind = inputs.field(options.column).type
        if kind == pa.string() or (pa.types.is_struct(kind) and kind.get_field_index("array") < 0):
            self.needs = replace(self.needs, unit_rows=256)
        masked = name == "input_values" if options.attention_mask is None else options.attention_mask
        self.keys = {"attention_mask": "attention_mask"} if masked else None
        self._legacy = options.state_revision < 2
        self._may_be_cut = kind != pa.string() and not self._legacy

    @abstractmethod
    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        """Return the values to store for a clip's int16 or float32 samples."""

    @property
    def file_inputs(self) -> list[str]:
        return [name for name in self.inputs.names if name != self.options.transcript_column]

    def files(self, columns: Mapping[str, pa.Array], links: Links) -> Iterator[RowFile]:
        for clip in self._clips(columns, links):
            stretch = () if clip.offset_s is None else (clip.offset_s, clip.duration_s)
            yield RowFile(clip.content, (*stretch, str(clip.channel)))

    def _clips(self, columns: Mapping[str, pa.Array], links: Links) -> Iterator[Clip]:
        options = self.options
        names = (options.offset_column, options.duration_column, options.channel_column)
        offsets, durations, channels = (None if name is None else columns.get(name) for name in names)
        return clips_of(columns[options.column], offsets, durations, channels, links, options.prefix)

    def load(self, rows: pa.RecordBatch, links: Links, *, filters: bool) -> Iterator[LoadedClip]:
        columns = dict(zip(rows.schema.names, rows.columns, strict=True))
        texts = columns.get(self.options.transcript_column or "")
        for row, clip in enumerate(self._clips(columns, links)):
            yield self._load_clip(clip, "" if texts is None else texts[row].as_py() or "", filters)

    def assemble(self, clips: Sequence[LoadedClip], ledger: Ledger) -> pa.Array:
        for row, clip in enumerate(clips):
            if clip.rejected:
                ledger.reject(np.array([row]), *clip.rejected)
            elif clip.filtered:
                ledger.filter(np.array([row]), clip.filtered)
        for note in sorted({note for clip in clips for note in clip.notes}):
            ledger.count(note, np.array([note in clip.notes for clip in clips]))
        offsets = np.cumsum([0, *(0 if clip.values is None else len(clip.values) for clip in clips)])
        values = np.concatenate([self.empty, *(clip.values for clip in clips if clip.values is not None)])
        return self.array(to_arrow(offsets.astype(np.int32)), values, clips)

    def array(self, offsets: pa.Array, values: np.ndarray, clips: Sequence[LoadedClip]) -> pa.Array:
        return pa.ListArray.from_arrays(offsets, to_arrow(values))

    def from_python(self, values: list[Any], kind: pa.DataType) -> pa.Array | None:
        # Arrow converts only NumPy arrays of one dimension.
        if values and all(isinstance(value, dict) and getattr(value.get("array"), "ndim", 0) == 2 for value in values):
            clips = pa.array([value | {"array": list(value["array"])} for value in values])
            return clips if holds_clips(clips.type) else None
        return None

    def conform(self, values: pa.Array, kind: pa.DataType) -> pa.Array:
        if pa.types.is_list(kind):
            return values
        if self.options.channel_column in self.inputs.names and kind == pa.string() and not holds_clips(values.type):
            # A column that mixes ways to name a channel, such as 0 and `A`, is text.
            return pa.array([None if value is None else str(value) for value in values.to_pylist()], kind)
        # A clip may come in any of its forms, whichever the build had, and whole seconds may now have fractions.
        if not holds_clips(kind):
            return values.cast(pa.float64(), safe=False)
        if not holds_clips(values.type) and not (pa.types.is_null(kind) and pa.types.is_floating(values.type)):
            raise pa.ArrowInvalid("not a clip")
        return values

    def _load_clip(self, clip: Clip, text: str, filters: bool) -> LoadedClip:
        options, rate = self.options, self.options.sample_rate
        filter_s = options.max_duration_s if filters else None
        max_s = min(self.limit_s, filter_s or self.limit_s)
        channel = None if options.channel == "mix" else options.channel
        wanted = DecodeRequest(rate, channel, int(round(max_s * rate, 3)), legacy=self._legacy)
        notes: list[str] = []
        try:
            try:
                samples = self._samples(clip, wanted)
            except ChannelsCancel as error:
                samples = self._samples(replace(clip, channel=error.loudest), wanted)
                notes.append("clips had channels that cancel each other, so only the loudest was kept")
        except BadAudio as error:
            return LoadedClip(rejected=(error.reason, f"{clip.place}: {error.detail}" if clip.place else error.detail))
        except TooLong:
            if max_s == filter_s:
                return LoadedClip(filtered=f"longer than {max_s:g} s")
            return LoadedClip(
                rejected=("audio too long", f"{clip.place}: {self.too_long}" if clip.place else self.too_long)
            )
        if filters and (reason := self._filter_reason(len(samples) / rate, len(text))):
            return LoadedClip(filtered=reason)
        if options.loudness_lufs is not None:
            samples = _normalize_loudness(_floats(samples), rate, options.loudness_lufs, notes)
        return LoadedClip(self.encode(samples, notes), len(samples), notes=notes)

    def _samples(self, clip: Clip, wanted: DecodeRequest) -> np.ndarray:
        # Tools that pack segments into tars or Parquet often keep the offset that each had in its recording.
        if self._may_be_cut and clip.offset_s and not isinstance(clip.content, Link):
            if clip.duration_s is None and self.options.offset_column == "offset":
                clip = replace(clip, offset_s=None)
            elif (samples := clip.already_cut(wanted)) is not None:
                return samples
        samples = clip.samples(wanted)
        # A clip has a duration only if its source has offsets. So this may be a segment whose offset was lost.
        if clip.offset_s is None and clip.duration_s and not self._legacy:
            length_s = len(samples) / wanted.rate
            if length_s > clip.duration_s + rounding_s(clip.duration_s):
                detail = f"the duration is {clip.duration_s:g} s of {length_s:g} s, and there is no offset"
                raise BadAudio("bad offset or duration", detail)
        return samples

    def _filter_reason(self, seconds: float, characters: int) -> str | None:
        options = self.options
        if (least := options.min_duration_s) and seconds < least:
            return f"shorter than {least:g} s"
        if (least := options.min_characters_per_second) and characters / seconds < least:
            return f"fewer than {least:g} characters a second"
        if (most := options.max_characters_per_second) and characters / seconds > most:
            return f"more than {most:g} characters a second"
        return None


class SamplesEncoder(AudioEncoder):
    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        return Column(
            name=self.name,
            feature=self.name,
            layout="ragged",
            dtype="float32",
            scale=None if self.options.normalize else 1 / _FULL_SCALE,
            rate=self.options.sample_rate,
            codec="flac" if self.options.storage == "flac" else None,
            keys=self.keys,
        )


class NormalizedEncoder(SamplesEncoder):
    """Stores floats, since scaling a quiet clip up would scale up the error of rounding it to 16 bits."""

    empty = np.zeros(0, np.float32)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return normalized(_floats(samples))


class PcmEncoder(SamplesEncoder):
    empty = np.zeros(0, np.int16)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        if samples.dtype == np.int16:
            return samples
        if max(samples.max(), -samples.min()) > 1:
            notes.append("clips had samples beyond full scale, which were clipped")
        return np.rint(np.clip(samples, -1, (_FULL_SCALE - 1) / _FULL_SCALE) * _FULL_SCALE).astype(np.int16)


class FlacEncoder(PcmEncoder):
    empty = np.zeros(0, np.uint8)

    def encode(self, samples: np.ndarray, notes: list[str]) -> np.ndarray:
        return np.frombuffer(encode_flac(super().encode(samples, notes), self.options.sample_rate), np.uint8)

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
        return self.mel.log(np.clip(_floats(samples), -_FULL_SCALE, _FULL_SCALE))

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
        return self.mel.whisper(np.clip(_floats(samples), -_FULL_SCALE, _FULL_SCALE))

    def lengths(self, prepared: pa.Array) -> None:
        return None

    def describe(self, column: pa.Field, fitted: Fitted) -> Column:
        shape = (self.mel.n_mels, WHISPER_FRAMES)
        return Column(
            name=self.name, feature=self.name, layout="fixed", dtype="float32", shape=shape, codec="hold_last"
        )


def _floats(samples: np.ndarray) -> np.ndarray:
    return samples / np.float32(_FULL_SCALE) if samples.dtype == np.int16 else samples


def _normalize_loudness(samples: np.ndarray, rate: int, target_lufs: float, notes: list[str]) -> np.ndarray:
    from etl.audio.loudness import loudness

    if (measured := loudness(samples, rate)) is None:
        notes.append("clips were silent, and keep their loudness")
        return samples
    gain = 10 ** ((target_lufs - measured) / 20)
    if gain > (max_gain := (_FULL_SCALE - 1) / _FULL_SCALE / float(max(samples.max(), -samples.min()))):
        notes.append("clips stay below the target loudness, so that their peaks are not clipped")
    return samples * np.float32(min(gain, max_gain))
