"""`processor` against transformers, and a small model on real photos."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import etl
from etl.augment import CropAndFlip
from etl.errors import SpecError
from tests.images.pictures import LABEL, built, class_folders, everything, file_of, put
from tests.inline import build_inline
from tests.text.peers import run_there

GROCERY = Path(os.environ.get("ETL_TEST_DATA", "absent")) / "images" / "grocery" / "val"
HUB = {
    "vit": "google/vit-base-patch16-224",
    "resnet": "microsoft/resnet-50",
    "dinov2": "facebook/dinov2-small",
    "siglip": "google/siglip-base-patch16-224",
}
# The defaults of each family, and other ways to give sizes and scales.
CONFIGS = {
    **{
        family.lower() + "_default": {"image_processor_type": f"{family}ImageProcessor"}
        for family in "ViT Beit Bit Blip CLIP ChineseCLIP ConvNext DeiT MobileNetV1 MobileNetV2 Siglip".split()  # noqa: SIM905
    },
    "old_clip": {"feature_extractor_type": "CLIPFeatureExtractor", "size": 64, "crop_size": 57, "resample": 3},
    "convnext": {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 65}, "crop_pct": 0.9},
    "oblong": {"image_processor_type": "ViTImageProcessorFast", "size": {"height": 40, "width": 70}, "resample": 1},
    "unscaled": {"image_processor_type": "ViTImageProcessor", "size": 32, "do_rescale": False, "do_normalize": False},
    "rescaled": {"image_processor_type": "ViTImageProcessor", "size": 32, "rescale_factor": 0.01, "image_mean": 1},
}


def model_folder(folder, config, model_type="vit"):
    put(folder / "preprocessor_config.json", json.dumps(config))
    put(folder / "config.json", json.dumps({"model_type": model_type, "num_channels": 3}))
    return str(folder)


@pytest.mark.slow
def test_pixels_and_losses_are_those_of_transformers(tmp_path):
    random, turned = np.random.default_rng(0), Image.Exif()
    turned[0x0112] = 6
    # Noise shows every difference in resizing.
    saved = [("RGB", "JPEG", {}), ("RGB", "JPEG", {"exif": turned}), ("CMYK", "JPEG", {}), ("L", "PNG", {})]
    saved += [("RGBA", "PNG", {}), ("P", "GIF", {}), ("RGB", "WEBP", {}), ("RGB", "PNG", {})]
    sizes = [(1203, 901), (640, 427), (333, 500), (28, 28), (301, 211), (97, 131), (224, 224), (2900, 150)]
    for number, ((mode, kind, options), size) in enumerate(zip(saved, sizes, strict=True)):
        noise = Image.fromarray(random.integers(0, 256, (*size[::-1], 4), np.uint8))
        image = noise if mode == "RGBA" else noise.convert("RGB").convert(mode)
        put(tmp_path / "photos" / f"c{number % 3}" / f"{number}.{kind.lower()}", file_of(image, kind, **options))
    models = HUB | {name: model_folder(tmp_path / name, config) for name, config in CONFIGS.items()}
    features = {name: {"type": "image", "column": "image", "processor": model} for name, model in models.items()}
    features |= {"labels": LABEL, "path": {"type": "copy", "column": "path"}}
    spec = {"source": str(tmp_path / "photos"), "derive": {"path": "concat(label, '/', image)"}, "features": features}
    build_inline(spec | {"output": str(tmp_path / "dataset")})
    found = json.loads(run_there("-m", "tests.images.processor_job", tmp_path))
    print(found)
    assert found.keys() == models.keys()
    assert {name: own["levels"] for name, own in found.items() if own["levels"] > 1.001} == {}
    losses = np.array([own["losses"] for own in found.values() if "losses" in own])
    assert len(losses) == 3
    np.testing.assert_allclose(*losses.T, rtol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"image_processor_type": "DetrImageProcessor"}, "the processor `DetrImageProcessor`"),
        ({"do_pad": True}, "`do_pad` is not supported"),
        ({"do_resize": False}, "`do_resize: false`"),
        ({"size": {"shortest_edge": 800, "longest_edge": 1333}}, "longest_edge"),
        ({"size": {"shortest_edge": 224}}, "images of many sizes"),
        ({"do_center_crop": True, "crop_size": 256}, "`crop_size`, which pads"),
        ({"image_std": [0, 1, 1]}, r"`image_std: \[0, 1, 1\]`"),
        ({}, "has no preprocessor_config.json"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(tmp_path, config, message):
    options = {"size": None, "processor": model_folder(tmp_path / "model", config)}
    with pytest.raises(SpecError, match=message):
        built(class_folders(tmp_path / "photos", 2), tmp_path / "out", options)


def test_init_drafts_a_models_inputs_and_the_dataset_keeps_its_processor(tmp_path):
    config = {"size": 14, "crop_pct": 0.875, "image_mean": [0.1, 0.2, 0.3]}
    model, photos = model_folder(tmp_path / "model", config, "resnet"), class_folders(tmp_path / "photos", 2)
    etl.init(photos, tmp_path / "spec.yaml", tokenizer=model)
    build_inline(tmp_path / "spec.yaml")
    (tmp_path / "model" / "preprocessor_config.json").unlink()
    batch = everything(data := etl.Dataset(tmp_path / "datasets" / "spec"))
    assert {key: entry.shape for key, entry in batch.items()} == {"pixel_values": (2, 3, 14, 14), "labels": (2,)}
    assert data.features["pixel_values"].statistics == {"mean": [0.1, 0.2, 0.3], "std": [0.5] * 3}
    cat = batch["pixel_values"][data.decode("labels", batch["labels"]).index("cat")]
    assert (data.transform({"image": photos / "cat" / "0.png"})["pixel_values"] == cat).all()


@pytest.mark.slow
@pytest.mark.skipif(not GROCERY.exists(), reason="ETL_TEST_DATA has no grocery photos")
def test_a_small_model_tells_fruit_from_packages_and_vegetables(tmp_path):
    import torch
    from torch import nn

    from etl.torch import Loader

    features = {"image": {"type": "image", "column": "image", "size": 32}, "label": LABEL | {"column": "aisle"}}
    spec = {"source": str(GROCERY), "output": str(tmp_path), "derive": {"aisle": "split_part(id, '/', 1)"}}
    spec |= {"split": {"fractions": {"train": 0.75, "test": 0.25}, "stratify": "aisle"}, "features": features}
    etl.build(spec, workers=2)
    data = etl.Dataset(tmp_path)
    assert (data.rows() + data.rows("test"), data.rejected) == (len(list(GROCERY.rglob("*.jpg"))), {})
    torch.manual_seed(0)
    stages = [(nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in ((3, 16), (16, 32), (32, 32))]
    model = nn.Sequential(*sum(stages, ()), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 3))
    optimizer, loader = torch.optim.Adam(model.parameters(), 3e-3), Loader(data, batch_size=32, transform=CropAndFlip())
    for batch in (batch for _ in range(25) for batch in loader):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    (batch,) = Loader(data, "test", batch_size=1000)
    accuracy = (model.eval()(batch["image"]).argmax(1) == batch["label"]).float().mean()
    print(f"accuracy {accuracy:.3f}, commonest class {batch['label'].bincount().max() / len(batch['label']):.3f}")
    assert accuracy > batch["label"].bincount().max() / len(batch["label"]) + 0.15
