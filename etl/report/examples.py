"""Whole rows for the report: values on the raw scale, text with its trained tokens marked, and clips that play."""

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import MissingExtraError
from etl.reader.collate import Rows, collate
from etl.report import media
from etl.report.columns.channels import Channel, Name
from etl.report.columns.readings import on_raw_scale, places_of
from etl.report.draw import Draw
from etl.report.figures import figure, shortened
from etl.report.inspect.sample import Document, Piece, documents_of
from etl.report.version import Version
from etl.storage.arrays import to_numpy
from etl.storage.columns import Column
from etl.storage.records import Record

_MOST_ITEMS = 16
_MOST_CHARACTERS = 3000
_MOST_SECONDS = 20
# A slower signal, or one with several values a step, is no sound.
_LOWEST_RATE = 3000


class Cell(Record):
    feature: str
    name: str
    items: list[tuple[str, bool]]
    """One value, or the first of a list, each with whether it stands for a reserved id."""
    more: int


class Text(Record):
    feature: str
    document: Document
    """The row's one, or the first of a pack. A long stretch loses its middle."""
    more: int
    masked: bool
    """Whether only some tokens are trained."""


class Signal(Record):
    feature: str
    duration_s: float | None
    cut: bool
    sound: str | None = Field(default=None, exclude=True, repr=False)
    picture: str | None = Field(default=None, exclude=True, repr=False)
    peaks: tuple[float, ...] = Field(default=(), exclude=True, repr=False)


class Example(Record):
    cells: list[Cell]
    texts: list[Text]
    signals: list[Signal]


def examples(version: Version, draw: Draw, count: int) -> list[Example]:
    """Evenly spaced among the drawn rows by weight, and so from all over the buckets."""
    if not draw.blocks or not count:
        return []
    upto, ends = np.cumsum(draw.weights), np.cumsum([len(block) for block in draw.blocks])
    count = min(count, len(upto))
    rows = np.unique(upto.searchsorted((np.arange(count) + 0.5) * upto[-1] / count))
    owners = ends.searchsorted(rows, "right")
    blocks = [draw.blocks[owner] for owner in owners]
    places = zip(blocks, rows - ends[owners], strict=True)
    return [_example(version, block.slice(len(block) + before_end, 1)) for block, before_end in places]


def _example(version: Version, row: pa.RecordBatch) -> Example:
    cells, texts, signals = [], [], []
    for channel in version.channels:
        column = channel.column
        if channel.is_text:
            texts.append(_text(version, column, row))
        elif column.rate or column.codec:
            signals.append(_signal(column, row))
        elif channel.kind not in ("length", "variety"):
            cells.append(_cell(channel, row))
    return Example(cells=cells, texts=texts, signals=signals)


def _cell(channel: Channel, row: pa.RecordBatch) -> Cell:
    column = channel.column
    values = Rows([row], [column]).values[column.name]
    if channel.kind == "objects":
        names, count = [_object(values[0])], 1
    else:
        values = places_of(values, channel.place).reshape(-1)
        names, count = _named(channel, values[:_MOST_ITEMS]), len(values)
    items = [(shortened(name.text, 200), name.reserved) for name in names]
    return Cell(feature=column.feature, name=channel.name, items=items, more=count - len(items))


def _object(value: pa.Scalar) -> Name:
    try:
        return Name(str(value.as_py())) if value.is_valid else Name("missing", reserved=True)
    except OverflowError:
        return Name("a time out of range", reserved=True)


def _named(channel: Channel, values: np.ndarray) -> list[Name]:
    if channel.names is not None:
        return channel.names(values.tolist())
    if values.dtype.kind in "biu" and channel.raw is None and channel.column.scale is None:
        return [Name(str(value)) for value in values.tolist()]
    raw = on_raw_scale(channel, values).tolist()
    return [Name(figure(value, channel.unit)) if value == value else Name("missing", reserved=True) for value in raw]


def _text(version: Version, column: Column, row: pa.RecordBatch) -> Text:
    needed = [own for own in version.manifest.columns if own.name in (column.name, column.mask, column.documents)]
    documents = documents_of(version.data, column, collate(row, needed))
    return Text(
        feature=column.name, document=_abridged(documents[0]), more=len(documents) - 1, masked=bool(column.mask)
    )


def _abridged(document: Document) -> Document:
    """Each stretch keeps its ends, since that is where a mask goes wrong."""
    half = max(100, _MOST_CHARACTERS // max(1, len(document.pieces)) // 2)

    def cut(text: str) -> str:
        return (
            text
            if len(text) < 2 * half + 50
            else f"{text[:half]} […{len(text) - 2 * half:,} characters…] {text[-half:]}"
        )

    return document.model_copy(
        update={"pieces": [Piece(text=cut(own.text), trained=own.trained) for own in document.pieces]}
    )


def _signal(column: Column, row: pa.RecordBatch) -> Signal:
    name, rate, stored = column.name, column.rate, row[column.name][0]
    if rate is None:
        return Signal(feature=name, duration_s=None, cut=False, picture=media.as_png(to_numpy(stored.values)))
    try:
        items = collate(row, [column])[name][0]
    except MissingExtraError:
        # A browser plays FLAC by itself.
        flac = media.data_uri("audio/flac", stored["encoded"].as_py())
        return Signal(feature=name, duration_s=stored["length"].as_py() / rate, cut=False, sound=flac)
    shown = items[: max(1, int(_MOST_SECONDS * rate))]
    plain = Signal(feature=name, duration_s=len(items) / rate, cut=len(shown) < len(items))
    if not shown.size:
        return plain
    if shown.ndim > 1:
        return plain.model_copy(update={"picture": media.as_png(shown.reshape(len(shown), -1))})
    sound = media.as_wav(shown, round(rate)) if rate >= _LOWEST_RATE else None
    return plain.model_copy(update={"sound": sound, "peaks": tuple(media.peaks(shown))})
