"""`CropAndFlip`: changes each image of a batch, by a generator that the batch's place in training seeds."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from etl.augment.crops import cut, enlarge, samples
from etl.augment.seeds import generator
from etl.errors import InputError, suggest
from etl.options import Count, OptionError, Options, Real, Whole
from etl.reader.batch import Batch, PixelTransform
from etl.spec.problems import Problems
from etl.storage.arrays import pooled
from etl.storage.columns import Column
from etl.storage.pixels import holds_pixels

Share = Annotated[Real, Field(gt=0, le=1)]
_WIDEST_RATIO = 4 / 3
_THREADS, _THREAD_BYTES = 4, 4 << 20


class CropOptions(Options):
    area: tuple[Share, Share] = (0.25, 1)
    """The least and the most of an image that its crop covers. The crop is enlarged to the image's size."""
    shift: Annotated[Whole, Field(ge=0)] | None = None
    """In place of `area`: move the image by up to so many pixels each way, and fill the gap with zeros."""
    size: Count | tuple[Count, Count] | None = None
    """In place of `area`: cut out a square with this side, or a height and a width, and resize nothing."""
    centre: bool = False
    """With `size`, for evaluation: cut out the middle of each image, and mirror none."""
    flip: bool = True
    """Mirror half of the images."""
    column: str | None = None
    """The image feature, if a batch has several."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.area[0] > self.area[1]:
            raise OptionError("area", f"give the lower number first: {self.area[::-1]}.")
        ways = [
            key for key in ("area", "shift", "size") if key in self.model_fields_set and getattr(self, key) is not None
        ]
        if len(ways) > 1:
            raise OptionError(ways[1], f"give either `{ways[0]}` or `{ways[1]}`.")
        if self.centre and self.size is None:
            raise OptionError("centre", "it needs `size`, that of the part to cut out.")
        return self


class CropAndFlip(PixelTransform):
    """A `transform` that crops and mirrors each image at random. The options are those of `CropOptions`.

    The result depends only on the loader's seed, the epoch, the step and the rank.
    """

    def __init__(self, **options: Any) -> None:
        problems = Problems("CropAndFlip", {})
        checked = problems.validate(CropOptions, options)
        problems.check()
        assert checked is not None
        self.options = checked

    def __call__(self, batch: Batch) -> Batch:
        if not isinstance(batch, Batch) or not batch.columns:
            raise InputError("CropAndFlip takes a batch as a loader made it. Call it first in your `transform`.")
        name = self._column_of(batch.columns).name
        out = self._changed(batch, np.asarray(batch[name]), None)
        if isinstance(batch[name], np.ndarray):
            return batch.holding(batch | {name: out})
        import torch

        return batch.holding(batch | {name: torch.from_numpy(out)})

    def stored_column(self, columns: Sequence[Column]) -> Column | None:
        # A subclass may do more in its call.
        return self._column_of(columns) if type(self).__call__ is CropAndFlip.__call__ else None

    def from_stored(self, batch: Batch, column: Column) -> np.ndarray:
        return self._changed(batch, batch[column.name], column)

    def _changed(self, batch: Batch, images: Any, stored: Column | None) -> np.ndarray:
        options, (channels, *sides) = self.options, images[0].shape
        size = np.broadcast_to(options.size or sides, 2)
        if (size > sides).any():
            raise InputError(
                f"CropAndFlip: `size` is {options.size}, and the images are {sides[0]} by {sides[1]}. "
                "Lower it, or build them larger."
            )
        out = pooled((len(images), channels, *size.tolist()), stored.dtype if stored else images.dtype)
        draws = generator(batch, 0).random((len(out), 5))
        flips = (draws[:, 4] < 0.5) & (options.flip and not options.centre)
        if options.shift is None and options.size is None:
            # The part's shape differs from the image's by up to `_WIDEST_RATIO`.
            shares = options.area[0] + draws[:, 0] * (options.area[1] - options.area[0])
            ratios = np.minimum(_WIDEST_RATIO, 1 / shares) ** (2 * draws[:, 1] - 1)
            rows = samples(sides[0], np.sqrt(shares / ratios), draws[:, 2], np.zeros_like(flips))
            columns = samples(sides[1], np.sqrt(shares * ratios), draws[:, 3], flips)
            count = max(1, min(_THREADS, os.cpu_count() or 1, out.nbytes // _THREAD_BYTES))
            enlarged = partial(enlarge, stored=stored)
            portions = (map(enlarged, *(own[n::count] for own in (images, out, rows, columns))) for n in range(count))
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(list, portions))
            return out
        room, shift = sides - size, options.shift or 0
        drawn = (draws[:, :2] * (room + 2 * shift + 1)).astype(np.int64) - shift
        corners = np.where(options.centre, room // 2, drawn).tolist()
        for image, target, (top, left), mirrored in zip(images, out, corners, flips.tolist(), strict=True):
            cut(image, target, top, left, mirrored, stored)
        return out

    def _column_of(self, columns: Sequence[Column]) -> Column:
        found, name = {column.name: column for column in columns if holds_pixels(column)}, self.options.column
        if name is None and len(found) != 1:
            several = f"the image features {', '.join(found)}. Name one with `column`"
            raise InputError(f"CropAndFlip: the batch has {several if found else 'no `image` feature'}.")
        if name is not None and name not in found:
            raise InputError(f"CropAndFlip: the batch has no image feature `{name}`. {suggest(name, found)}")
        return found[name or next(iter(found))]
