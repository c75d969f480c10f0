"""How a stored column becomes a batch entry, said without naming a feature type."""

from typing import Literal

import pyarrow as pa

from etl.storage.records import FileRef, Record

# The label that a loss leaves out, in PyTorch and transformers.
UNTRAINED = -100


class IdHistory(Record):
    """How one vocabulary has grown, so that an older model can read newer rows."""

    # The number of ids, by each version in which it changed. The first version is the one that fitted it.
    sizes: dict[int, int]
    # The id that replaces one that a model does not know.
    unknown: int
    # With several unknown ids: the vocabulary's file, whose column `fallback` gives the one for each value.
    fallbacks: FileRef | None = None
    # Once an id has passed to another value: the vocabulary's file, whose column `since` gives the version of that.
    reassigned: FileRef | None = None


class Column(Record):
    """One column of the shards.

    `fixed` gives an array of shape `[B, *shape]`. `ragged` is a list a row, and gives `[B, longest, *shape]` with
    `<name>_length` beside it. `object` gives a Python list.
    """

    name: str
    feature: str
    layout: Literal["fixed", "ragged", "object"]
    # The NumPy type in a batch, which may be wider than the stored one.
    dtype: str | None = None
    shape: tuple[int, ...] = ()
    # A column that is padded with `UNTRAINED` is a target, and holds only that in a row that must not count.
    pad: int | float = 0
    # What to multiply by after the cast.
    scale: float | None = None
    # For images, whose 8-bit pixels a batch has as `(pixel / 255 - mean) / std`: a value for each channel.
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    # Items a second of a ragged column that is a signal.
    rate: float | None = None
    # How each row is encoded, where it is not stored as its items.
    codec: str | None = None
    # What a ragged column gives beside its items, with the batch key of each: `length`, `labels`, `attention_mask`,
    # `completion_mask` (`mask` as int64) or `position_ids`. By default its length alone. `items` renames its own key.
    keys: dict[str, str] | None = None
    # The name of a column with a boolean for each item: whether it is a label. By default all are.
    mask: str | None = None
    # A second ragged column, with a `mask` if this one has one. Its rows go under this one's, which gives `[2B, T]`.
    below: str | None = None
    # Where rows are packed, a column with the lengths of the documents in each.
    documents: str | None = None
    # For fitted ids: one entry for each position in the last axis, or one for all.
    ids: tuple[IdHistory, ...] = ()
    # For ids that a batch shows as one-hot vectors: the number of ids at each position.
    one_hot: tuple[int, ...] | None = None
    # Whether only `train` has values in it, or only the other splits. Elsewhere it holds `pad`, and is in no batch.
    only_in: Literal["train", "held_out"] | None = None

    def is_in(self, split: str) -> bool:
        return self.only_in in (None, "train" if split == "train" else "held_out")


def describe(name: str, feature: str, kind: pa.DataType) -> Column:
    """The plain reading of an Arrow type: numbers and times as arrays, lists of them padded, the rest as objects."""
    ragged = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    item = kind.value_type if ragged else kind
    shape = []
    while pa.types.is_fixed_size_list(item):
        shape.append(item.list_size)
        item = item.value_type
    dtype = numpy_dtype(item)
    if dtype is None or (ragged and pa.types.is_temporal(item)):
        return Column(name=name, feature=feature, layout="object")
    return Column(name=name, feature=feature, layout="ragged" if ragged else "fixed", dtype=dtype, shape=tuple(shape))


def numpy_dtype(kind: pa.DataType) -> str | None:
    if pa.types.is_boolean(kind):
        return "bool"
    if pa.types.is_integer(kind):
        return str(kind)
    if pa.types.is_floating(kind):
        return f"float{kind.bit_width}"
    if pa.types.is_timestamp(kind):
        return f"datetime64[{kind.unit}]"
    if pa.types.is_duration(kind):
        return f"timedelta64[{kind.unit}]"
    if pa.types.is_date(kind):
        return "datetime64[D]" if pa.types.is_date32(kind) else "datetime64[ms]"
    return None
