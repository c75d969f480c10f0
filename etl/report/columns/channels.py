"""Channels: the series of values that the report charts, usually one for each source column.

Channels are derived from the manifest's columns and the fitted state, so a plug-in feature type has them too.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any, Literal, NamedTuple

import numpy as np

from etl.dataset import Dataset
from etl.errors import DatasetError, InputError, MissingExtraError
from etl.features.registry import FEATURES
from etl.reader.tokens import helper_columns
from etl.report.columns.entries import Entries
from etl.report.figures import figure
from etl.serving.preprocessor import FeatureInfo
from etl.storage.columns import Column
from etl.storage.pixels import holds_pixels

MISSING, UNKNOWN = "missing", "unknown"
# A vector with more positions than this is charted as one series.
_MAX_POSITIONS = 16
_MAX_NAMED = 500


class Name(NamedTuple):
    text: str
    reserved: bool = False
    training_count: int | None = None


@dataclass(frozen=True)
class Channel:
    name: str
    column: Column
    kind: Literal["numbers", "ids", "objects", "length", "variety", "brightness"]
    """`variety` is the number of different ids in a row, and `brightness` the mean of an image's pixels."""
    position: int | None = None
    """The position in the column's last axis. None takes all positions as one series."""
    unit: str = ""
    raw: Callable[[np.ndarray], np.ndarray] | None = None
    """Maps stored numbers back to the source's scale."""
    names: Callable[[Sequence[int]], list[Name]] | None = None
    max_named: int | None = _MAX_NAMED
    """The most ids that can be named cheaply. None for no limit."""
    reserved_below: int = 0
    ids: int | None = None
    in_order: bool = False
    """Whether the ids' order means something, as that of bins does."""
    is_text: bool = False
    source: str | None = None
    """The source's column, if it comes from just one."""


def channels_of(data: Dataset, lacks: list[str]) -> list[Channel]:
    """Return the channels of `data`, and add a sentence to `lacks` for each feature that cannot be decoded here."""
    manifest, found = data.manifest, list[Channel]()
    unpacked = {column.name: column for column in manifest.packing.columns} if manifest.packing else {}
    for column in (column for column in manifest.columns if column.name not in helper_columns(manifest.columns)):
        info = data.features.get(column.feature)
        if holds_pixels(column):
            # Encoded images would all have to be decoded.
            found += [] if column.codec else [Channel("brightness", column, "brightness", unit="levels of 255")]
            continue
        # Skip a text feature's further columns, such as the token types of a pair.
        if info and info.kind == "text" and info.name != column.name:
            continue
        decoded = _decoded(data, info, lacks) if info and info.name == column.name else None
        if unpacked.get(column.name, column).layout == "ragged" or column.codec:
            unit = "seconds" if column.rate else "tokens" if isinstance(decoded, str) else "items"
            below = [other for other in manifest.columns if other.name == column.below]
            names = ("length of chosen", "length of rejected") if below else ("length",)
            found += (
                Channel(name, measured, "length", unit="frames" if column.layout == "fixed" else unit)
                for name, measured in zip(names, [column, *below], strict=True)
            )
        if not (column.rate or column.codec):
            found += (
                replace(channel, source=_source(info, channel)) for channel in _items(data, column, info, decoded)
            )
    return found


