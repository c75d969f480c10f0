"""Whole rows for the report: values on the raw scale, text with its trained tokens marked, clips and images."""

import numpy as np
import pyarrow as pa
from pydantic import Field

from etl.errors import MissingExtraError
from etl.reader.collate import Rows, collate
from etl.report import media
from etl.report.columns.channels import Channel, Name
from etl.report.columns.readings import on_raw_scale, positions_of, with_gaps
from etl.report.figures import figure, shortened
from etl.report.inspect.sample import Document, documents_of, tags_of
from etl.report.sampling import BlockSample
from etl.report.version import Version
from etl.storage.arrays import to_numpy
from etl.storage.columns import UNTRAINED, Column
from etl.storage.pixels import holds_pixels, image_files
from etl.storage.records import Record

_MAX_ITEMS = 16
_MAX_CHARACTERS = 3000
_MAX_SECONDS = 20
# A signal with a lower rate, or with several values a step, is not played as audio.
_MIN_AUDIO_RATE = 3000


class Cell(Record):
    feature: str
    name: str
    items: list[tuple[str, bool]]
    """One value, or the first items of a list, each with whether it is a reserved id."""
    more: int


class Text(Record):
    feature: str
    document: Document
    """The row's document, or the first of a pack. The middle of a long span is left out."""
    more: int
    masked: bool
    """Whether only some tokens are trained, or only this feature's."""


class Signal(Record):
    feature: str
    duration_s: float | None
    cut: bool
    audio: str | None = Field(default=None, exclude=True, repr=False)
    picture: str | None = Field(default=None, exclude=True, repr=False)
    thumbnail: str | None = Field(default=None, exclude=True, repr=False)
    peaks: tuple[float, ...] = Field(default=(), exclude=True, repr=False)


class Example(Record):
    cells: list[Cell]
    texts: list[Text]
    signals: list[Signal]


def examples(version: Version, sample: BlockSample, count: int) -> list[Example]:
    """Return `count` rows, evenly spaced by weight among the sampled rows, and so from all buckets."""
    if not sample.blocks or not count:
        return []
    cumulative, ends = np.cumsum(sample.weights), np.cumsum([len(block) for block in sample.blocks])
    count = min(count, len(cumulative))
    rows = np.unique(cumulative.searchsorted((np.arange(count) + 0.5) * cumulative[-1] / count))
    block_numbers = ends.searchsorted(rows, "right")
    blocks = [sample.blocks[number] for number in block_numbers]
    positions = zip(blocks, rows - ends[block_numbers], strict=True)
    return [_example(version, block.slice(len(block) + before_end, 1)) for block, before_end in positions]


def _example(version: Version, row: pa.RecordBatch) -> Example:
    cells, texts = [], []
    signals = [_image(column, row) for column in version.manifest.columns if holds_pixels(column)]
    words = (channel.column for channel in version.channels if channel.is_text)
    beside_words = {tags.name for column in words if (tags := tags_of(version.data, column))}
    for channel in version.channels:
        column = channel.column
        if column.name in beside_words or not column.is_in("train"):
            continue
        if channel.is_text:
            texts += _texts(version, column, row)
        elif column.rate or column.codec:
            signals.append(_signal(column, row))
        elif channel.kind not in ("length", "variety", "brightness"):
            cells.append(_cell(channel, row))
    return Example(cells=cells, texts=texts, signals=signals)


def _cell(channel: Channel, row: pa.RecordBatch) -> Cell:
    column = channel.column
    values = with_gaps(Rows([row], [column]), column.name)
    if channel.kind == "objects":
        names, count = [_object(values[0])], 1
    else:
        values = positions_of(values, channel.position).reshape(-1)
        names, count = _named(channel, values[:_MAX_ITEMS]), len(values)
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


def _texts(version: Version, column: Column, row: pa.RecordBatch) -> list[Text]:
    tags = tags_of(version.data, column)
    needed = [other for other in version.manifest.columns if other.feature == column.feature or other is tags]
    masked = bool(column.mask or tags or column.pad == UNTRAINED)
    return [
        Text(feature=name, document=_abridged(documents[0]), more=len(documents) - 1, masked=masked)
        for name, documents in documents_of(version.data, column, collate(row, needed)).items()
    ]


def _abridged(document: Document) -> Document:
    """Shorten each span in the middle, since the ends are where a mask goes wrong."""
    half = max(100, _MAX_CHARACTERS // max(1, len(document.pieces)) // 2)

    def cut(text: str) -> str:
        omitted = len(text) - 2 * half
        return text if omitted < 50 else f"{text[:half]} […{omitted:,} characters…] {text[-half:]}"

    spans = [span.model_copy(update={"text": cut(span.text)}) for span in document.pieces]
    return document.model_copy(update={"pieces": spans})


def _image(column: Column, row: pa.RecordBatch) -> Signal:
    if column.codec:
        thumbnail = media.data_uri(f"image/{column.codec}", image_files(row[column.name], column)[0])
    else:
        thumbnail = media.as_thumbnail(to_numpy(row[column.name])[0])
    return Signal(feature=column.name, duration_s=None, cut=False, thumbnail=thumbnail)


def _signal(column: Column, row: pa.RecordBatch) -> Signal:
    name, rate, stored = column.name, column.rate, row[column.name][0]
    if rate is None:
        return Signal(feature=name, duration_s=None, cut=False, picture=media.as_png(to_numpy(stored.values)))
    try:
        items = collate(row, [column])[name][0]
    except MissingExtraError:
        # A browser plays FLAC by itself.
        flac = media.data_uri("audio/flac", stored["encoded"].as_py())
        return Signal(feature=name, duration_s=stored["length"].as_py() / rate, cut=False, audio=flac)
    shown = items[: max(1, int(_MAX_SECONDS * rate))]
    signal = Signal(feature=name, duration_s=len(items) / rate, cut=len(shown) < len(items))
    if not shown.size:
        return signal
    if shown.ndim > 1:
        return signal.model_copy(update={"picture": media.as_png(shown.reshape(len(shown), -1))})
    # Normalized samples go beyond full scale.
    shown = shown / max(1, np.abs(shown).max())
    audio = media.as_wav(shown, round(rate)) if rate >= _MIN_AUDIO_RATE else None
    return signal.model_copy(update={"audio": audio, "peaks": tuple(media.peaks(shown))})
