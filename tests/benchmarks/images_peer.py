"""`python images_peer.py build|read SOURCE OUTPUT`: class folders to WebDataset tars with Pillow, and an epoch of them.

The tars hold JPEGs whose shorter side is 256. Reading crops 224 pixels and flips at random, and leaves them as uint8.
"""

import io
import json
import os
import random
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

CORES, STORED, CROPPED, BATCH_SIZE, TAR_IMAGES = os.cpu_count(), 256, 224, 64, 2000


def write_tar(path, examples):
    # Writing needs no torch, which would take seconds to import.
    sys.modules["torch"] = None
    import webdataset

    with webdataset.TarWriter(str(path)) as writer:
        for file, number in examples:
            photo, sink = Image.open(file), io.BytesIO()
            photo.draft("RGB", (STORED, STORED))
            ImageOps.exif_transpose(photo, in_place=True)
            ImageOps.cover(photo, (STORED, STORED), Image.Resampling.BILINEAR).save(sink, "JPEG", quality=90)
            writer.write({"__key__": file.stem, "cls": number, "jpg": sink.getvalue()})
    return len(examples)


def build(source, output):
    examples = [(file, number) for number, folder in enumerate(sorted(source.iterdir())) for file in folder.iterdir()]
    random.Random(0).shuffle(examples)
    count = CORES * -(-len(examples) // (CORES * TAR_IMAGES))
    with ProcessPoolExecutor(CORES) as pool:
        tars = [pool.submit(write_tar, output / f"{n:04}.tar", examples[n::count]) for n in range(count)]
    return {"images": sum(tar.result() for tar in tars)}


def example(sample):
    photo = Image.open(io.BytesIO(sample["jpg"]))
    left, top = random.randrange(photo.width - CROPPED + 1), random.randrange(photo.height - CROPPED + 1)
    photo = photo.crop((left, top, left + CROPPED, top + CROPPED))
    photo = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.getrandbits(1) else photo
    return np.asarray(photo).transpose(2, 0, 1), int(sample["cls"])


def read(source, output):
    import webdataset
    from torch.utils.data import DataLoader

    tars = sorted(map(str, output.glob("*.tar")))
    batches = webdataset.WebDataset(tars, shardshuffle=len(tars)).shuffle(1000).map(example).batched(BATCH_SIZE)
    loader = DataLoader(batches, None, num_workers=CORES, persistent_workers=True)
    for _ in range(2):
        began = time.perf_counter()
        images = sum(len(pixels) for pixels, _ in loader)
    return {"images": images, "seconds": time.perf_counter() - began}


if __name__ == "__main__":
    print(json.dumps({"build": build, "read": read}[sys.argv[1]](*map(Path, sys.argv[2:]))))
