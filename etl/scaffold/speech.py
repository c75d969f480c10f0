"""Draft the spec of a speech corpus: its clips or segments, its transcripts, and a split by speaker."""

import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.errors import MissingExtraError, StoreError
from etl.features.audio.clips import holds_clips
from etl.options import OptionError
from etl.parsing.typed import is_number
from etl.pipeline.prepare.identity import value_hashes
from etl.pipeline.prepare.splits import split_draws
from etl.scaffold.columns import Guess, guess_column
from etl.scaffold.draft import Draft, bucket_count
from etl.scaffold.model import Wanted
from etl.scaffold.sample import Sample, spread
from etl.scaffold.segments import draft_segments
from etl.scaffold.speech_models import audio_feature, draft_transcript, is_speech_model
from etl.scaffold.trial import record_trial, try_feature
from etl.sources.linked import SourceLinks
from etl.storage.links import Links

_TRIAL_CLIPS, _SEEDS, _MAX_CHANNELS = 16, 256, 64
_TRANSCRIPTS = ("text", "sentence", "transcript", "transcription", "normalized_text")
_SPEAKER = re.compile(r"(speaker|spk)[_ ]?(id|name)?|client_id", re.I)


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
    links = _links(sample, rows[audio])
    segment_columns, rows = draft_segments(draft, sample, options, columns, rows, links)
    if channel := _channel_column(columns):
        options["channel_column"] = channel
        sample.remarks.append(f"guess: `{channel}` selects each row's channel, counting from 0.")
    try:
        record_trial(draft, sample, name, try_feature(options, rows, links=links))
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
