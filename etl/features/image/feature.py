"""The `image` feature type, and its options."""

from typing import Annotated, Literal, Self

import pyarrow as pa
from pydantic import Field, model_validator

from etl.errors import require
from etl.features.base import Assets, ColumnFeature, Encoder, Traits
from etl.features.image.processor import LONGEST_SIDE, Processor, read_processor
from etl.image.resize import Resize
from etl.options import Count, OptionError, Real

Side = Annotated[Count, Field(le=LONGEST_SIDE)]
Deviation = Annotated[Real, Field(gt=0)]
_THREE = Field(min_length=3, max_length=3)
_PROCESSOR = "processor.json"


class Image(ColumnFeature):
    """Decode images to upright RGB of one size, as float32 `[B, 3, H, W]`. The column holds paths, a file's bytes,
    or Hugging Face's `{bytes, path}`."""

    traits = Traits(kind="image", takes_files=True)

    type: Literal["image"]
    size: Side | tuple[Side, Side] | None = None
    """The side of a square, or a height and a width. By default 224."""
    fit: Literal["crop", "stretch"] = "crop"
    """`crop` resizes the shorter side and keeps the centre. `stretch` keeps the whole image."""
    scale: Literal["standard", "none"] = "standard"
    """`standard` gives each channel mean 0 and variance 1 over the training split. `none` gives 0 to 1."""
    mean: Annotated[tuple[Real, ...], _THREE] | None = None
    """With `std`, in place of the training split's statistics: red, green and blue, for values from 0 to 1."""
    std: Annotated[tuple[Deviation, ...], _THREE] | None = None
    """The deviations that go with `mean`."""
    processor: str | None = None
    """A model on the Hugging Face Hub, or its folder. Its image processor decides all of the above."""
    background: str = "white"
    """The colour that shows through transparent pixels: a name, or `#rrggbb`."""
    storage: Literal["raw", "png", "jpeg"] = "raw"
    """How pixels are stored. PNG and JPEG are smaller, and slower to read. JPEG changes them slightly."""
    prefix: str = ""
    """A folder to put before each relative path. It starts at the folder of the row's source file."""
    max_pixels: Annotated[Count, Field(le=175_000_000)] = 120_000_000
    """A larger image is rejected before it is decoded."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("size", "fit", "scale", "mean", "std"):
            if self.processor and getattr(self, key) != Image.model_fields[key].default:
                raise OptionError(key, f"the `processor` decides `{key}`. Remove one of the two.")
        if (self.mean is None) != (self.std is None):
            raise OptionError("mean" if self.mean else "std", "give both `mean` and `std`.")
        if self.mean and self.scale == "none":
            raise OptionError("scale", "`none` leaves no use for `mean` and `std`. Remove it, or them.")
        if self.mean and self.std and max(*self.mean, *self.std) > 1:
            raise OptionError("mean", "`mean` and `std` are for values from 0 to 1. Divide them by 255.")
        return self

    def assets(self, folder: str) -> dict[str, bytes]:
        return {_PROCESSOR: read_processor(self.processor, folder).to_bytes()} if self.processor else {}

    def encoder(self, name: str, inputs: pa.Schema, assets: Assets) -> Encoder:
        colours = require("PIL.ImageColor", "image")
        # Imported on use, so that reading a dataset loads no image library.
        from etl.features.image.encoder import ImageEncoder
        from etl.features.loading import holds_files
        from etl.image.decode import Decoder

        if not holds_files(kind := inputs.field(self.column).type):
            raise OptionError("column", f"column `{self.column}` holds {kind}, not paths, bytes or `{{bytes, path}}`.")
        try:
            background = colours.getcolor(self.background, "RGB")
        except ValueError:
            raise OptionError("background", f"`{self.background}` is no colour's name, and not `#rrggbb`.") from None
        size = self.size if isinstance(self.size, tuple) else (self.size or 224, self.size or 224)
        resize, mean, std = Resize(size, size, self.fit == "crop"), self.mean or (0, 0, 0), self.std or (1, 1, 1)
        if self.processor:
            resize, mean, std = Processor.from_bytes(assets[_PROCESSOR])
        given = {"mean": list(mean), "std": list(std)} if self.processor or self.mean or self.scale == "none" else None
        return ImageEncoder(
            name, inputs, Decoder(resize, background, self.max_pixels), self.storage, self.prefix, given
        )
