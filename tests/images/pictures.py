"""Small images to build from, and what was stored of them."""

import io

import numpy as np
from PIL import Image

import etl
from tests.inline import build_inline

LABEL = {"type": "label", "column": "label"}
NAME = {"type": "copy", "column": "name"}


def picture(seed, width=48, height=36):
    """Smooth colours that no flip or turn leaves as they were."""
    coarse = np.random.default_rng(seed).integers(30, 226, (3, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def file_of(image, kind="PNG", **options):
    sink = io.BytesIO()
    image.save(sink, kind, **options)
    return sink.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def class_folders(root, count=12, classes=("cat", "dog"), first=0):
    """`CLASS/N.png`, where N is the picture's seed."""
    for number in range(first, first + count):
        put(root / classes[number % len(classes)] / f"{number}.png", file_of(picture(number)))
    return root


def expected(image, side=12):
    """The centre square at this size, as `[3, H, W]`. Pictures of 4 by 3 need no rounding for it."""
    resized = image.convert("RGB").resize(
        [side * own // min(image.size) for own in image.size], Image.Resampling.BILINEAR
    )
    top, left = (resized.height - side) // 2, (resized.width - side) // 2
    return np.asarray(resized)[top : top + side, left : left + side].transpose(2, 0, 1).astype(float)


def built(source, output, image=(), features=None, **keys):
    options = {"type": "image", "column": "image", "size": 12} | dict(image)
    features = {"image": options, **({"name": NAME, "label": LABEL} if features is None else features)}
    source = {**source, "path": str(source["path"])} if isinstance(source, dict) else str(source)
    build_inline({"source": source, "output": str(output), "features": features, **keys})
    return etl.Dataset(output)


def everything(data, split="train"):
    return next(iter(data.batches(split, batch_size=10_000, shuffle=False)))


def levels(data, values, feature="image"):
    """A batch's values on the scale of 0 to 255."""
    mean, std = (np.reshape(data.features[feature].statistics[key], (3, 1, 1)) for key in ("mean", "std"))
    return (values * std + mean) * 255


def by_name(data, split="train"):
    batch = everything(data, split)
    return dict(zip(batch["name"], levels(data, batch["image"]), strict=True))


def labels(data, split="train"):
    batch = everything(data, split)
    return dict(zip(batch["name"], data.decode("label", batch["label"]), strict=True))
