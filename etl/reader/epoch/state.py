"""A reader's position, and the JSON form in which a checkpoint holds it."""

from collections.abc import Mapping
from typing import Any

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

    def __str__(self) -> str:
        return f"{self.uri}, version {self.version}, split `{self.split}` ({self.rows:,} rows, content {self.content})"


class Order(Record):
    """Everything but the dataset that the order of an epoch's rows depends on."""

    epoch: NonNegativeInt
    shuffle: bool
    seed: int
    lanes: PositiveInt
    window_blocks: PositiveInt
    # The most streams in which a bucket's segments are mixed. Without it, windows are made of whole blocks.
    streams: PositiveInt | None = None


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
