"""Bring an image of any mode to 8 bits a channel, without transparency, and to sRGB."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms
from PIL.TiffImagePlugin import BITSPERSAMPLE

PLAIN_MODES = ("RGB", "L", "CMYK")


class UnknownScale(ValueError):
    """The file does not say which of its values is white."""


def flattened(image: Image.Image, background: tuple[int, ...]) -> Image.Image:
    """The image in one of PLAIN_MODES, laid over `background`."""
    if image.mode.startswith(("I", "F")):
        return _eight_bits(image)
    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        canvas = Image.new("RGB", image.size, background)
        canvas.paste(layer, mask=layer)
        return canvas
    return image if image.mode in PLAIN_MODES else image.convert("RGB")


def in_srgb(image: Image.Image, transform: ImageCms.ImageCmsTransform | None) -> Image.Image:
    """An image of PLAIN_MODES as RGB."""
    if transform:
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which makes a 16-bit image white."""
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        white = (1 << getattr(image, "tag_v2", {}).get(BITSPERSAMPLE, (16,))[0]) - 1
    else:
        white = 1
    values = np.array(image, np.float32)
    if not 0 <= values.min() <= values.max() <= white:
        raise UnknownScale(
            f"its values run from {values.min():g} to {values.max():g}, and the file does not say which is white. "
            "Save it with 8 or 16 unsigned bits, or as floats from 0 to 1"
        )
    values *= 255 / white
    return Image.fromarray(np.rint(values, out=values).astype(np.uint8))


@lru_cache(16)
def to_srgb(profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """The conversion from a file's colour profile, such as a phone's Display P3.

    None for sRGB itself, and for a profile that is damaged or of another mode, which viewers ignore too.
    """
    if not profile or mode == "L":
        return None
    try:
        given = ImageCms.getOpenProfile(io.BytesIO(profile))
        if ImageCms.getProfileDescription(given).startswith("sRGB"):
            return None
        return ImageCms.buildTransform(given, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None
