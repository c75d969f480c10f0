"""Train a Ludwig model a frame at a time: python ludwig_train.py DATASET FOLDER

DATASET has numbers, categories, a `label` or a `target`, and a validation split.
"""

import argparse

from ludwig.api import LudwigModel

import etl
from etl.integrations import ludwig

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--rows", type=int, default=65536)
options = parser.parse_args()

data = etl.Dataset(options.dataset)
settings = {"batch_size": 256, "eval_batch_size": 4096, "learning_rate": 0.01}
model = LudwigModel(ludwig.features(data) | {"trainer": settings}, backend="local")
metadata = ludwig.metadata(model, data)
frames, validation = data.frames("train", rows=options.rows), next(iter(data.frames("validation")))

for epoch in range(options.epochs):
    for frame in frames:
        model.train_online(frame, training_set_metadata=metadata)
    print(f"epoch {epoch}: validation loss {model.evaluate(validation)[0]['combined']['loss']:.4f}")

model.save(options.folder)
data.save_fitted(f"{options.folder}/fitted")
