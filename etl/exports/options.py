"""What an export is asked for, checked before anything is written."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from etl.dataset import Dataset
from etl.errors import InputError, suggest
from etl.options import parse_size
from etl.reader.arguments import seconds, whole
from etl.storage.filesystems import Options
from etl.storage.heartbeat import STAGING

FORMATS = ("parquet", "webdataset", "nemo")
AUDIO_FORMATS = ("flac", "wav")
_ONLY_FOR = {"spread": "parquet", "audio": "nemo", "text": "nemo", "max_seconds": "nemo"}


@dataclass(frozen=True)
class ExportOptions:
    to: str
    splits: tuple[str, ...]
    file_bytes: int
    world_size: int
    audio_format: str
    spread: bool
    audio: str | None
    text: str | None
    max_seconds: float | None

    @classmethod
    def checked(
        cls,
        data: Dataset,
        *,
        to: str,
        splits: Sequence[str] | None,
        file_size: int | str,
        world_size: int,
        audio_format: str,
        spread: bool,
        audio: str | None,
        text: str | None,
        max_seconds: float | None,
    ) -> Self:
        if data.vocabulary_version is not None:
            raise InputError("An export has the ids as they are stored. Give a Dataset without `vocabulary_version`.")
        if to not in FORMATS:
            raise InputError(f"--to: there is no format `{to}`. {suggest(str(to), FORMATS)}")
        if audio_format not in AUDIO_FORMATS:
            raise InputError(f"--audio-format: `{audio_format}` is neither `flac` nor `wav`.")
        options = cls(
            to=to,
            splits=_splits(data, splits),
            file_bytes=_file_bytes(file_size),
            world_size=whole("--world-size", world_size),
            audio_format=audio_format,
            spread=bool(spread),
            audio=audio,
            text=text,
            max_seconds=None if max_seconds is None else seconds("--max-seconds", max_seconds),
        )
        for name, own in _ONLY_FOR.items():
            if getattr(options, name) and own != to:
                raise InputError(f"--{name.replace('_', '-')} goes with `--to {own}`, not with `{to}`.")
        return options


def opened(
    uri: str | os.PathLike[str] | Dataset, storage_options: Options | None = None, version: int | None = None
) -> Dataset:
    """The dataset at a URI, or a given one, with any of its settings replaced."""
    if not isinstance(uri, Dataset):
        return Dataset(uri, version, storage_options=storage_options)
    return Dataset(
        uri.uri,
        uri.version if version is None else version,
        vocabulary_version=uri.vocabulary_version,
        storage_options=storage_options or uri.storage_options,
    )


def _splits(data: Dataset, given: Sequence[str] | None) -> tuple[str, ...]:
    wanted = data.splits if given is None else [given] if isinstance(given, str) else list(given)
    if not sum(map(data.rows, wanted)):
        raise InputError(f"{data.store}: there is nothing to export, as the chosen splits have no rows.")
    if STAGING in wanted:
        raise InputError(f"{data.store}: an export works in a folder `{STAGING}`, so no split can have that name.")
    return tuple(split for split in data.splits if split in wanted)


def _file_bytes(size: int | str) -> int:
    try:
        size_bytes = parse_size(size)
    except ValueError as error:
        raise InputError(f"--file-size: {error}.") from None
    if size_bytes < 1024:
        raise InputError(f"--file-size: {size_bytes} bytes is too small. Write it with a unit, like `256MiB`.")
    return size_bytes
