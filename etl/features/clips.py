"""Where each row's clip is: in a file that it names, in its own bytes, or in its own samples."""

import io
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from etl.audio.decode import BadAudio, Wanted, decode, from_samples
from etl.storage.arrays import to_numpy
from etl.storage.links import Link, Links


@dataclass(frozen=True)
class Clip:
    place: str
    """How a message names it."""
    content: Link | pa.Buffer | tuple[np.ndarray, int] | None
    offset_s: float | None
    duration_s: float | None

    def samples(self, wanted: Wanted) -> np.ndarray:
        """Raises BadAudio and TooLong."""
        if self.offset_s is not None:
            if not (0 <= self.offset_s < 1e9 and 0 <= (self.duration_s or 0) < 1e9):
                raise BadAudio(
                    "bad offset or duration", f"the offset is {self.offset_s}, the duration {self.duration_s}"
                )
            wanted = replace(wanted, offset_s=self.offset_s, duration_s=self.duration_s)
        content = self.content
        if content is None:
            raise BadAudio("missing audio", "the row has no clip")
        if isinstance(content, tuple):
            return from_samples(content[0], content[1], wanted)
        if isinstance(content, Link) and content.fault:
            raise BadAudio("missing audio", content.fault)
        try:
            file = content.open() if isinstance(content, Link) else io.BytesIO(content)
        except OSError as error:
            raise BadAudio("missing audio", str(error.strerror).lower()) from None
        with file:
            return decode(file, wanted)


def holds_clips(kind: pa.DataType) -> bool:
    if not pa.types.is_struct(kind):
        return kind in (pa.string(), pa.binary(), pa.null())
    fields = {field.name: field.type for field in kind}
    if "array" in fields:
        array, rate = fields["array"], fields.get("sampling_rate", pa.null())
        return pa.types.is_list(array) and pa.types.is_floating(array.value_type) and pa.types.is_integer(rate)
    return (
        not fields.keys().isdisjoint(("bytes", "path"))
        and fields.get("bytes", pa.null()) in (pa.binary(), pa.null())
        and fields.get("path", pa.null()) in (pa.string(), pa.null())
    )


def clips_of(
    values: pa.Array, offsets: pa.Array | None, durations: pa.Array | None, links: Links, prefix: str
) -> Iterator[Clip]:
    if pa.types.is_struct(values.type):
        fields = dict(zip((field.name for field in values.type), values.flatten(), strict=True))
    else:
        fields = {"path" if values.type == pa.string() else "bytes": values}
    nothing = [None] * len(values)
    paths = fields["path"].to_pylist() if "path" in fields else nothing
    inline = [_inline(fields, row) for row in range(len(values))]
    uris = (links.locate(row, path, prefix) if path and inline[row] is None else None for row, path in enumerate(paths))
    starts, lengths = (nothing if times is None else _seconds(times) for times in (offsets, durations))
    for row, link in enumerate(links.follow(uris)):
        yield Clip(str(link or paths[row] or ""), link or inline[row], starts[row], lengths[row])


def _inline(fields: dict[str, pa.Array], row: int) -> pa.Buffer | tuple[np.ndarray, int] | None:
    if "bytes" in fields and (data := fields["bytes"][row]).is_valid:
        return data.as_buffer()
    if "array" in fields and (samples := fields["array"][row]).is_valid:
        filled = samples.values.fill_null(math.nan) if samples.values.null_count else samples.values
        return to_numpy(filled).astype(np.float32, copy=False), fields["sampling_rate"][row].as_py() or 0
    return None


def _seconds(times: pa.Array) -> list[float | None]:
    """pandas writes NaN where it has no value."""
    return [None if time is None or time != time else float(time) for time in times.to_pylist()]
