"""Draft the options for speech whose rows are segments of longer recordings, from columns such as `start` and `end`."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from etl.audio.request import BadAudio, ChannelsCancel, DecodeRequest, TooLong
from etl.errors import MissingExtraError, StoreError
from etl.features.audio.clips import clips_of
from etl.parsing.typed import is_number, is_time
from etl.scaffold.draft import Draft, quoted
from etl.scaffold.sample import Sample
from etl.storage.links import Links

_RATE = 16_000
_TIME = r"(?:(?:seg|segment)[_ ]?)?(?:{})(?:[_ ]?time)?(?:[_ ]?(?:s|secs?|seconds|(ms|msec|millis|milliseconds)))?"
_START, _END, _DURATION = (
    re.compile(_TIME.format(words), re.I) for words in ("offset|start|begin|onset", "end|stop", "duration|dur")
)


def draft_segments(
    draft: Draft, sample: Sample, options: dict[str, Any], columns: dict[str, pa.Array], rows: pa.Table, links: Links
) -> tuple[list[str], pa.Table]:
    """Set the options for columns such as `start` and `end`. Returns those columns, and `rows` after `derive`."""
    start, end, duration = (_time_column(pattern, columns) for pattern in (_START, _END, _DURATION))
    if start is None or (start == "offset" and (duration == "duration" or not (end or duration))):
        return [], rows
    used = [start, *filter(None, [end or duration])]
    if not all(is_number(columns[name].type) for name in used):
        options["offset_column"] = next(name for name in used if not is_number(columns[name].type))
        sample.remarks.append(
            f"The rows look like segments, but `{options['offset_column']}` does not hold seconds. `derive` the "
            "seconds, and name them as `offset_column` and `duration_column`."
        )
        return used, rows

    def numbers(name: str) -> np.ndarray:
        return np.asarray(rows[name].cast(pa.float64(), safe=False).to_numpy())

    def in_seconds(name: str, per_second: int) -> str:
        return quoted(name) if per_second == 1 else f"{quoted(name)} / {per_second}"

    units = {name: _per_second(name) for name in used}
    if end and duration and is_number(columns[duration].type) and _per_second(duration) == 1:
        # SpeechBrain gives `start` and `stop` in samples, beside a duration in seconds.
        with np.errstate(all="ignore"):
            ratios = (numbers(end) - numbers(start)) / numbers(duration)
        for rate in (1000, 8000, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000):
            if np.allclose(ratios, rate, rtol=0.02):
                units = dict.fromkeys(used, rate)
    offsets, derived = numbers(start) / units[start], {}
    lengths = numbers(used[-1]) / units[used[-1]] - (offsets if end else 0)
    if used[1:] and _are_already_cut(rows[options["column"]], links, offsets, lengths):
        options["offset_column"] = None
        sample.remarks.append(f"guess: the clips are already cut, so `{start}` is not applied.")
        return [], rows

    options["offset_column"] = start
    if units[start] != 1:
        options["offset_column"] = "segment_offset"
        derived["segment_offset"] = in_seconds(start, units[start]), offsets
    if end or (duration and units[duration] != 1):
        length = in_seconds(used[-1], units[used[-1]]) + (f" - {in_seconds(start, units[start])}" if end else "")
        options["duration_column"] = "segment_duration"
        derived["segment_duration"] = length, lengths
    elif duration:
        options["duration_column"] = duration
    if derived:
        why = "guess: each row is a segment of its file. These are in seconds"
        draft.keys["derive"] = {name: expression for name, (expression, _) in derived.items()}, why
    table = {name: rows[name] for name in rows.column_names} | {name: values for name, (_, values) in derived.items()}
    return used, pa.table(table)


def _time_column(pattern: re.Pattern[str], columns: dict[str, pa.Array]) -> str | None:
    """The column of positions in a recording whose name matches. Dates and times of day are no such positions."""
    found = [
        name
        for name, values in columns.items()
        if pattern.fullmatch(name) and not is_time(values.type) and values.null_count < len(values)
    ]
    return min(found, key=lambda name: name not in ("offset", "duration"), default=None)


def _per_second(name: str) -> int:
    match = _START.fullmatch(name) or _END.fullmatch(name) or _DURATION.fullmatch(name)
    return 1000 if match and match[1] else 1


def _are_already_cut(audio: pa.ChunkedArray, links: Links, offsets: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether most clips last as long as their segments, so that the times refer to the recordings they came from."""
    verdicts = []
    with suppress(MissingExtraError, StoreError):
        times = pa.array(offsets), pa.array(lengths)
        for clip in clips_of(audio.combine_chunks(), *times, None, links, ""):
            with suppress(BadAudio, TooLong, ChannelsCancel):
                if clip.offset_s:
                    verdicts.append(clip.already_cut(DecodeRequest(_RATE, 0, 600 * _RATE)) is not None)
    return 2 * sum(verdicts) > len(verdicts)
