"""Find each row's image file: one that the row names, its inline bytes, or what a caller of `transform` gave."""

import io
import os
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image
from pydantic_core import from_json

from etl.features.loading import file_fields
from etl.image.decode import BadImage
from etl.storage.codecs import FILE
from etl.storage.links import Link, Links


class ImageFile(NamedTuple):
    place: str
    """The image's name in messages."""
    content: Link | pa.Buffer | None

    def open(self) -> BinaryIO:
        """Raises BadImage."""
        if self.content is None:
            raise BadImage("missing image", "the row has no image")
        if not isinstance(self.content, Link):
            return io.BytesIO(self.content)
        if self.content.error:
            raise BadImage("missing image", self.content.error)
        try:
            return self.content.open()
        except OSError as error:
            raise BadImage("missing image", str(error.strerror).lower()) from None


def files_of(values: pa.Array, links: Links, prefix: str) -> Iterator[ImageFile]:
    fields, nulls = file_fields(values), pa.nulls(len(values))
    paths = [text and _path(text) for text in fields.get("path", nulls).to_pylist()]
    inline = [data.as_buffer() if data.is_valid else None for data in fields.get("bytes", nulls)]
    uris = (links.locate(row, path, prefix) if path and not inline[row] else None for row, path in enumerate(paths))
    for row, link in enumerate(links.follow(uris)):
        if link and link.error and not (path := paths[row]).isascii():
            # macOS spells the accents of a file's name in another way than a table is likely to.
            others = (links.locate(row, unicodedata.normalize(form, path), prefix) for form in ("NFC", "NFD"))
            link = next((other for other in links.follow(others) if other and not other.error), link)
        yield ImageFile(str(link or paths[row] or ""), link or inline[row])


def as_file(value: Any) -> dict[str, Any] | None:
    """A path, bytes, a Pillow image or a uint8 array of `[H, W]` or `[H, W, C]`, as a FILE. Raises TypeError."""
    if value is None:
        return None
    if isinstance(value, Mapping) and not value.keys().isdisjoint(FILE.names):
        return {"bytes": value.get("bytes"), "path": value.get("path") and os.fspath(value["path"])}
    if isinstance(value, str | bytes | bytearray | memoryview):
        return {"path": value} if isinstance(value, str) else {"bytes": bytes(value)}
    if isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim > 1:
        value = Image.fromarray(value)
    if not isinstance(value, Image.Image):
        raise TypeError
    # An image that was only opened is still its file, and decoding that gives exactly what a build stored.
    if getattr(value, "tile", None) and getattr(value, "filename", "") and not value.tell():
        return {"bytes": Path(value.filename).read_bytes()}  # type: ignore[attr-defined]
    sink, details = io.BytesIO(), {"exif": value.getexif(), "icc_profile": value.info.get("icc_profile")}
    value.save(sink, "PNG" if "transparency" in value.info else "TIFF", compression="raw", **details)
    return {"bytes": sink.getvalue()}


def _path(text: str) -> str:
    """JSON gives a struct as text, and a table that was written on Windows has backslashes."""
    if text.startswith('{"'):
        with suppress(ValueError):
            text = str(from_json(text).get("path") or "")
    return text.replace("\\", "/")