def _source(info: FeatureInfo | None, channel: Channel) -> str | None:
    if info is None or info.name != channel.column.name or not info.columns or channel.kind == "variety":
        return None
    if len(info.columns) == 1:
        return info.columns[0]
    per_column, remainder = divmod(prod(channel.column.shape), len(info.columns))
    return None if channel.position is None or remainder else info.columns[channel.position // per_column]


def _decoded(data: Dataset, info: FeatureInfo, lacks: list[str]) -> Any:
    """Decode zero values, to learn whether the feature gives text or numbers. None if it needs or has no decoder."""
    if data.fitted_state.features[info.name].vocabularies and "tokenizer" not in info.options:
        return None
    try:
        return data.decode(info.name, [], info.columns[0] if info.columns else None)
    except InputError:
        return None
    except (MissingExtraError, DatasetError) as error:
        if isinstance(error, DatasetError) and "not installed" not in str(error):
            raise
        # Signals are shown as they are stored in any case.
        if info.kind != "audio":
            cause = str(error).removeprefix(f"{data.store}: ")
            lacks.append(f"`{info.name}` is shown as it is stored, and not decoded: {cause}")
        return None


def _items(data: Dataset, column: Column, info: FeatureInfo | None, decoded: Any) -> Iterator[Channel]:
    if column.layout == "object":
        yield Channel(column.name, column, "objects")
        return
    is_main, width = info is not None and info.name == column.name, prod(column.shape)
    labels = _labels(info, column, width)
    if info and is_main and info.cardinalities and np.dtype(column.dtype).kind in "iu":
        per_position = len(info.cardinalities) == width
        for position, size in enumerate(info.cardinalities if per_position else info.cardinalities[:1]):
            items = "tags" if info.options.get("tags") else "tokens"
            name = items if isinstance(decoded, str) else labels[position] if per_position and labels else column.name
            channel = Channel(
                name, column, "ids", position if per_position else None, ids=size, is_text=isinstance(decoded, str)
            )
            yield _named(data, info, channel, position)
        if not per_position and column.layout == "fixed":
            yield Channel("different values in a row", column, "variety")
        return
    unit = {"M": "time", "m": "seconds"}.get(np.dtype(column.dtype).kind, "")
    scale = "the batch's scale" if info and is_main and info.kind != "copy" else ""
    if not labels:
        yield Channel(f"all {width:,} places", column, "numbers", unit=unit or scale)
    for position, label in enumerate(labels):
        inverts = info and isinstance(decoded, np.ndarray) and labels == info.columns
        raw = partial(data.decode, column.name, column=label) if inverts else None
        yield Channel(label, column, "numbers", position, unit or ("" if raw else scale), raw)


def _labels(info: FeatureInfo | None, column: Column, width: int) -> list[str]:
    """Return a name for each position of the column, or no names if it has too many positions."""
    sources = [f"{name}: {', '.join(parts)}" if parts else name for name, *parts in info.outputs] if info else []
    sources = sources or (info.columns if info else [])
    if len(sources) == width:
        return sources if info and info.name == column.name else [f"{column.name}: {name}" for name in sources]
    return [column.name] if width == 1 else [f"{column.name}[{n}]" for n in range(width) if width <= _MAX_POSITIONS]


def _named(data: Dataset, info: FeatureInfo, channel: Channel, position: int) -> Channel:
    if files := data.fitted_state.features[info.name].vocabularies:
        entries = Entries(data.store, files[position])
        most = None if entries.is_small else _MAX_NAMED
        return replace(
            channel, names=partial(_values, entries), max_named=most, reserved_below=files[position].first_id
        )
    if channel.is_text:
        return replace(channel, names=lambda ids: [Name(data.decode(info.name, [number])) for number in ids])
    if "tokenizer" in info.options:
        return replace(channel, names=lambda ids: [Name(f"id {number}") for number in ids])
    kind = FEATURES.get(info.type)
    given = kind.model_construct(**info.options).id_names(position) if kind else ()
    spans = _spans(info.statistics["edges"][position]) if "edges" in info.statistics else given
    reserved = info.traits.reserved_ids

    def names(ids: Sequence[int]) -> list[Name]:
        return [_reserved(n) if n < reserved else Name(spans[n - reserved] if spans else f"id {n}") for n in ids]

    return replace(channel, names=names, reserved_below=reserved, in_order=info.traits.ordered_ids)


def _values(entries: Entries, ids: Sequence[int]) -> list[Name]:
    first = entries.file.first_id
    taken = entries.take([number for number in ids if number >= first])
    found = (Name(str(value), training_count=count) for value, count in taken)
    return [_reserved(number) if number < first else next(found) for number in ids]


def _reserved(number: int) -> Name:
    return Name({-1: "dead end", 0: "padding", 1: MISSING}.get(number, UNKNOWN), reserved=True)


def _spans(edges: list[float]) -> list[str]:
    shown = [figure(edge) for edge in edges]
    if not shown:
        return ["any"]
    for digits in range(5, 18):
        if len(set(shown)) < len(set(edges)):
            shown = [f"{edge:,.{digits}g}" for edge in edges]
    return [f"below {shown[0]}", *(f"{low} to {high}" for low, high in pairwise(shown)), f"from {shown[-1]}"]
