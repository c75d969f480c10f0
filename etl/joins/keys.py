"""Bring the keys of both sides of a join into one form, in which equal keys have equal bytes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from etl.joins.times import instants
from etl.parsing.floats import NARROW_FLOATS, widen_floats
from etl.parsing.typed import is_number, is_time
from etl.storage.arrays import offsets_of, to_arrow, to_numpy, with_validity
from etl.vocabulary.values import canonical_text, canonical_type, composed

KeyForm = Literal["integer", "text", "us", "ns"]


def key_form(ours: pa.Field, theirs: pa.Field, table: str) -> KeyForm:
    """The form in which two key columns are compared. Raises ValueError if they are of unlike kinds."""
    for field in (ours, theirs):
        if canonical_type(field.type) is None:
            raise ValueError(f"column `{field.name}` holds {field.type}, not single values")
    kinds = [field.type for field in (ours, theirs) if field.type != pa.null()]
    if len(set(map(_kind, kinds))) > 1:
        # Numbers become text, and not the other way, which would make one key of `007` and `7`.
        in_source = is_number(ours.type) or (is_time(theirs.type) and not is_time(ours.type))
        name, other = (ours.name, theirs.type) if in_source else (theirs.name, ours.type)
        raise ValueError(
            f"the source's `{ours.name}` holds {_kind(ours.type)} and `{theirs.name}` of `{table}` holds "
            f"{_kind(theirs.type)}, which never match. Convert one, as with `derive: {{{name}: cast({name} as "
            f"{'timestamp' if is_time(other) else 'text'})}}` in {'the spec' if in_source else f'`tables.{table}`'}, "
            "or declare its type if the format has `types`"
        )
    if any(map(is_time, kinds)):
        return "ns" if any(getattr(kind, "unit", None) == "ns" for kind in kinds) else "us"
    integers = [kind for kind in kinds if pa.types.is_integer(kind) and kind != pa.uint64()]
    others = [kind for kind in kinds if kind not in integers and not pa.types.is_floating(kind)]
    return "integer" if kinds == [pa.uint64()] * 2 or (integers and not others) else "text"


def canonical_keys(columns: Sequence[pa.Array], forms: Sequence[KeyForm]) -> pa.Array:
    """One int64 or binary value for each row's key. It is null if a part is missing, or can match nothing."""
    parts = [_canonical(column, form) for column, form in zip(columns, forms, strict=True)]
    if len(parts) == 1:
        return parts[0]
    # With its length before each text, `a`, `bc` differs from `ab`, `c`.
    pieces = [
        piece
        for part in parts
        for piece in (
            [_bytes(part)] if part.type == pa.int64() else [_bytes(to_arrow(np.diff(offsets_of(part)))), part]
        )
    ]
    return pc.binary_join_element_wise(*pieces, pa.scalar(b""))


def _kind(kind: pa.DataType) -> str:
    if is_time(kind):
        return "times with a zone" if getattr(kind, "tz", None) else "times without a zone"
    if is_number(kind):
        return "numbers"
    return "text" if kind == pa.string() else "bytes" if "binary" in str(kind) else str(kind)


def _canonical(values: pa.Array, form: KeyForm) -> pa.Array:
    if values.type == pa.null():
        return pa.nulls(len(values), pa.binary() if form == "text" else pa.int64())
    if form in ("us", "ns"):
        return with_validity(to_arrow(instants(values, form)), to_numpy(values.is_valid()))
    if form == "text":
        text = canonical_text(widen_floats(values) if values.type in NARROW_FLOATS else composed(values))
        return text.view(pa.binary())
    if not pa.types.is_floating(values.type):
        return values.view(pa.int64()) if values.type == pa.uint64() else values.cast(pa.int64())
    numbers = to_numpy(values.cast(pa.float64()))
    whole = to_numpy(values.is_valid()) & (numbers == np.trunc(numbers)) & (numbers >= -(2.0**63)) & (numbers < 2.0**63)
    return with_validity(to_arrow(np.where(whole, numbers, 0).astype(np.int64)), whole)


def _bytes(integers: pa.Array) -> pa.Array:
    return integers.view(pa.binary(integers.type.byte_width)).cast(pa.binary())
