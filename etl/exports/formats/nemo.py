"""NeMo's tarred datasets: tars of clips, with a manifest for each tar and one for each folder."""

import math
from collections.abc import Iterable, Sequence

import pyarrow as pa

from etl.dataset import Dataset
from etl.errors import InputError, listed
from etl.exports.clips import clip_files
from etl.exports.formats.base import Format, Sink
from etl.exports.formats.nemo_settings import MANIFEST, Settings, by_folder
from etl.exports.formats.tar import Tar
from etl.exports.options import ExportOptions
from etl.exports.parts import Group, Part, by_bucket
from etl.exports.speech import Transcript, audio_column
from etl.exports.values import json_bytes, json_values
from etl.storage.codecs import lengths_of
from etl.storage.manifest import Shard
from etl.storage.store import Store

# Keys that NeMo acts on. A copy of the source's `offset`, for one, would have it seek in a clip that is cut already.
_NEMO_KEYS = {
    *("audio_filepath", "audio_filename", "duration", "offset", "text", "shard_id", "token_labels", "_skipme"),
    *("sampling_rate", "orig_sample_rate", "video_filepath", "video_filename", "video_file", "audio_file"),
    *("rttm_file", "rttm_filename", "rttm_filepath", "feature_file", "feature_filename", "feature_filepath"),
}


class Nemo(Format):
    def __init__(self, data: Dataset, options: ExportOptions) -> None:
        super().__init__(options.world_size)
        self._audio = audio_column(data, options.audio, "--audio")
        self._transcript = Transcript(data, options.text, "--text")
        if self._transcript.is_bare_ids:
            raise InputError(
                f"{data.store}: a NeMo manifest holds text, and `{self._transcript.name}` has ids but no tokenizer "
                "to decode them with. Give the feature its `tokenizer`, or name another with --text."
            )
        if "train" in (options.splits or ()) and 0 < data.rows("train") < options.world_size:
            raise InputError(
                f"{data.store}: each of {options.world_size} ranks needs a tar, and there are {data.rows('train')} "
                "training clips. Lower --world-size."
            )
        self._audio_format = options.audio_format
        self._bucketed = data.manifest.buckets is not None and data.manifest.buckets.column == self._audio.name
        self._settings = Settings(self._audio, self._transcript.characters(), options)
        self._fields = self._extra_fields(data)

    def groups(self, split: str, shards: Sequence[Shard]) -> list[Group]:
        # NeMo would take each folder of a split that it evaluates on for a dataset of its own.
        if split != "train" or not self._bucketed:
            return [Group(split, [shard for bucket in by_bucket(shards) for shard in bucket])]
        # Each rank needs a tar of each bucket, so one with fewer clips than that joins the next, or else the last.
        merged: list[Group] = []
        for bucket in by_bucket(shards):
            if merged and merged[-1].rows < self.world_size:
                merged[-1].shards.extend(bucket)
            else:
                merged.append(Group(f"{split}/bucket{len(merged) + 1}", bucket))
        if merged[-1].rows < self.world_size:
            rest = merged.pop()
            merged[-1].shards.extend(rest.shards)
        return merged

    def files(self, part: Part) -> list[str]:
        folder, number = part.folder, part.number
        return [f"{folder}/audio_{number}.tar", f"{folder}/sharded_manifests/manifest_{number}.json"]

    def write(self, part: Part, blocks: Iterable[pa.RecordBatch], sinks: Sequence[Sink]) -> int:
        tar, row, rate = Tar(sinks[0]), 0, round(self._audio.rate or 0)
        for block in blocks:
            clips, transcripts = block[self._audio.name], block[self._transcript.name].to_pylist()
            extra = {key: json_values(block[name]) for name, key in self._fields.items()}
            files = clip_files(clips, self._audio, self._audio_format)
            for at, (file, samples) in enumerate(zip(files, lengths_of(clips).tolist(), strict=True)):
                name = f"{part.key(row)}.{self._audio_format}"
                tar.add(name, file)
                entry = {
                    "audio_filepath": name,
                    "duration": duration_of(samples, rate),
                    "text": self._transcript.text(transcripts[at]),
                    "shard_id": part.number,
                }
                sinks[1].write(json_bytes(entry | {key: values[at] for key, values in extra.items()}) + b"\n")
                row += 1
        tar.end()
        return row

    def joined(self, parts: Sequence[Part]) -> dict[str, list[str]]:
        return {
            f"{folder}/{MANIFEST}": [self.files(part)[1] for part in members]
            for folder, members in by_folder(parts).items()
        }

    def settings(self, parts: Sequence[Part], destination: Store) -> dict[str, str]:
        self.notes += self._settings.notes(parts, destination)
        return self._settings.files(parts, destination)

    def _extra_fields(self, data: Dataset) -> dict[str, str]:
        """The key in the manifest of each other column that has a place there."""
        exported = (self._audio.feature, self._transcript.name)
        others = [column for column in data.manifest.columns if column.feature not in exported]
        fields = {}
        for column in others:
            if column.layout != "ragged" and not column.codec:
                key = column.name
                while key in _NEMO_KEYS or (key != column.name and key in data.features):
                    key = f"source_{key}"
                fields[column.name] = key
        if left := list(dict.fromkeys(column.feature for column in others if column.name not in fields)):
            self.notes.append(f"A manifest has no place for {listed(left)}, so the export is without.")
        self.notes += [
            f"`{name}` is `{key}` in the manifests, since NeMo gives the name a meaning of its own."
            for name, key in fields.items()
            if name != key
        ]
        return fields


def duration_of(samples: int, rate: int) -> float:
    """NeMo reads `int(duration * rate)` samples, which for the nearest float can be one too few."""
    duration = samples / rate
    return duration if int(duration * rate) == samples else math.nextafter(duration, math.inf)
