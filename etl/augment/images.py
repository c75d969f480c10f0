"""`CropAndFlip`: changes each image of a batch, by a generator that the batch's place in training seeds."""

import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, model_validator

from etl.augment.seeds import generator
from etl.errors import InputError, suggest
from etl.options import OptionError, Options, Real, Whole
from etl.reader.batch import Batch, PixelTransform
from etl.spec.problems import Problems
from etl.storage.arrays import pooled
from etl.storage.columns import Column
from etl.storage.pixels import holds_pixels, scale_pixels

Share = Annotated[Real, Field(gt=0, le=1)]
_WIDEST_RATIO = 4 / 3
_THREADS, _THREAD_BYTES = 4, 4 << 20


class CropOptions(Options):
    area: tuple[Share, Share] = (0.25, 1)
    """The least and the most of an image that its crop covers. The crop is enlarged to the image's size."""
    shift: Annotated[Whole, Field(ge=0)] | None = None
    """In place of `area`: move the image by up to so many pixels each way, and fill the gap with zeros."""
    flip: bool = True
    """Mirror half of the images."""
    column: str | None = None
    """The image feature, if a batch has several."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.area[0] > self.area[1]:
            raise OptionError("area", f"give the lower number first: {self.area[::-1]}.")
        if self.shift is not None and "area" in self.model_fields_set:
            raise OptionError("shift", "give either `area` or `shift`.")
        return self


class CropAndFlip(PixelTransform):
    """A `transform` that crops and mirrors each image at random, and keeps its size. The options are those of
    `CropOptions`. The result depends only on the loader's seed, the epoch, the step and the rank."""

    def __init__(self, **options: Any) -> None:
        problems = Problems("CropAndFlip", {})
        checked = problems.validate(CropOptions, options)
        problems.check()
        assert checked is not None
        self.options = checked

    def __call__(self, batch: Batch) -> Batch:
        name = self._column_of(batch).name
        images = np.asarray(batch[name])
        out = pooled(images.shape, images.dtype)
        draws = generator(batch, 0).random((len(out), 5)).tolist()
        count = max(1, min(_THREADS, os.cpu_count() or 1, out.nbytes // _THREAD_BYTES))
        with ThreadPoolExecutor(count) as pool:
            list(pool.map(lambda n: self._change(images[n::count], out[n::count], draws[n::count]), range(count)))
        if isinstance(batch[name], np.ndarray):
            return batch.holding(batch | {name: out})
        import torch

        return batch.holding(batch | {name: torch.from_numpy(out)})

    def stored_column(self, columns: Sequence[Column]) -> Column | None:
        # Enlarging needs the scaled values, and a subclass may do more in its call.
        if self.options.shift is None or type(self).__call__ is not CropAndFlip.__call__:
            return None
        found = [column for column in columns if holds_pixels(column) and self.options.column in (None, column.name)]
        return found[0] if len(found) == 1 and found[0].codec is None else None

    def from_stored(self, batch: Batch, column: Column) -> np.ndarray:
        images, options, most = batch[column.name], self.options, self.options.shift or 0
        out, moved = pooled((len(images), *column.shape), column.dtype), np.zeros(column.shape, np.uint8)
        for image, target, draws in zip(images, out, generator(batch, 0).random((len(out), 5)).tolist(), strict=True):
            window = _shift(image[..., ::-1] if options.flip and draws[4] < 0.5 else image, moved, most, draws)
            scale_pixels([moved], target[None], column)
            _clear_around(target, *window)
        return out

    def _change(self, images: np.ndarray, out: np.ndarray, all_draws: list[list[float]]) -> None:
        options = self.options
        for image, target, draws in zip(images, out, all_draws, strict=True):
            flips = options.flip and draws[4] < 0.5
            if options.shift is None:
                _enlarge(image, target, options.area, draws, flips)
            else:
                # Reading rows backwards from memory is slow, so the copy brings the image into the cache first.
                window = _shift(image.copy()[..., ::-1] if flips else image, target, options.shift, draws)
                _clear_around(target, *window)

    def _column_of(self, batch: Batch) -> Column:
        if not isinstance(batch, Batch) or not batch.columns:
            raise InputError("CropAndFlip takes a batch as a loader made it. Call it first in your `transform`.")
        found, name = {column.name: column for column in batch.columns if holds_pixels(column)}, self.options.column
        if name is None and len(found) != 1:
            several = f"the image features {', '.join(found)}. Name one with `column`"
            raise InputError(f"CropAndFlip: the batch has {several if found else 'no `image` feature'}.")
        if name is not None and name not in found:
            raise InputError(f"CropAndFlip: the batch has no image feature `{name}`. {suggest(name, found)}")
        return found[name or next(iter(found))]


def _shift(image: np.ndarray, out: np.ndarray, most: int, draws: list[float]) -> tuple[int, int, int, int]:
    """Return the top, bottom, left and right of the part of `out` that it fills."""
    height, width = image.shape[1:]
    down, right = (
        min(side, max(-side, int(draw * (2 * most + 1)) - most))
        for side, draw in ((height, draws[0]), (width, draws[1]))
    )
    top, bottom, left, end = max(down, 0), height + min(down, 0), max(right, 0), width + min(right, 0)
    out[:, top:bottom, left:end] = image[:, top - down : bottom - down, left - right : end - right]
    return top, bottom, left, end


def _clear_around(out: np.ndarray, top: int, bottom: int, left: int, right: int) -> None:
    out[:, :top] = out[:, bottom:] = out[:, :, :left] = out[:, :, right:] = 0


def _enlarge(image: np.ndarray, out: np.ndarray, area: tuple[float, float], draws: list[float], flips: bool) -> None:
    """Interpolate a random part bilinearly. Its shape differs from the image's by up to `_WIDEST_RATIO`."""
    share = area[0] + draws[0] * (area[1] - area[0])
    ratio = min(_WIDEST_RATIO, 1 / share) ** (2 * draws[1] - 1)
    rows, row_weights = _samples(image.shape[1], math.sqrt(share / ratio), draws[2])
    columns, weights = _samples(image.shape[2], math.sqrt(share * ratio), draws[3])
    if flips:
        columns, weights = columns[:, ::-1], weights[::-1].copy()
    for channel, target in zip(image[:, rows[0, 0] : rows[1, -1] + 1], out, strict=True):
        wide = _between(channel, columns, weights, 1)
        target[...] = _between(wide, rows - rows[0, 0], row_weights[:, None], 0)


def _samples(side: int, share: float, draw: float) -> tuple[np.ndarray, np.ndarray]:
    """For each pixel along an axis: the two that it lies between, and the weight of the second."""
    places = np.clip(draw * side * (1 - share) + (np.arange(side) + 0.5) * share - 0.5, 0, side - 1)
    before = places.astype(np.intp)
    return np.array([before, np.minimum(before + 1, side - 1)]), (places - before).astype(np.float32)


def _between(values: np.ndarray, pairs: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    first, second = (values.take(indices, axis) for indices in pairs)
    second -= first
    second *= weights
    second += first
    return second
