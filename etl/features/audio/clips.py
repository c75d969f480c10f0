"""Find each row's clip: in a file that the row names, in inline bytes, or in an inline array of samples."""

import io
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic_core import from_json

from etl.audio.decode import decode, from_samples
from etl.audio.playhead import Playhead
from etl.audio.request import BadAudio, DecodeRequest, TooLong, rounding_s
from etl.features.audio.sample_arrays import frames_of
from etl.features.lists import is_list
from etl.features.loading import file_fields, holds_files
from etl.storage.links import Link, Links

_SIDES = {"A": 0, "B": 1}


@dataclass(frozen=True)
class Clip:
    place: str
    """The clip's name in messages."""
    content: Link | pa.Buffer | tuple[pa.Array, int] | None
    offset_s: float | None = None
    duration_s: float | None = None
    channel: Any = None
    """The row's channel, as the source gives it."""
    playhead: Playhead | None = None
    """Shared by consecutive rows that name one file."""

    def samples(self, wanted: DecodeRequest) -> np.ndarray:
        """Decode the row's time range and channel. Raises BadAudio, TooLong and ChannelsCancel."""
        if self.offset_s is not None:
            if not (0 <= self.offset_s < 1e9 and 0 <= (self.duration_s or 0) < 1e9):
                raise BadAudio(
                    "bad offset or duration", f"the offset is {self.offset_s}, the duration {self.duration_s}"
                )
            wanted = replace(wanted, offset_s=self.offset_s, duration_s=self.duration_s)
        if self.channel is not None:
            wanted = _with_channel(wanted, self.channel)
        content = self.content
        if content is None:
            raise BadAudio("missing audio", "the row has no clip")
        if isinstance(content, tuple):
            return from_samples(frames_of(content[0], wanted), content[1], wanted)
        if isinstance(content, Link) and content.error:
            raise BadAudio("missing audio", content.error)
        try:
            file = content.open() if isinstance(content, Link) else io.BytesIO(content)
        except OSError as error:
            raise BadAudio("missing audio", str(error.strerror).lower()) from None
        with file:
            return decode(file, wanted, None if wanted.legacy else self.playhead)

    def already_cut(self, wanted: DecodeRequest) -> np.ndarray | None:
        """Return all samples if they are already the segment: they last its duration, with no room for its offset."""
        offset_s, duration_s = self.offset_s, self.duration_s
        if not (offset_s and duration_s and offset_s > 0 and 0 < duration_s < 1e9):
            return None
        tolerance_s = rounding_s(duration_s)
        if (duration_s - tolerance_s) * wanted.rate > wanted.most_samples:
            raise TooLong
        try:
            longest = round((duration_s + tolerance_s) * wanted.rate)
            samples = replace(self, offset_s=None).samples(replace(wanted, most_samples=longest))
        except TooLong:
            return None
        if not duration_s - tolerance_s <= len(samples) / wanted.rate < offset_s + duration_s - 0.001:
            return None
        if len(samples) > wanted.most_samples:
            raise TooLong
        return samples


def holds_clips(kind: pa.DataType) -> bool:
    fields = {field.name: field.type for field in kind} if pa.types.is_struct(kind) else {}
    if "array" in fields:
        array, rate = fields["array"], fields.get("sampling_rate", pa.null())
        if not (is_list(array) and pa.types.is_integer(rate)):
            return False
        sample = array.value_type.value_type if is_list(array.value_type) else array.value_type
        return pa.types.is_floating(sample) or pa.types.is_integer(sample)
    return holds_files(kind)


def clips_of(
    values: pa.Array,
    offsets: pa.Array | None,
    durations: pa.Array | None,
    channels: pa.Array | None,
    links: Links,
    prefix: str,
) -> Iterator[Clip]:
    fields, nothing = file_fields(values), [None] * len(values)
    paths: list[Any] = fields["path"].to_pylist() if "path" in fields else nothing
    inline = [_inline(fields, row) for row in range(len(values))]
    for row, path in enumerate(paths):
        if path and path.startswith('{"'):
            paths[row], inline[row] = _json_clip(path)
    uris = (links.locate(row, path, prefix) if path and inline[row] is None else None for row, path in enumerate(paths))
    starts, lengths = (nothing if times is None else _seconds(times) for times in (offsets, durations))
    selected = nothing if channels is None else [value if value == value else None for value in channels.to_pylist()]
    with closing(Playhead()) as playhead:
        previous = None
        for row, link in enumerate(links.follow(uris)):
            if link != previous:
                playhead.close()
            place, previous = str(link or paths[row] or ""), link
            yield Clip(place, link or inline[row], starts[row], lengths[row], selected[row], playhead if link else None)


def _inline(fields: dict[str, pa.Array], row: int) -> pa.Buffer | tuple[pa.Array, int] | None:
    if "bytes" in fields and (data := fields["bytes"][row]).is_valid:
        return data.as_buffer()
    if "array" in fields and (samples := fields["array"][row]).is_valid:
        return samples.values, fields["sampling_rate"][row].as_py() or 0
    return None


def _json_clip(text: str) -> tuple[str | None, pa.Buffer | tuple[pa.Array, int] | None]:
    """Return the path and the samples of an audio struct written as JSON, or two Nones for any other text."""
    with suppress(ValueError, TypeError, OverflowError):
        clip = pa.array([{name: value for name, value in from_json(text).items() if value is not None}])
        if holds_clips(clip.type):
            fields = file_fields(clip)
            return str(fields["path"][0].as_py()) if "path" in fields else None, _inline(fields, 0)
    return None, None


def _seconds(times: pa.Array) -> list[float | None]:
    """Return the times as floats, with None for a null and for NaN, which pandas writes for a missing value."""
    return [None if time is None or time != time else float(time) for time in times.to_pylist()]


def _with_channel(wanted: DecodeRequest, value: Any) -> DecodeRequest:
    # A column of several types comes as text, so every value is read from its text.
    text = str(value).strip()
    if not text:
        return wanted
    if text.lower() in ("average", "mix"):
        return replace(wanted, channel=None)
    if text.upper() in _SIDES:
        return replace(wanted, channel=_SIDES[text.upper()], mono_matches=True)
    with suppress(ValueError):
        numbers = [float(item) for item in re.sub(r"^\[(.*)\]$", r"\1", text).split(",")]
        if all(number >= 0 and number.is_integer() for number in numbers):
            channels = tuple(map(int, numbers))
            return replace(wanted, channel=channels if channels[1:] else channels[0])
    raise BadAudio("bad channel", f"{value!r:.40} is not a number from 0, a list of numbers, `A`, `B` or `average`")
