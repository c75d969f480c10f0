"""`etl.Dataset`: one version of a built dataset."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from etl.errors import InputError, listed, suggest
from etl.features.base import Encoder
from etl.features.state import FeatureState, FittedState, VocabularyFile
from etl.reader.batches import Batches
from etl.reader.collate import collate
from etl.storage.arrays import holds_nulls
from etl.storage.census import all_shards
from etl.storage.columns import allowing_nulls
from etl.storage.filesystems import Options
from etl.storage.manifest import Shard, read_manifest
from etl.storage.records import get_record, schema_from_text
from etl.storage.store import Store

if TYPE_CHECKING:
    from etl.features.transform import Transformer


@dataclass(frozen=True)
class FeatureInfo:
    """What a model needs to know of a feature to size itself."""

    name: str
    type: str
    columns: list[str]
    """The source columns, in the order of the batch's second axis."""
    layout: str
    dtype: str | None
    shape: tuple[int, ...]
    """Of one row; for a feature whose length varies, of one item."""
    cardinalities: list[int]
    """For each column with a vocabulary, its number of ids, reserved ones included."""
    statistics: dict[str, Any] = field(repr=False)
    """The fitted state. For numbers: `mean`, `std`, `min`, `max` and others, each a list by column."""
    options: dict[str, Any] = field(repr=False)


class Dataset:
    """The newest complete version at `uri`, or the one asked for. It never changes under the reader."""

    def __init__(
        self, uri: str | os.PathLike[str], version: int | None = None, *, storage_options: Options | None = None
    ) -> None:
        self.store = Store(uri, storage_options)
        self.manifest = read_manifest(self.store, version)

    def __repr__(self) -> str:
        return f"Dataset({str(self.store)!r}, version={self.version})"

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
        """Sound records that the spec left out, by reason."""
        return self.manifest.accounts.filtered

    def rows(self, split: str = "train") -> int:
        """The split's rows, as stored."""
        return sum(shard.rows for shard in self._shards_of(split))

    def shards(self, split: str = "train") -> list[str]:
        """URIs of the split's Arrow IPC files, in stored order."""
        return [self.store.uri(shard.path) for shard in self._shards_of(split)]

    def rejected_files(self) -> list[str]:
        """URIs of Parquet files that list each rejected record: its `file`, `row`, `reason` and `detail`."""
        return [self.store.uri(ref.path) for segment in self.manifest.segments for ref in segment.rejected]

    @cached_property
    def features(self) -> dict[str, FeatureInfo]:
        columns = {column.name: column for column in self.manifest.columns}
        return {
            name: FeatureInfo(
                name=name,
                type=feature.options["type"],
                columns=schema_from_text(feature.inputs).names,
                layout=columns[name].layout,
                dtype=columns[name].dtype,
                shape=columns[name].shape,
                cardinalities=list(feature.fitted.cardinalities or feature.state.get("cardinalities", ())),
                statistics=feature.state,
                options=feature.options,
            )
            for name, feature in self.fitted_state.features.items()
        }

    @cached_property
    def fitted_state(self) -> FittedState:
        if self.manifest.fit is None:
            return FittedState(features={})
        return get_record(self.store, self.manifest.fit, FittedState)

    def vocabulary(self, feature: str, column: str | None = None) -> list[Any]:
        """Values indexed by id, with None at the reserved ids. `column` may be left out if there is only one."""
        from etl.vocabulary.values import to_python

        state = self._feature(feature)
        if "cardinalities" in state.state and (given := self._encoder(feature).given_vocabulary()) is not None:
            return given
        file = self._vocabulary_file(feature, column)
        return [None] * file.first_id + to_python(file.read(self.store))

    def decode(self, feature: str, ids: Iterable[int]) -> str:
        """The text of one row's token ids, special tokens included. Negative ones, as in `labels`, are skipped."""
        if feature not in self._vocabularies:
            self._vocabularies[feature] = (
                self.vocabulary(feature) if len(self._feature(feature).vocabularies) == 1 else None
            )
        text = self._encoder(feature).decode([int(n) for n in ids if n >= 0], self._vocabularies[feature])
        if text is None:
            raise InputError(f"{self.store}: feature `{feature}` has no tokenizer to decode with.")
        return text

    def frequencies(self, feature: str, column: str | None = None) -> np.ndarray:
        """How often each value of `vocabulary` occurs in the training split, indexed by id. Reserved ids have 0."""
        return self._vocabulary_file(feature, column).counts(self.store)

    def transform(
        self,
        rows: Mapping[str, Any] | Sequence[Mapping[str, Any]] | pa.Table | pa.RecordBatch,
        *,
        features: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """Raw rows as one batch, encoded exactly as this version's shards were before any packing.

        Labels and copies whose columns are absent are left out; any other absent column is a missing value.
        No row is dropped: filters are skipped, and a row that a build would reject raises InputError.
        `features` names the only ones to encode, as where a clip has no transcript yet.
        """
        if features is not None and (isinstance(features, str) or not [self._feature(name) for name in features]):
            raise InputError(f"`features` must be a list of one or more names, not {features!r}.")
        stored, packing = self._transformer(rows, features), self.manifest.packing
        columns = [
            allowing_nulls(column) if holds_nulls(stored.column(column.name)) else column
            for column in (packing.columns if packing else self.manifest.columns)
            if column.name in stored.schema.names
        ]
        return collate(stored, columns)

    def batches(self, split: str = "train", **options: Any) -> Batches:
        """NumPy batches, with the options and methods of `etl.torch.Loader` but for `device`."""
        return Batches(self.uri, split, **{"version": self.version, "storage_options": self.storage_options, **options})

    def __getstate__(self) -> dict[str, Any]:
        return {"store": self.store, "manifest": self.manifest}

    @cached_property
    def _transformer(self) -> "Transformer":
        # Imported on use: reading needs no compiler.
        from etl.features.transform import Transformer

        return Transformer(self.fitted_state, self.store)

    @cached_property
    def _shards(self) -> list[Shard]:
        return all_shards(self.store, self.manifest)

    @cached_property
    def _encoders(self) -> dict[str, Encoder]:
        return {}

    @cached_property
    def _vocabularies(self) -> dict[str, list[Any] | None]:
        return {}

    def _feature(self, name: str) -> FeatureState:
        features = self.fitted_state.features
        if name not in features:
            raise InputError(f"{self.store}: there is no feature `{name}`. {suggest(name, features)}")
        return features[name]

    def _encoder(self, feature: str) -> Encoder:
        if feature not in self._encoders:
            self._encoders[feature] = self._feature(feature).encoder(feature, self.store)
        return self._encoders[feature]

    def _vocabulary_file(self, feature: str, column: str | None) -> VocabularyFile:
        files = {file.name: file for file in self._feature(feature).vocabularies}
        if not files:
            raise InputError(f"{self.store}: feature `{feature}` has no vocabulary.")
        if column is None and len(files) > 1:
            raise InputError(f"{self.store}: feature `{feature}` has several columns. Name one: {listed(list(files))}.")
        if column is not None and column not in files:
            raise InputError(f"{self.store}: feature `{feature}` has no column `{column}`. {suggest(column, files)}")
        return next(iter(files.values())) if column is None else files[column]

    def _shards_of(self, split: str) -> list[Shard]:
        if split not in self.manifest.splits:
            raise InputError(f"{self.store}: there is no split `{split}`. {suggest(split, self.manifest.splits)}")
        return [shard for shard in self._shards if shard.split == split]
