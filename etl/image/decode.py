"""Decode an image file to upright RGB pixels of one size, within a limit of pixels and one of memory."""

import math
import re
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from etl.errors import RowRejected, require
from etl.image import kernels
from etl.image.colours import PLAIN_MODES, UnknownScale, flattened, in_srgb, to_srgb
from etl.image.resize import Resize
from etl.storage.arrays import to_numpy

# Pillow knows more, but some of those run other programs.
_FORMATS = ("JPEG", "PNG", "GIF", "BMP", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1(?!.*avif))", re.S)
# What Pillow's readers raise for a damaged file.
_DAMAGE = (OSError, SyntaxError, ValueError, EOFError, RuntimeError, LookupError, TypeError, struct.error)
# By EXIF orientation.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# The most bytes that a pixel takes at one time. Pillow holds it in four, and these decoders have copies of their own.
_PIXEL_BYTES = {"WEBP": 17, "AVIF": 16, "HEIF": 10, "JPEG2000": 22, "TIFF": 13}
# The kernel is three times as fast as Pillow, while its copies of an image fit in a processor's cache.
_KERNEL_SIDE = 1280


class BadImage(RowRejected):
    """An image that cannot be used."""


class NeedsMemory(Exception):
    def __init__(self, pixels: int, size_bytes: int) -> None:
        super().__init__(pixels, size_bytes)
        self.pixels, self.size_bytes = pixels, size_bytes


class Decoder(NamedTuple):
    resize: Resize
    background: tuple[int, ...]
    max_pixels: int

    def __call__(self, file: BinaryIO, most_bytes: int | None = None) -> np.ndarray:
        """The first frame as uint8 `[3, H, W]`. Limits are checked on the header. Raises BadImage and NeedsMemory."""
        try:
            with _strict():
                image = self._opened(file)
                full_size = image.height, image.width
                if not self.resize.exact and isinstance(image, JpegImageFile):
                    # A large JPEG is decoded at a half, a quarter or an eighth of its size.
                    image.draft(None, (max(self.resize.target),) * 2)
                if most_bytes is not None and (size_bytes := _peak_bytes(image, math.prod(full_size))) > most_bytes:
                    raise NeedsMemory(math.prod(full_size), size_bytes)
                image.load()
                turn, profile = _turn_of(image), image.info.get("icc_profile")
                image = flattened(image, self.background)
        except UnidentifiedImageError:
            raise BadImage("undecodable image", "it is not an image, or its header is damaged") from None
        except Image.DecompressionBombError:
            raise BadImage("image too large", f"it has more than `max_pixels`, {self.max_pixels:,}") from None
        except UnknownScale as error:
            raise BadImage("undecodable image", str(error)) from None
        except _DAMAGE as error:
            raise BadImage("undecodable image", f"it is damaged or cut off ({str(error).strip()})") from None
        if turn is not None:
            image = image.transpose(turn)
        if (image.height > image.width) != (full_size[0] > full_size[1]):
            full_size = full_size[::-1]
        if self.resize.exact:
            # A model's processor knows nothing of colour profiles.
            image, profile = in_srgb(image, None), None
        return self._resized(image, full_size, profile if isinstance(profile, bytes) else None)

    def _resized(self, image: Image.Image, full_size: tuple[int, int], profile: bytes | None) -> np.ndarray:
        resize, transform = self.resize, to_srgb(profile, image.mode)
        if resize.exact or transform or image.mode != "RGB" or max(image.size) > _KERNEL_SIDE:
            return np.array(in_srgb(resize(image, full_size), transform).split())
        # Pillow holds so small an image in one block, as RGBX, and lends that without a copy.
        pixels = to_numpy(pa.array(image)).view(np.uint32).reshape(image.height, image.width)
        return kernels.resize(pixels, resize.box(image, full_size), *resize.size)

    def _opened(self, file: BinaryIO) -> Image.Image:
        head = file.read(32)
        if not head:
            raise BadImage("undecodable image", "the file is empty")
        file.seek(0)
        is_heic = _HEIC.match(head)
        image = require("pillow_heif", "heif").HeifImageFile(file) if is_heic else Image.open(file, formats=_FORMATS)
        if image.width * image.height > self.max_pixels:
            detail = f"{image.width:,} by {image.height:,} is more than `max_pixels`, {self.max_pixels:,}"
            raise BadImage("image too large", detail)
        return image


def _peak_bytes(image: Image.Image, full_pixels: int) -> int:
    plain = image.mode in PLAIN_MODES and not image.has_transparency_data
    pixel_bytes = _PIXEL_BYTES.get(str(image.format), 8 if plain or image.mode == "RGBA" else 12)
    # A progressive JPEG holds all its coefficients, whatever size it is decoded at.
    coefficient_bytes = 2 * len(image.getbands()) * full_pixels if image.info.get("progressive") else 0
    pixels = image.width * image.height
    return max(pixel_bytes * pixels, 4 * pixels + coefficient_bytes)


def _turn_of(image: Image.Image) -> Image.Transpose | None:
    """Editors damage EXIF data, which is no reason to lose the pixels."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except _DAMAGE:
        return None


@contextmanager
def _strict() -> Iterator[None]:
    """Training scripts often tell Pillow to fill cut files with grey. Its warnings are about what we check."""
    if lenient := ImageFile.LOAD_TRUNCATED_IMAGES:
        ImageFile.LOAD_TRUNCATED_IMAGES = False
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"PIL\.")
            yield
    finally:
        if lenient:
            ImageFile.LOAD_TRUNCATED_IMAGES = True
