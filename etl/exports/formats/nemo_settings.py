"""The settings with which NeMo's two tarred loaders read an export."""

import json
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from etl.exports.options import ExportOptions
from etl.exports.parts import Part
from etl.storage.columns import Column
from etl.storage.store import Store

MANIFEST = "tarred_audio_manifest.json"
_DEFAULT_SECONDS = 200.0
_SHUFFLED_CLIPS = 2048
_EVALUATED = {"validation": "validation_ds", "test": "test_ds"}
# NeMo reads brackets as a range of files and a comma as a list, and OmegaConf a dollar as a variable.
_MISREAD = (*"()[]{}<>,$", "_OP_", "_CL_")


def by_folder(parts: Sequence[Part]) -> dict[str, list[Part]]:
    return {folder: list(members) for folder, members in groupby(parts, lambda part: part.folder)}


class Settings:
    def __init__(self, audio: Column, labels: list[str] | None, options: ExportOptions) -> None:
        self._audio, self._rate, self._labels = audio.name, round(audio.rate or 0), labels
        self._world_size, self._seconds = options.world_size, options.max_seconds or _DEFAULT_SECONDS

    def files(self, parts: Sequence[Part], destination: Store) -> dict[str, str]:
        folders = by_folder(parts)
        train = [folder for folder in folders.values() if folder[0].split == "train"]
        model: dict[str, Any] = {"sample_rate": self._rate} | ({"labels": self._labels} if self._labels else {})
        evaluated = {key: self._evaluated(folders[split]) for split, key in _EVALUATED.items() if split in folders}
        files = {}
        for name, loader in (("nemo.yaml", self._classic), ("nemo_lhotse.yaml", self._lhotse))[: 2 if train else 1]:
            dataset, trainer = loader(train) if train else ({}, {})
            settings = model | ({"train_ds": dataset} if train else {}) | evaluated
            files[name] = _yaml({"export_dir": str(destination), "model": settings, "trainer": trainer})
        return files

    def notes(self, parts: Sequence[Part], destination: Store) -> list[str]:
        notes = []
        if not destination.is_local:
            notes.append("NeMo opens manifests as local files. Copy or mount the export, and set `export_dir` to that.")
        elif found := [text for text in _MISREAD if text in destination.root]:
            notes.append(
                f"NeMo misreads `{found[0]}` in a path. Move or link the export, and set `export_dir` to that."
            )
        train = [folder for folder in by_folder(parts).values() if folder[0].split == "train"]
        if spare := max(steps := self._steps(train)) - min(steps):
            notes.append(
                f"Some ranks have up to {spare} more batches than others, and would wait for them forever. "
                "`limit_train_batches` leaves those out of each epoch. A higher --max-seconds avoids it."
            )
        return notes

    def _classic(self, buckets: list[list[Part]]) -> tuple[dict[str, Any], dict[str, Any]]:
        sizes = [self._even_batch_size(parts) for parts in buckets]
        dataset = self._tarred() | {"shuffle": True, "shuffle_n": _SHUFFLED_CLIPS, "tarred_shard_strategy": "scatter"}
        if len(buckets) == 1:
            dataset |= {"batch_size": sizes[0], "bucketing_batch_size": None} | _paths(buckets[0])
        else:
            dataset |= {"batch_size": 1, "bucketing_batch_size": sizes, "bucketing_strategy": "synced_randomized"}
            dataset |= {key: [[_paths(parts)[key]] for parts in buckets] for key in _paths(buckets[0])}
        return dataset, {"limit_train_batches": min(self._steps(buckets))}

    def _lhotse(self, buckets: list[list[Part]]) -> tuple[dict[str, Any], dict[str, Any]]:
        dataset = self._tarred() | {"use_lhotse": True, "shuffle": True, "batch_size": None}
        dataset |= {"batch_duration": self._seconds, "use_bucketing": len(buckets) > 1}
        if len(buckets) > 1:
            edges = sorted({self._longest_s(parts) for parts in buckets})[:-1]
            dataset |= {"num_buckets": len(edges) + 1, "bucket_duration_bins": edges}
        dataset["manifest_filepath"] = [[_numbered(parts, "sharded_manifests/manifest", "json")] for parts in buckets]
        dataset["tarred_audio_filepaths"] = [[_numbered(parts, "audio", "tar")] for parts in buckets]
        # This loader never ends, so an epoch is a number of steps.
        steps = min(self._steps(buckets))
        return dataset, {"use_distributed_sampler": False, "limit_train_batches": steps, "val_check_interval": steps}

    def _evaluated(self, parts: list[Part]) -> dict[str, Any]:
        # Every rank reads all: shares would differ by a batch at times, and NeMo's WER syncs the ranks at each.
        fixed = {"shuffle": False, "use_lhotse": False, "tarred_shard_strategy": "replicate"}
        return self._tarred() | fixed | {"batch_size": self._batch_size(parts)} | _paths(parts)

    def _tarred(self) -> dict[str, Any]:
        return {
            "is_tarred": True,
            "sample_rate": self._rate,
            **({"labels": "${model.labels}"} if self._labels else {}),
            # Stock configurations drop long clips, trim silence and rewrite the text.
            "min_duration": None,
            "max_duration": None,
            "trim_silence": False,
            "normalize_transcripts": False,
            # Each further worker ends on a short batch of its own, for which the epoch's length has no room.
            "num_workers": 1,
        }

    def _longest_s(self, parts: Sequence[Part]) -> float:
        return max(rows.shard.lengths[self._audio].max for part in parts for rows in part.ranges) / self._rate

    def _batch_size(self, parts: Sequence[Part]) -> int:
        return max(1, math.floor(round(self._seconds / self._longest_s(parts), 6)))

    def _shares(self, parts: Sequence[Part]) -> list[int]:
        """The number of clips of each rank, which reads consecutive tars of the bucket."""
        tars = len(parts) // self._world_size
        return [sum(part.rows for part in parts[first : first + tars]) for first in range(0, len(parts), tars)]

    def _even_batch_size(self, parts: Sequence[Part]) -> int:
        """The batch size, lowered by up to half if that gives every rank the same number of batches."""
        most, shares = self._batch_size(parts), set(self._shares(parts))
        even = (size for size in range(most, (most - 1) // 2, -1) if len({-(-clips // size) for clips in shares}) == 1)
        return next(even, most)

    def _steps(self, buckets: list[list[Part]]) -> list[int]:
        """Each rank's batches in an epoch."""
        steps = [0] * self._world_size
        for parts in buckets:
            size = self._even_batch_size(parts)
            steps = [before + -(-clips // size) for before, clips in zip(steps, self._shares(parts), strict=True)]
        return steps


def _paths(parts: Sequence[Part]) -> dict[str, str]:
    return {
        "manifest_filepath": f"${{export_dir}}/{parts[0].folder}/{MANIFEST}",
        "tarred_audio_filepaths": _numbered(parts, "audio", "tar"),
    }


def _numbered(parts: Sequence[Part], stem: str, extension: str) -> str:
    return f"${{export_dir}}/{parts[0].folder}/{stem}__OP_0..{len(parts) - 1}_CL_.{extension}"


def _yaml(settings: dict[str, Any], indent: str = "") -> str:
    """Write YAML with each value as JSON, so that no label is taken for a boolean or a number."""
    lines = []
    for key, value in settings.items():
        if value and isinstance(value, dict):
            lines.append(f"{indent}{key}:\n{_yaml(value, indent + '  ')}")
        elif value and isinstance(value, list) and isinstance(value[0], list):
            lines += [f"{indent}{key}:\n", *(f"{indent}  - {_json(item)}\n" for item in value)]
        else:
            lines.append(f"{indent}{key}: {_json(value)}\n")
    return "".join(lines)


def _json(value: Any) -> str:
    # JSON would write a character past U+FFFF as two escapes, which YAML does not join.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(char if char.isprintable() else f"\\U{ord(char):08x}" for char in text)
