"""What every task of a build is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from etl.curation.curation import Curation
from etl.features.base import Encoder
from etl.features.state import FeatureState
from etl.rows.function import RowFunction
from etl.rows.transforms import RowTransforms
from etl.sources.base import Format
from etl.spec.model import Spec
from etl.storage.heartbeat import STAGING
from etl.storage.inventory import FOLDERS
from etl.storage.records import FileRef, Record
from etl.storage.splits import Identity
from etl.storage.store import Store
from etl.vocabulary.rule import VocabularyRule

if TYPE_CHECKING:
    from etl.pipeline.dedup.verdicts import DuplicateRows
    from etl.pipeline.joins.attach import Joined

# Making an encoder may load a tokenizer, so a worker keeps the encoders and rules of its last build.
_loaded: dict[str, tuple[list[Encoder], RowTransforms]] = {}


class SplitBoundaries(Record):
    """What the data has decided about the rows' splits, and about which rows are retained."""

    times: tuple[float, ...] = ()
    horizon: float | None = None
    exceptions: FileRef | None = None
    duplicates: str = ""
    """A digest of which rows are duplicates."""
    strata: dict[str, tuple[float, ...]] = {}  # noqa: RUF012
    """The cuts of a stratified segment of format 1."""


class BuildVocabulary(NamedTuple):
    """One vocabulary of the build, under the first feature that has it."""

    feature: str
    rule: VocabularyRule

    @property
    def counts_key(self) -> str:
        return f"counts/{self.feature}/{self.rule.name}"


@dataclass(frozen=True)
class BuildContext:
    attempt: str
    """A random id of this run of the build."""
    folder: str
    """The build's folder in the staging area. A rerun gets the same one."""
    spec: Spec = field(repr=False)
    format: Format
    schema: pa.Schema
    """The source columns that are read."""
    features: dict[str, FeatureState]
    """Each feature's options, inputs and assets, without a fit."""
    rule_inputs: pa.Schema
    function: RowFunction | None
    splits: tuple[str, ...]
    task_bytes: int
    index_bytes: int = 0
    """What the index of `decontaminate` takes in a worker. It is not part of `task_bytes`."""
    resumed: bool = False
    """An earlier attempt has left work."""
    closed_columns: bool = False
    """An earlier build has chosen every feature's columns, so no pattern takes one that turns up now."""
    inputs: FileRef | None = None
    """The stored list of the current segment's source files."""
    source: str = ""
    """Under `sources`: the name of the source that the current segment comes from."""
    rows: int = 0
    """The most rows that the segment will stage, or 0 if that is not known."""
    boundaries: SplitBoundaries = field(default_factory=SplitBoundaries)
    identity: Identity = field(default_factory=Identity)
    identity_schema: pa.Schema = field(default_factory=lambda: pa.schema([]))
    """The current segment's columns that are read only to tell rows apart."""
    lists_rows: bool = False
    """Whether segments keep row lists."""
    step_vocabularies: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)
    """By column of ids: the vocabulary that a step has staged."""
    step_state: FileRef | None = None
    curation: Curation = field(default_factory=Curation)
    duplicates: "DuplicateRows | None" = None
    """Drops the duplicates. None until the dedup stage has run."""
    joined: "Joined | None" = None
    """Adds the joined columns. None until the joins have run."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name in self.__dataclass_fields__}

    @cached_property
    def store(self) -> Store:
        return Store(self.spec.output, self.spec.storage_options)

    @cached_property
    def staging(self) -> Store:
        return Store(f"{self.spec.output}/{STAGING}/{self.folder}", self.spec.storage_options)

    @cached_property
    def pending(self) -> Store:
        return pending_store(self.spec, self.folder)

    @cached_property
    def dataset_store(self) -> Store:
        """For reading the dataset's files, whether they are still pending or not."""
        return _Layered(self.pending, self.store)

    @property
    def shard_store(self) -> Store:
        """Where shards are written. In a bucket that is their final place, since moving one would copy it."""
        return self.pending if self.store.is_local else self.store

    @property
    def ahead_bytes(self) -> int:
        """How many bytes a task prefetches from a bucket. On a disk it is 0, since the system reads ahead."""
        return 0 if self.store.is_local else self.task_bytes // 16

    def store_for(self, path: str) -> Store:
        """The store in which a task leaves a file with this path."""
        folder = path.partition("/")[0]
        if folder == "shards":
            return self.shard_store
        return self.dataset_store if folder in FOLDERS else self.staging

    def column(self, name: str) -> pa.Field:
        """A column as the features see it: from the rules, from a join or from the source."""
        if name in self.transforms.made:
            return pa.field(name, self.transforms.made[name])
        return (self.joined.schema if self.joined and name in self.joined.schema.names else self.schema).field(name)

    @property
    def encoders(self) -> list[Encoder]:
        return self._loaded()[0]

    @property
    def transforms(self) -> RowTransforms:
        return self._loaded()[1]

    @property
    def large_encoders(self) -> list[Encoder]:
        """The encoders whose values are staged apart from their rows. Packing needs the values themselves."""
        apart = self.store.is_local and self.spec.pack is None
        return [encoder for encoder in self.encoders if apart and encoder.needs.large_values]

    def remember(self, encoders: list[Encoder], transforms: RowTransforms) -> None:
        _loaded.clear()
        _loaded[self.attempt] = encoders, transforms

    @property
    def vocabularies(self) -> list[BuildVocabulary]:
        return self._vocabularies[0]

    @property
    def vocabulary_indices(self) -> dict[str, list[int]]:
        """By feature that has vocabularies: the index of each in `vocabularies`."""
        return self._vocabularies[1]

    @cached_property
    def _vocabularies(self) -> tuple[list[BuildVocabulary], dict[str, list[int]]]:
        vocabularies: list[BuildVocabulary] = []
        places: dict[object, int] = {}
        by_feature: dict[str, list[int]] = {}
        for encoder in self.encoders:
            for rule in encoder.vocabularies:
                place = places.setdefault(rule.shared or (encoder.name, rule.name), len(vocabularies))
                if place == len(vocabularies):
                    vocabularies.append(BuildVocabulary(encoder.name, rule))
                elif not rule.grows:
                    vocabularies[place] = vocabularies[place]._replace(
                        rule=replace(vocabularies[place].rule, grows=False)
                    )
                by_feature.setdefault(encoder.name, []).append(place)
        return vocabularies, by_feature

    def _loaded(self) -> tuple[list[Encoder], RowTransforms]:
        if (loaded := _loaded.get(self.attempt)) is None:
            encoders = [feature.encoder(name, self.dataset_store) for name, feature in self.features.items()]
            self.remember(*(loaded := (encoders, RowTransforms.for_inputs(self.spec, self.rule_inputs, self.function))))
        return loaded


class _Layered(Store):
    """Reads a file from the pending store, or else from the dataset."""

    def __init__(self, pending: Store, store: Store) -> None:
        super().__init__(pending.root, pending.options)
        self._below = store

    def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        try:
            return super().read(path, start, end)
        except FileNotFoundError:
            return self._below.read(path, start, end)

    def place(self, path: str) -> str:
        return self._below.place(path)


def pending_store(spec: Spec, folder: str) -> Store:
    """Files bound for the dataset, under the paths that they will have there. The commit puts them in place."""
    return Store(f"{spec.output}/{STAGING}/{folder}/pending", spec.storage_options)
