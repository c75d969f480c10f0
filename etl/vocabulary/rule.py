"""How a vocabulary turns counts into ids."""

from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

# Used in place of an id for a row that must be rejected.
REFUSED = -1


@dataclass(frozen=True)
class VocabularyRule:
    name: str
    """The name in `Dataset.vocabulary`: usually the source column."""
    value_type: pa.DataType
    """A type that `canonical` returns."""
    first_id: int = 3
    missing_id: int = 1
    unknown_id: int = 2
    unknown_ids: int = 1
    """Values without an id are hashed over so many ids, from `unknown_id` on."""
    min_count: int = 1
    max_size: int | None = None
    order: Literal["count", "value"] = "count"
    """The order of the ids: by falling count with ties by value, or by value alone."""
    grows: bool = True
    """Whether a later build keeps the ids and adds further ones. Otherwise it fits the vocabulary afresh."""
    ceilings: tuple[int, ...] = ()
    """The cardinalities at which the stored id type changes. To grow past one, all rows are encoded again."""
    shared: str | None = None
    """Rules that give one name here have one vocabulary, and must differ in nothing but `name` and `grows`."""
    gives_counts: bool = False
    """In place of its id, a value gets the bits of its count as a float32."""
    refusal: str = "unseen value"
    """The reason for rejecting a row whose id is REFUSED."""
    remedy: str = "Raise `min_count` or set `max_size`."
    """The advice to give when the vocabulary does not fit in memory."""
