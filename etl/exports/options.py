"""The options of an export, validated before anything is written."""

import os
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from etl.dataset import Dataset
from etl.errors import InputError, suggest
from etl.options import Real, parse_size
from etl.spec.run_options import CallOptions, Positive, SizeText, flag_of, must_be
from etl.storage.filesystems import Options
from etl.storage.heartbeat import STAGING

FORMATS = ("parquet", "webdataset", "nemo", "megatron")
_MEGATRON_FLAGS = ("append_eod", "allow_cut", "drop_mask")
_ONLY_FOR = {
    **dict.fromkeys(("file_size", "world_size", "audio_format"), ("parquet", "webdataset", "nemo")),
    "spread": ("parquet",),
    "audio": ("nemo",),
    "text": ("nemo", "megatron"),
    "max_seconds": ("nemo",),
    **dict.fromkeys(_MEGATRON_FLAGS, ("megatron",)),
}
FILE_OPTIONS = tuple(_ONLY_FOR)

Seconds = Annotated[Real, Field(gt=0), must_be("a number of seconds above 0")]
Names = Annotated[tuple[str, ...], BeforeValidator(lambda names: [names] if isinstance(names, str) else names)]


class ExportOptions(CallOptions):
    to: str
    splits: Names | None = None
    file_size: SizeText = Field("256MiB", title="SIZE", description="About the most that one file holds.")
    world_size: Positive = Field(1, title="N", description="Make files that so many ranks share evenly.")
    audio_format: str = Field("flac", title="FORMAT", description="Of clips: flac or wav.")
    spread: bool = Field(False, description="parquet: give each of a feature's `columns` a column of its own.")
    audio: str | None = Field(None, title="FEATURE", description="nemo: the clips, if several could be.")
    text: str | None = Field(
        None, title="FEATURE", description="nemo: the feature of transcripts. megatron: the feature of tokens."
    )
    max_seconds: Seconds | None = Field(
        None, title="S", description="nemo: the audio in a batch, for the settings. 200 by default."
    )
    append_eod: bool = Field(False, description="megatron: add EOS also to chats, cut pieces and `eos: false`.")
    allow_cut: bool = Field(False, description="megatron: export the pieces of documents that the build has cut.")
    drop_mask: bool = Field(False, description="megatron: export a feature with a loss mask, to train on all tokens.")

    @field_validator("to")
    @classmethod
    def _known_format(cls, to: str) -> str:
        if to not in FORMATS:
            raise ValueError(f"there is no format `{to}`. {suggest(to, FORMATS)}")
        return to

    @field_validator("audio_format")
    @classmethod
    def _known_audio_format(cls, name: str) -> str:
        if name not in ("flac", "wav"):
            raise ValueError(f"`{name}` is neither `flac` nor `wav`")
        return name

    @field_validator("file_size")
    @classmethod
    def _large_enough(cls, size: str) -> str:
        if parse_size(size) < 1024:
            raise ValueError(f"{parse_size(size)} bytes is too small. Write it with a unit, like `256MiB`")
        return size

    @model_validator(mode="after")
    def _fit_the_format(self) -> Self:
        for name, needed in _ONLY_FOR.items():
            if getattr(self, name) != type(self).model_fields[name].default and self.to not in needed:
                formats = " or ".join(f"`--to {to}`" for to in needed)
                raise ValueError(f"{flag_of(name)} goes with {formats}, not with `{self.to}`")
        return self

    def for_dataset(self, data: Dataset) -> Self:
        """Check that `data` can be exported, and return these options with `splits` filled in, in its order."""
        if data.vocabulary_version is not None:
            raise InputError("An export has the ids as they are stored. Give a Dataset without `vocabulary_version`.")
        wanted = data.splits if self.splits is None else self.splits
        if not sum(map(data.rows, wanted)):
            raise InputError(f"{data.store}: there is nothing to export, as the chosen splits have no rows.")
        if STAGING in wanted:
            raise InputError(f"{data.store}: an export works in a folder `{STAGING}`, so no split can have that name.")
        return self.model_copy(update={"splits": tuple(split for split in data.splits if split in wanted)})

    def fingerprint(self) -> dict[str, Any]:
        """The options as `_export.json` digests them. Changing a key or the order would orphan finished exports."""
        first = {"to": self.to, "splits": self.splits, "file_bytes": parse_size(self.file_size)}
        unused = () if self.to == "megatron" else _MEGATRON_FLAGS
        return first | self.model_dump(exclude={"to", "splits", "file_size", *unused})


def open_dataset(
    uri: str | os.PathLike[str] | Dataset, storage_options: Options | None = None, version: int | None = None
) -> Dataset:
    """Open the dataset at `uri`. A `Dataset` is opened again, with `storage_options` and `version` if given."""
    if not isinstance(uri, Dataset):
        return Dataset(uri, version, storage_options=storage_options)
    return Dataset(
        uri.uri,
        uri.version if version is None else version,
        vocabulary_version=uri.vocabulary_version,
        storage_options=storage_options or uri.storage_options,
    )
