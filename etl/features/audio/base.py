"""What every encoder of the `audio` feature does: load each row's clip, filter it, and level its loudness."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from etl.audio.request import BadAudio, ChannelsCancel, DecodeRequest, TooLong, rounding_s
from etl.features.audio.clips import Clip, clips_of, holds_clips
from etl.features.audio.options import AudioOptions
from etl.features.base import Needs
from etl.features.ledger import Ledger
from etl.features.loading import LoadingEncoder, RowFile
from etl.features.protocols import Coerces
from etl.storage.arrays import columns_by_name, to_arrow
from etl.storage.links import Link, Links

FULL_SCALE = 32768
# Fewer clips in a chunk of a build do not pay for loading a compiled decoder.
_MANY_CLIPS = 32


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
        columns = columns_by_name(rows)
        texts = columns.get(self.options.transcript_column or "")
        many = filters and len(rows) >= _MANY_CLIPS
        for row, clip in enumerate(self._clips(columns, links)):
            yield self._load_clip(clip, "" if texts is None else texts[row].as_py() or "", filters, many)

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

    def _load_clip(self, clip: Clip, text: str, filters: bool, many: bool) -> LoadedClip:
        options, rate = self.options, self.options.sample_rate
        filter_s = options.max_duration_s if filters else None
        max_s = min(self.limit_s, filter_s or self.limit_s)
        channel = None if options.channel == "mix" else options.channel
        wanted = DecodeRequest(rate, channel, int(round(max_s * rate, 3)), legacy=self._legacy, among_many=many)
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
            samples = _normalize_loudness(as_floats(samples), rate, options.loudness_lufs, notes)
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


def as_floats(samples: np.ndarray) -> np.ndarray:
    return samples / np.float32(FULL_SCALE) if samples.dtype == np.int16 else samples


def _normalize_loudness(samples: np.ndarray, rate: int, target_lufs: float, notes: list[str]) -> np.ndarray:
    from etl.audio.loudness import loudness

    if (measured := loudness(samples, rate)) is None:
        notes.append("clips were silent, and keep their loudness")
        return samples
    gain = 10 ** ((target_lufs - measured) / 20)
    if gain > (max_gain := (FULL_SCALE - 1) / FULL_SCALE / float(max(samples.max(), -samples.min()))):
        notes.append("clips stay below the target loudness, so that their peaks are not clipped")
    return samples * np.float32(min(gain, max_gain))
