"""`etl.Dataset`: one version of a built dataset."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from etl.errors import InputError, suggest
from etl.features.state import FittedState
from etl.frames import Framer
from etl.reader.arguments import Count, checked
from etl.reader.batches import Batches
from etl.reader.catalog import Catalog
from etl.serving.preprocessor import Preprocessor
from etl.serving.saved import Saved
from etl.storage.columns import Column
from etl.storage.filesystems import Options
from etl.storage.inventory import all_shards
from etl.storage.manifest import Accounts, Shard, read_manifest
from etl.storage.records import get_record
from etl.storage.store import Store


class Dataset(Preprocessor):
    """The newest complete version at `uri`, or the one asked for. Later builds do not change it.

    With `vocabulary_version`, ids that are newer than that version become "unknown", for a model that is as old.
    """

    def __init__(
        self,
        uri: str | os.PathLike[str],
        version: int | None = None,
        *,
        vocabulary_version: int | None = None,
        storage_options: Options | None = None,
    ) -> None:
        self.store = Store(uri, storage_options)
        self.manifest = read_manifest(self.store, version)
        self.vocabulary_version = checked("vocabulary_version", vocabulary_version, Count | None)

    @property
    def uri(self) -> str:
        return self.store.root

    @property
    def storage_options(self) -> Options:
        return self.store.options

    @property
    def version(self) -> int:
        return self.manifest.version

    @property
    def splits(self) -> list[str]:
        return list(self.manifest.splits)

    @property
    def rejected(self) -> dict[str, int]:
        """Bad records that the build set aside, by reason."""
        return self.manifest.accounts.rejected

    @property
    def filtered(self) -> dict[str, int]:
        """Valid records that the spec left out, by reason."""
        return self.manifest.accounts.filtered

    @property
    def source_accounts(self) -> dict[str, Accounts]:
        """For each of the spec's `sources`: the records `read`, `kept`, `filtered` and `rejected`, and more."""
        return self.manifest.source_accounts

    def rows(self, split: str = "train", source: str | None = None) -> int:
        """The split's rows, as stored, or those of one of the spec's `sources`."""
        if source is not None:
            return sum(Catalog(self.store, self.manifest, split, source=source).bucket_rows)
        return sum(shard.rows for shard in self._shards_of(split))

    def shards(self, split: str = "train") -> list[str]:
        """URIs of the split's Arrow IPC files, in stored order."""
        return [self.store.uri(shard.path) for shard in self._shards_of(split)]

    def rejected_files(self) -> list[str]:
        """URIs of Parquet files that list each rejected record: its `file`, `row`, `reason` and `detail`."""
        return [self.store.uri(ref.path) for segment in self.manifest.segments for ref in segment.rejected]

    def duplicate_files(self) -> list[str]:
        """URIs of Parquet files that list each row that `dedup` dropped: its `file`, `row` and `reason`, and the
        `survivor_file` and `survivor_row` that were kept in its place."""
        duplicates = self.manifest.duplicates
        return [self.store.uri(ref.path) for ref in duplicates.lists(self.store)] if duplicates else []

    def batches(self, split: str = "train", **options: Any) -> Batches:
        """NumPy batches, with the options and methods of `etl.torch.Loader` but for `device`."""
        defaults = {name: getattr(self, name) for name in ("version", "vocabulary_version", "storage_options")}
        return Batches(self.uri, split, **(defaults | options))

    def frames(self, split: str = "train", *, rows: int = 65536, **options: Any) -> Batches:
        """pandas frames of at most `rows` encoded rows, with the other options and the methods of `batches`.

        A `columns` feature is spread under its source columns' names. `transform` gets the frame.
        """
        if "batch_size" in options:
            raise InputError("`frames` takes `rows`, not `batch_size`.")
        framer = Framer(self.features, self.manifest.columns, options.pop("transform", None))
        return self.batches(split, batch_size=checked("rows", rows, Count), transform=framer, **options)

    @cached_property
    def _saved(self) -> Saved:  # type: ignore[override]
        manifest = self.manifest
        return Saved(
            version=manifest.version,
            vocabulary_version=self.vocabulary_version,
            columns=manifest.packing.columns if manifest.packing else manifest.columns,
            state=get_record(self.store, manifest.fit, FittedState) if manifest.fit else FittedState(features={}),
        )

    @property
    def _batched_columns(self) -> Sequence[Column]:
        return self.manifest.columns

    @cached_property
    def _shards(self) -> list[Shard]:
        return all_shards(self.store, self.manifest)

    def _shards_of(self, split: str) -> list[Shard]:
        if split not in self.manifest.splits:
            raise InputError(f"{self.store}: there is no split `{split}`. {suggest(split, self.manifest.splits)}")
        return [shard for shard in self._shards if shard.split == split]
