"""Runs beside transformers, in the photo example's folder.

`new` saves a tiny ResNet. `losses` prints the classifier's validation loss on the stored batch, and on the one that
the model's own processor and NumPy make of the raw files.
"""

import csv
import runpy
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from transformers import ResNetConfig, ResNetModel, set_seed
from transformers.models.auto.image_processing_auto import AutoImageProcessor

import etl
from etl.torch import Loader

processor = AutoImageProcessor.from_pretrained("microsoft/resnet-50", backend="pil")


def table(name, key):
    return {row[key]: row for row in csv.DictReader(Path("raw", name).read_text().splitlines())}


if sys.argv[1] == "new":
    set_seed(0)
    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])).save_pretrained("tiny")
    processor.save_pretrained("tiny")
else:
    data, photos, products = (
        etl.Dataset("datasets/photos"),
        table("photos.csv", "photo"),
        table("products.csv", "product"),
    )
    [train], [ours] = (Loader(data, split, batch_size=1000) for split in ("train", "validation"))
    trained, rows = ([products[photos[path]["product"]] for path in batch["photo"]] for batch in (train, ours))
    known, grams = (np.log1p([float(row["grams"]) for row in own]) for own in (trained, rows))
    images = [ImageOps.exif_transpose(Image.open(Path("raw", path))) for path in ours["photo"]]
    fruits = sorted({row["fruit"] for row in trained})
    theirs = ours | {
        "pixel_values": processor(images, return_tensors="pt")["pixel_values"],
        "numbers": torch.tensor((grams - known.mean()) / known.std()).float()[:, None],
        "labels": torch.tensor([fruits.index(row["fruit"]) for row in rows]),
    }
    model = runpy.run_path("model.py")["Classifier"](data.features).eval()
    model.head.load_state_dict(torch.load("models/head.pt"))
    print(*(torch.nn.functional.cross_entropy(model(batch), batch["labels"]).item() for batch in (ours, theirs)))
