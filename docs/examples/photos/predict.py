"""Classify a new photo, without the dataset: python predict.py PHOTO GRAMS ORIGIN"""

import sys

import torch
from model import Classifier

import etl

fitted = etl.Preprocessor("models/fitted")
model = Classifier(fitted.features).eval()
model.head.load_state_dict(torch.load("models/head.pt", map_location="cpu"))

row = dict(zip(["photo", "grams", "origin"], sys.argv[1:], strict=True))  # it brings the joined columns itself
batch = fitted.transform(row, features=["pixel_values", "numbers", "origin"])
chance, best = model({name: torch.from_numpy(entry) for name, entry in batch.items()}).softmax(1).max(1)
print(f"{fitted.decode('labels', best)[0]}: {chance.item():.0%}")
