"""What every task of a build is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from etl.features.base import Encoder
from etl.features.state import FeatureState
from etl.sources.base import Format
from etl.spec.model import Spec
from etl.storage.records import FileRef
from etl.storage.store import Store
from etl.vocabulary.rule import VocabularyRule

STAGING = "_staging"

# Building an encoder may mean loading a tokenizer, so a worker keeps those of the build that it last worked for.
_encoders: dict[str, list[Encoder]] = {}


@dataclass(frozen=True)
class Job:
    build: str
    spec: Spec = field(repr=False)
    format: Format
    schema: pa.Schema
    """The source columns that are read."""
    features: dict[str, FeatureState]
    """As planned: options, inputs and assets."""
    splits: tuple[str, ...]
    inputs: FileRef
    """The list of source files."""
    task_bytes: int
    source_vocabularies: Mapping[str, Sequence[FileRef]] = field(default_factory=dict)
    """What a set-up job staged for the source's columns of ids."""
    segment: int = 0
    """Which of a streaming build's segments the tasks are for."""

    @cached_property
    def store(self) -> Store:
        return Store(self.spec.output, self.spec.storage_options)

    @cached_property
    def staging(self) -> Store:
        return staging_store(self.spec, self.build)

    @cached_property
    def pending(self) -> Store:
        return pending_store(self.spec, self.build)

    @property
    def kept(self) -> Store:
        """Where the files that all segments share are: the assets, the vocabularies and the list of inputs."""
        return self.store if self.segment else self.pending

    @property
    def encoders(self) -> list[Encoder]:
        if (encoders := _encoders.get(self.build)) is None:
            encoders = [feature.encoder(name, self.kept) for name, feature in self.features.items()]
            self.remember(encoders)
        return encoders

    def remember(self, encoders: list[Encoder]) -> None:
        _encoders.clear()
        _encoders[self.build] = encoders

    @property
    def vocabularies(self) -> list[tuple[str, VocabularyRule]]:
        """Every vocabulary of the build with its feature's name. Its place in this list is its slot."""
        return [(encoder.name, rule) for encoder in self.encoders for rule in encoder.vocabularies]


def staging_store(spec: Spec, build: str) -> Store:
    return Store(f"{spec.output}/{STAGING}/{build}", spec.storage_options)


def pending_store(spec: Spec, build: str) -> Store:
    """Files bound for the dataset, under the paths that they will have there. The commit moves them."""
    return Store(f"{spec.output}/{STAGING}/{build}/pending", spec.storage_options)
