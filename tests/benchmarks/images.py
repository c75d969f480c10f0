"""20,000 photos in class folders: the build, and reading at 224 pixels, beside WebDataset with Pillow."""

import json
import shutil
import statistics
import sys
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import etl
from etl.augment import CropAndFlip
from tests.benchmarks.contest import OURS, alternate, build_command, sized, timed
from tests.benchmarks.measure import WORK, measure
from tests.benchmarks.results import ahead
from tests.environments import TORCH, environment

PEER = "WebDataset"
SHARDS, TARS = WORK / "images-shards", WORK / "images-tars"
# The usual sizes in ImageNet and COCO. The files take about 100 kB each, as ImageNet's do.
SIZES = [(500, 375), (500, 375), (375, 500), (500, 333), (640, 480)]
CLASSES, SCENES = 100, 200
FEATURES = {"image": {"type": "image", "column": "image", "size": 224}, "label": {"type": "label", "column": "label"}}
# To crop as the peer does, we store images as large as it does.
LARGER, CROPPED = WORK / "images-shards-256", "cropped and flipped"
READS = {
    CROPPED: (LARGER, CropAndFlip(size=224)),
    "enlarged and flipped": (SHARDS, CropAndFlip()),
    "as stored": (SHARDS, None),
}


def scene(number):
    """Noise at several scales, which compresses about as a photo does."""
    random, size = np.random.default_rng(number), SIZES[number % len(SIZES)]
    image = Image.new("RGB", size)
    for count, (cell, channels) in enumerate([(100, (3,)), (20, (3,)), (4, ()), (1, ())], 1):
        noise = Image.fromarray(random.integers(0, 256, (size[1] // cell, size[0] // cell, *channels), np.uint8))
        image = Image.blend(image, noise.resize(size, Image.Resampling.BILINEAR).convert("RGB"), 1 / count)
    return image


def photos(count):
    folder = WORK / f"photos-{count}"
    if not folder.exists():
        scenes, draft = [scene(number) for number in range(min(count, SCENES))], WORK / "photos-draft"

        def save(number):
            (path := draft / f"class{number % CLASSES}" / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
            scenes[number % SCENES].copy().save(path, quality=90, comment=str(number))

        shutil.rmtree(draft, ignore_errors=True)
        with ThreadPoolExecutor() as pool:
            list(pool.map(save, range(count)))
        draft.rename(folder)
    return folder


def peer(job, source, output):
    python = environment("webdataset", [TORCH, "webdataset", "pillow==13.0.0", "numpy"])
    return [python, Path(__file__).with_name("images_peer.py"), job, source, output]


def images_in(tar):
    with tarfile.open(tar) as members:
        return sum(member.name.endswith(".jpg") for member in members)


def build(options):
    """It leaves what each contender wrote, for `read`."""
    output, source = WORK / "images-output", photos(options.images)

    def contenders(folder):
        spec = {"source": str(folder), "output": str(output), "features": FEATURES}
        return {OURS: build_command(spec), PEER: peer("build", folder, output)}

    def check(name):
        count = etl.Dataset(output).rows() if name == OURS else sum(map(images_in, output.glob("*.tar")))
        assert count == options.images
        shutil.rmtree(kept := SHARDS if name == OURS else TARS, ignore_errors=True)
        output.rename(kept)

    for command in contenders(photos(300)).values():
        timed(command, output)
    runs = alternate(contenders(source), output, options.rounds, check, ("images", source))
    return ahead("Building images", PEER, runs[OURS], runs[PEER], 1, options)


def our_speed(shards, transform):
    from etl.torch import Loader

    loader = Loader(shards, batch_size=64, transform=transform)
    for _ in range(2):
        began = time.perf_counter()
        images = sum(len(batch["image"]) for batch in loader)
    return images / (time.perf_counter() - began)


def read(options):
    """Each reads a second epoch. Ours gives scaled float32, and the peer uint8."""
    features = FEATURES | {"image": FEATURES["image"] | {"size": 256}}
    timed(build_command({"source": str(photos(options.images)), "output": str(LARGER), "features": features}), LARGER)
    speeds = {name: [] for name in (*READS, PEER)}
    for _ in range(options.rounds):
        for name, own in READS.items():
            speeds[name].append(our_speed(*own))
        theirs = json.loads(measure(peer("read", WORK, TARS)).output)
        assert theirs["images"] == options.images
        speeds[PEER].append(theirs["images"] / theirs["seconds"])
    medians = {name: statistics.median(own) for name, own in speeds.items()}
    for name, speed in medians.items():
        print(f"{name:25}{speed:9,.0f} images/s  {speed / medians[PEER]:5.1f} times the peer")
    shutil.rmtree(LARGER)
    return ahead("Reading images", PEER, speeds[CROPPED], speeds[PEER], 3, options, "images/s")


def main():
    options = sized(__doc__, images=(2000, 20_000))
    met = [build(options), read(options)]
    for folder in (SHARDS, TARS):
        shutil.rmtree(folder)
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
