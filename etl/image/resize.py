"""How an image of any size gets the size of a batch's images."""

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from PIL.Image import Image

BILINEAR, BICUBIC = 2, 3
# A strip of 1 by 100,000 pixels must not be enlarged whole.
_MOST_PIXELS = 4 << 20


class Resize(NamedTuple):
    """Resize, and then crop the centre. Sizes are a height and a width, and are rounded as transformers rounds them."""

    size: tuple[int, int]
    """The size after the crop."""
    target: tuple[int, int]
    """The size before it."""
    keeps_ratio: bool
    """Whether the image only covers `target`, and is not stretched to it."""
    resample: int = BILINEAR
    """Pillow's number for the filter."""
    exact: bool = False
    """Every pixel is decoded and resized, as another program would. Otherwise work that changes little is saved."""

    def __call__(self, image: "Image", full_size: tuple[int, int]) -> "Image":
        """`full_size` is the image's own, even if it was decoded at a fraction of that."""
        (height, width), (left, top, right, bottom) = self._crop(full_size)
        if self.exact and height * width <= max(_MOST_PIXELS, 2 * self.target[0] * self.target[1]):
            return image.resize((width, height), self.resample).crop((left, top, right, bottom))
        return image.resize((right - left, bottom - top), self.resample, self.box(image, full_size))

    def box(self, image: "Image", full_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of the part of the image that is kept."""
        (height, width), (left, top, right, bottom) = self._crop(full_size)
        xs, ys = [x * image.width / width for x in (left, right)], [y * image.height / height for y in (top, bottom)]
        return xs[0], ys[0], xs[1], ys[1]

    def _crop(self, full_size: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int, int, int]]:
        """The size of the resized image, and the box of the crop in it."""
        height, width = self._resized(*full_size)
        top, left = (height - self.size[0]) // 2, (width - self.size[1]) // 2
        return (height, width), (left, top, left + self.size[1], top + self.size[0])

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        least_height, least_width = self.target
        if not self.keeps_ratio:
            return self.target
        if least_height * width >= least_width * height:
            return least_height, least_height * width // height
        return least_width * height // width, least_width
