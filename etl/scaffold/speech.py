"""Draft the spec of a speech corpus: its clips or segments, its transcripts, and a split by speaker."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.audio.request import BadAudio, ChannelsCancel, DecodeRequest, TooLong
from etl.errors import MissingExtraError, StoreError
from etl.features.audio.clips import clips_of, holds_clips
from etl.options import OptionError
from etl.parsing.typed import is_number, is_time
from etl.pipeline.prepare.identity import value_hashes
from etl.pipeline.prepare.splits import split_draws
from etl.scaffold.columns import Guess, guess_column
from etl.scaffold.draft import Draft, bucket_count, quoted
from etl.scaffold.model import Wanted
from etl.scaffold.sample import Sample, spread
from etl.scaffold.speech_models import audio_feature, draft_transcript, is_speech_model
from etl.scaffold.trial import record_trial, try_feature
from etl.sources.linked import SourceLinks
from etl.storage.links import Links

_RATE, _TRIAL_CLIPS, _SEEDS, _MAX_CHANNELS = 16_000, 16, 256, 64
_TRANSCRIPTS = ("text", "sentence", "transcript", "transcription", "normalized_text")
_SPEAKER = re.compile(r"(speaker|spk)[_ ]?(id|name)?|client_id", re.I)
_TIME = r"(?:(?:seg|segment)[_ ]?)?(?:{})(?:[_ ]?time)?(?:[_ ]?(?:s|secs?|seconds|(ms|msec|millis|milliseconds)))?"
_START, _END, _DURATION = (
    re.compile(_TIME.format(words), re.I) for words in ("offset|start|begin|onset", "end|stop", "duration|dur")
)


def audio_column(columns: dict[str, pa.Array], guesses: dict[str, Guess]) -> str | None:
    def is_audio(name: str) -> bool:
        kind = columns[name].type
        return guesses[name].kind == "audio" or (
            pa.types.is_struct(kind) and "array" in kind.names and holds_clips(kind)
        )

    return next((name for name in ("audio", *columns) if name in columns and is_audio(name)), None)


def draft_speech(draft: Draft, sample: Sample, audio: str, columns: dict[str, pa.Array], wanted: Wanted) -> list[str]:
    """Add the features of clips and transcripts, and return the columns that they read."""
    name, settings, why = audio_feature(wanted.model)
    options: dict[str, Any] = {"type": "audio", "column": audio, **settings}
    draft.add(name, options, why)
    if "log_mel" not in options:
        bucket = {"feature": name, "count": bucket_count(len(sample.rows))}
        draft.keys["bucket"] = bucket, "Clips of like length go together, to save padding"
    used = draft_transcript(draft, sample, _transcript_column(columns, wanted), wanted)

    rows = sample.rows.take(spread(range(len(sample.rows)), _TRIAL_CLIPS))
    segment_columns, rows = _draft_segments(draft, sample, options, columns, rows)
    if channel := _channel_column(columns):
        options["channel_column"] = channel
        sample.remarks.append(f"guess: `{channel}` selects each row's channel, counting from 0.")
    try:
        record_trial(draft, sample, name, try_feature(options, rows, links=_links(sample, rows[audio])))
    except OptionError as error:
        sample.remarks.append(f"Feature `{name}` will stop the build: {error.message}")
    except (MissingExtraError, StoreError) as error:
        sample.remarks.append(f"The clips were not tried: {error}")
    return [audio, *used, "offset", "duration", channel or "channel_selector", *segment_columns]


def speaker_split(columns: dict[str, pa.Array], fractions: dict[str, float]) -> dict[str, tuple[Any, str]]:
    """The spec's keys for a split by speaker. With fewer than two it is by recording, and otherwise there is none."""
    for name in [*filter(_SPEAKER.fullmatch, columns), *{"recording"}.intersection(columns)]:
        if pa.types.is_nested((values := columns[name]).type) or 2 * values.null_count > len(values):
            continue
        speakers, rows = np.unique(value_hashes(values), return_counts=True)
        if len(speakers) < 2:
            continue
        keys: dict[str, tuple[Any, str]] = {
            "split": ({"fractions": fractions, "by": name}, "guess: validation should have voices that training lacks")
        }
        # A hash decides each speaker's split, so with few speakers most seeds give `validation` too few or too many.
        train, misses = fractions["train"], []
        for seed in range(_SEEDS):
            share = rows[split_draws(speakers, seed) >= train].sum() / len(values)
            misses.append(max(abs(np.log2(share / (1 - train))), 0.5) if 0 < share < 1 else np.inf)
        if seed := int(np.argmin(misses)):
            keys["seed"] = seed, f"With {len(speakers):,} values of `{name}`, this seed comes near the fractions"
        return keys
    return {}


def _draft_segments(
    draft: Draft, sample: Sample, options: dict[str, Any], columns: dict[str, pa.Array], rows: pa.Table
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
    audio = options["column"]
    if used[1:] and _are_already_cut(sample, rows[audio], offsets, lengths):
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


def _transcript_column(columns: dict[str, pa.Array], wanted: Wanted) -> str | None:
    texts = [name for name in _TRANSCRIPTS if name in columns and columns[name].type == pa.string()]
    if (target := wanted.target) and (target in texts or guess_column(target, columns[target]).kind == "text"):
        return target
    if target and is_speech_model(wanted.model):
        # The model has one set of labels, and those are the target's.
        return None
    return next((name for name in texts if 2 * columns[name].null_count < len(columns[name])), None)


def _channel_column(columns: dict[str, pa.Array]) -> str | None:
    """A column named `channel` that holds channel numbers, and not the names of, say, radio stations."""
    name = next((name for name in columns if name.lower() == "channel"), None)
    if name is None or "channel_selector" in columns or not is_number(columns[name].type):
        return None
    channels = set(columns[name].drop_null().to_pylist())
    return name if channels and channels <= set(range(_MAX_CHANNELS)) else None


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


def _are_already_cut(sample: Sample, audio: pa.ChunkedArray, offsets: np.ndarray, lengths: np.ndarray) -> bool:
    """Whether most clips last as long as their segments, so that the times refer to the recordings they came from."""
    verdicts = []
    with suppress(MissingExtraError, StoreError):
        times = pa.array(offsets), pa.array(lengths)
        for clip in clips_of(audio.combine_chunks(), *times, None, _links(sample, audio), ""):
            with suppress(BadAudio, TooLong, ChannelsCancel):
                if clip.offset_s:
                    verdicts.append(clip.already_cut(DecodeRequest(_RATE, 0, 600 * _RATE)) is not None)
    return 2 * sum(verdicts) > len(verdicts)


def _links(sample: Sample, audio: pa.ChunkedArray) -> Links:
    """Find the clips of sampled rows, trying the source's folders in turn."""
    paths = pc.struct_field(audio, "path") if pa.types.is_struct(audio.type) and "path" in audio.type.names else audio
    folders = list(dict.fromkeys(file.folder for file in sample.files))

    def folder_of(row: int) -> str:
        # The rows are in the order of their files, so the likeliest folder is as far along as the row.
        expected = row * (len(folders) - 1) / max(1, len(audio) - 1)
        nearest = [folders[n] for n in sorted(range(len(folders)), key=lambda n: abs(n - expected))]
        found = SourceLinks(near=sample.read_files).follow(
            (f"{folder}/{paths[row].as_py()}" for folder in nearest), heads=False
        )
        return next((folder for folder, link in zip(nearest, found, strict=True) if link and link.stamp), nearest[0])

    return SourceLinks(folder_of if folders[1:] else lambda row: folders[0], near=sample.read_files)
