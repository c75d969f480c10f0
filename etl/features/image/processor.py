"""Read what a Hugging Face model's image processor does from its files. The defaults are those of transformers 5."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError

from etl.errors import listed
from etl.image.resize import BICUBIC, BILINEAR, Resize
from etl.options import OptionError
from etl.text.files import model_files

LONGEST_SIDE = 4096

_CLIP = {
    "resample": BICUBIC,
    "size": 224,
    "do_center_crop": True,
    "crop_size": 224,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "default_to_square": False,
}
_MOBILENET = {"size": 256, "do_center_crop": True, "crop_size": 224, "default_to_square": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224},
    "Beit": {"size": 224, "crop_size": 224, "resample": BICUBIC},
    "Bit": _CLIP,
    "Blip": _CLIP | {"size": 384, "do_center_crop": False, "default_to_square": True},
    "CLIP": _CLIP,
    "ChineseCLIP": _CLIP,
    "ConvNext": {"size": 384, "resample": BICUBIC, "default_to_square": False},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224, "resample": BICUBIC},
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "Siglip": {"size": {"height": 224, "width": 224}, "resample": BICUBIC, "default_to_square": False},
}
# Older files do not name their processor, which then follows from the `model_type` in config.json.
_BY_MODEL_TYPE = {name.lower(): name for name in _DEFAULTS} | {
    **dict.fromkeys(("swin", "swinv2", "vit_mae", "vit_msn"), "ViT"),
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinov2", "focalnet"), "Bit"),
}
# Switches that change no pixel here: every image becomes RGB, and these labels are segmentation masks.
_HARMLESS = ("do_convert_rgb", "do_reduce_labels")

_three = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value] * 3)
_Size = PositiveInt | tuple[PositiveInt, PositiveInt] | dict[str, PositiveInt | None]


class Processor(NamedTuple):
    resize: Resize
    mean: tuple[float, ...]
    """Like `std`, for each channel, and for values from 0 to 1."""
    std: tuple[float, ...]

    def to_bytes(self) -> bytes:
        return json.dumps({**self.resize._asdict(), "mean": self.mean, "std": self.std}).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Processor":
        fields: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in json.loads(data).items()
        }
        mean, std = fields.pop("mean"), fields.pop("std")
        return cls(Resize(**fields), mean, std)


class _Config(BaseModel):
    do_resize: bool | None = True
    size: _Size
    default_to_square: bool | None = True
    resample: int | None = Field(BILINEAR, ge=0, le=5)
    crop_pct: float = Field(224 / 256, gt=0, le=1)
    do_center_crop: bool | None = False
    crop_size: _Size | None = None
    do_rescale: bool | None = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool | None = True
    image_mean: Annotated[tuple[float, float, float], _three] = (0.5, 0.5, 0.5)
    image_std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], _three] = (0.5, 0.5, 0.5)


def read_processor(name: str, folder: str) -> Processor:
    """`name` is a model's folder, or a model on the Hub. Raises OptionError."""
    try:
        fetch = model_files(name.removesuffix("preprocessor_config.json") or ".", folder)

        def parsed(file: str) -> dict[str, Any]:
            try:
                return dict(json.loads(fetch(file) or b"{}"))
            except (json.JSONDecodeError, UnicodeError, TypeError):
                raise OptionError("processor", f"the {file} of `{name}` does not hold a JSON object.") from None

        given = parsed("preprocessor_config.json") or parsed("processor_config.json").get("image_processor")
        if not given:
            raise OptionError("processor", f"`{name}` has no preprocessor_config.json.")
        named = given.get("image_processor_type") or given.get("feature_extractor_type")
        kind = str(named or _BY_MODEL_TYPE.get(model := str(parsed("config.json").get("model_type")), model))
    except OptionError as error:
        raise OptionError("processor", error.message) from None
    return processor_of(kind, given)


def processor_of(kind: str, given: Mapping[str, Any]) -> Processor:
    family = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", kind)
    if family not in _DEFAULTS:
        raise _refusal(f"the processor `{kind}` (only those of {listed(list(_DEFAULTS), len(_DEFAULTS))} are)")
    for key, value in given.items():
        if value and key.startswith(("do_", "use_")) and key not in (*_Config.model_fields, *_HARMLESS):
            raise _refusal(f"the processor's `{key}`")
    try:
        config = _Config.model_validate(_DEFAULTS[family] | dict(given))
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise _refusal(f"the processor's `{key}: {json.dumps(given.get(key))}`") from None
    unit = 255 * (config.rescale_factor if config.do_rescale else 1)
    mean, std = (config.image_mean, config.image_std) if config.do_normalize else ((0, 0, 0), (1, 1, 1))
    return Processor(_resize(family, config), tuple(m / unit for m in mean), tuple(s / unit for s in std))


def _resize(family: str, config: _Config) -> Resize:
    if not config.do_resize:
        raise _refusal("the processor's `do_resize: false`")
    target, keeps_ratio = _size("size", config.size, square=bool(config.default_to_square))
    size = target
    if family == "ConvNext" and keeps_ratio:
        # From 384 pixels on, this family stretches the whole image.
        keeps_ratio = size[0] < 384
        target = (int(size[0] / config.crop_pct),) * 2 if keeps_ratio else size
    elif keeps_ratio and not config.do_center_crop:
        raise _refusal("a `shortest_edge` without `do_center_crop`, which gives images of many sizes,")
    if config.do_center_crop:
        crop, _ = _size("crop_size", config.crop_size, square=True)
        if crop[0] > size[0] or crop[1] > size[1] or size != target:
            raise _refusal("the processor's `crop_size`, which pads the image or crops it a second time,")
        size = crop
    return Resize(size, target, keeps_ratio, BILINEAR if config.resample is None else config.resample, exact=True)


def _size(key: str, given: Any, *, square: bool) -> tuple[tuple[int, int], bool]:
    """A height and a width, and whether the image only covers them."""
    match {name: side for name, side in given.items() if side} if isinstance(given, dict) else given:
        case int(side) if side <= LONGEST_SIDE:
            return (side, side), not square
        case {"shortest_edge": side, **others} if not others and side <= LONGEST_SIDE:
            return (side, side), True
        case [height, width] | {"height": height, "width": width} if max(height, width) <= LONGEST_SIDE:
            return (height, width), False
    raise _refusal(f"the processor's `{key}: {json.dumps(given)}`")


def _refusal(what: str) -> OptionError:
    return OptionError(
        "processor", f"{what} is not supported. Give `size`, `mean` and `std` instead, if the model allows."
    )
