"""Runs beside transformers: for each model in a folder, our batch against its own image processor's, and their loss."""

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image, ImageOps
from transformers import AutoConfig, AutoModelForImageClassification
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import etl
from etl.torch import Loader

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {"vit": SMALL, "dinov2": SMALL, "resnet": {"embedding_size": 8, "hidden_sizes": [8], "depths": [1]}}

folder, found = Path(sys.argv[1]), {}
data = etl.Dataset(folder / "dataset")
(batch,) = Loader(data, batch_size=1000)
images = [ImageOps.exif_transpose(Image.open(folder / "photos" / path)) for path in batch["path"]]
for name, info in data.features.items():
    if info.kind != "image":
        continue
    processor = AutoImageProcessor.from_pretrained(info.options["processor"], backend="pil")
    theirs = processor(images, do_convert_rgb=True, return_tensors="pt")["pixel_values"]
    assert theirs.shape == batch[name].shape, name
    levels = (theirs - batch[name]).abs().amax((0, 2, 3)) * 255 * torch.tensor(info.statistics["std"])
    found[name] = {"levels": levels.max().item()}
    if name in MODELS:
        transformers.set_seed(0)
        config = AutoConfig.for_model(name, num_labels=len(data.vocabulary("labels")), **MODELS[name])
        model = AutoModelForImageClassification.from_config(config).eval()
        classes = torch.tensor([data.vocabulary("labels").index(path.split("/")[0]) for path in batch["path"]])
        ours = {"pixel_values": batch[name], "labels": batch["labels"]}
        found[name]["losses"] = [model(**ours).loss.item(), model(pixel_values=theirs, labels=classes).loss.item()]
print(json.dumps(found))
