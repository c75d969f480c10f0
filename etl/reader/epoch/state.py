"""A reader's position, and the JSON form in which a checkpoint holds it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, PositiveInt, ValidationError

from etl.errors import InputError
from etl.storage.records import Record, first_problem

# Raise this with any change to the meaning of a key or to the order, and keep reading the older ones.
STATE_FORMAT = 2


class Identity(Record):
    """The data that a state was saved from. `uri` is only for messages, so that a copied folder resumes."""

    uri: str
    split: str
    version: PositiveInt
    content: str
    rows: NonNegativeInt
    source: str | None = None

    def __str__(self) -> str:
        part = f"split `{self.split}`" + (f" of `{self.source}`" if self.source else "")
        return f"{self.uri}, version {self.version}, {part} ({self.rows:,} rows, content {self.content})"


class Pooling(NamedTuple):
    """A bucket's steps as the epoch began, and the pools among which they are divided."""

    steps: NonNegativeInt
    pools: NonNegativeInt


class Order(Record):
    """Everything but the dataset that the order of an epoch's rows depends on."""

    epoch: NonNegativeInt
    shuffle: bool
    seed: int
    lanes: PositiveInt
    window_blocks: PositiveInt
    # The most streams in which a bucket's segments are mixed. Without it, windows are made of whole blocks.
    streams: PositiveInt | None = None
    # One for each bucket, where rows are sorted by length in pools. Under weights they are not.
    pools: tuple[Pooling, ...] = ()


class Earlier(Order):
    """An unweighted epoch that was resumed under weights, and how far it had come."""

    consumed: tuple[NonNegativeInt, ...]


Ranges = tuple[tuple[NonNegativeInt, NonNegativeInt], ...]


class Place(NamedTuple):
    """How far a weighted loader is in one bucket of one source."""

    # Rows delivered, over all passes.
    taken: NonNegativeInt = 0
    # The rows of this pass's order that were unread when rows were last dealt. Empty between passes.
    unread: Ranges = ()
    # How many of those were dealt to the lanes, and how many each lane has left.
    dealt: NonNegativeInt = 0
    left: tuple[NonNegativeInt, ...] = ()


class Mix(Record):
    """A weighted loader's position. Lists are by source, and then by bucket."""

    # A digest of each source's shards.
    sources: dict[str, str]
    # As in `Order`, for the order of each pass.
    window_blocks: PositiveInt
    streams: PositiveInt
    earlier: Earlier | None = None
    # What the plan was made for: the sources' proportions of rows, and the rows of an epoch and of each bucket's steps.
    parts: tuple[NonNegativeInt, ...]
    epoch_rows: NonNegativeInt
    step_rows: tuple[PositiveInt, ...]
    # The plan's rows, and whether they are a whole epoch or the rest of one.
    rows: NonNegativeInt
    whole: bool
    # When the plan began: each source's shortfall, in rows times the sum of `parts`, and the rows taken.
    owed: tuple[int, ...]
    begun: tuple[tuple[NonNegativeInt, ...], ...]
    places: tuple[tuple[Place, ...], ...]


class State(Order):
    format: int = STATE_FORMAT
    dataset: Identity
    # Batches delivered in this epoch.
    step: NonNegativeInt
    # Rows delivered in this epoch by all ranks, for each bucket. Lanes take turns, so this gives each lane's too.
    consumed: tuple[NonNegativeInt, ...]
    # True from the last batch of an epoch until the first of the next, to which `epoch` already refers.
    between_epochs: bool = False
    # In the first epoch of following a build: that build, and how many of its versions came before `dataset`.
    # `dataset` and `consumed` are then of the rows that this version added.
    build: str | None = None
    segment: NonNegativeInt | None = None
    mix: Mix | None = None


def parse_state(saved: Any) -> State:
    found = saved.get("format") if isinstance(saved, Mapping) else None
    if not isinstance(found, int) or found < 1:
        raise InputError("This is not a loader's state (it has no `format` number). Pass what `state_dict()` returned.")
    if found > STATE_FORMAT:
        raise InputError(
            f"The loader state has format {found}, newer than this release reads ({STATE_FORMAT}). Upgrade shard-etl."
        )
    try:
        return State.model_validate(dict(saved))
    except ValidationError as error:
        raise InputError(f"The loader state is damaged: {first_problem(error)}") from None
