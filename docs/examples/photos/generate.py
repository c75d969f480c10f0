"""Tell fruit by its photo and its weight. Install `shard-etl[image,torch]` and transformers, copy this folder, and:

    python generate.py
    etl build photos.yaml
    python train.py
    python predict.py raw/photos/0-0.jpg 150 Spain

Two kinds of the made-up fruit share each colour, so the model needs both the photo and the table.
"""

import csv
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageDraw

FRUITS = [("apple", "red", 150), ("cherry", "red", 8), ("melon", "green", 1500), ("lime", "green", 60)]
FRUITS += [("plum", "purple", 60), ("grape", "purple", 8), ("lemon", "yellow", 150), ("pomelo", "yellow", 1500)]
chance = np.random.default_rng(0)


def photograph(path, colour):
    """As phones do, it stores some photos on their side, with a tag that says so."""
    width, height = map(int, chance.integers(240, 400, size=2))
    photo = Image.new("RGB", (width, height), "lightgrey")
    ImageDraw.Draw(photo).circle(chance.uniform(0.4, 0.6, 2) * photo.size, chance.uniform(60, 100), fill=colour)
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = int(chance.choice([1, 6]))
    photo.save(path, exif=tags)


def write_table(name, rows):
    with Path("raw", name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


Path("raw/photos").mkdir(parents=True, exist_ok=True)
products, photos = [["product", "fruit", "grams", "origin"]], [["product", "photo"]]
for product in range(80):
    fruit, colour, grams = FRUITS[product % len(FRUITS)]
    products.append([product, fruit, round(grams * chance.uniform(0.8, 1.2)), chance.choice(["Spain", "Peru", ""])])
    for view in range(3):
        photos.append([product, f"photos/{product}-{view}.jpg"])
        photograph(Path("raw", photos[-1][1]), colour)
Path("raw/photos/79-2.jpg").unlink()  # a build lists it as missing, and goes on
write_table("products.csv", products)
write_table("photos.csv", photos)
