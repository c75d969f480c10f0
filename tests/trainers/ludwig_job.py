"""Runs in Ludwig's environment, and prints JSON last: what its network was fed in an epoch, and a refusal."""

import json
import sys

from ludwig.api import LudwigModel

import etl
from etl.errors import InputError
from etl.integrations import ludwig

data = etl.Dataset(sys.argv[1])
config = ludwig.features(data, targets=["label"]) | {"trainer": {"batch_size": 32, "eval_batch_size": 32}}
model = LudwigModel(config, backend="local")
metadata, fed = ludwig.metadata(model, data), {}


def note(name):
    return lambda _, inputs: fed.setdefault(name, []).extend(inputs[0].flatten().tolist())


# The first frame is too small to hold every value, or to give a mean.
model.train_online(next(iter(data.frames(rows=5))), training_set_metadata=metadata)
for name, feature in model.model.input_features.items():
    feature.register_forward_pre_hook(note(name))
for frame in data.frames(rows=200):
    model.train_online(frame, training_set_metadata=metadata)

del config["input_features"][0]["preprocessing"]
try:
    ludwig.metadata(LudwigModel(config, backend="local"), data)
except InputError as error:
    print(json.dumps({"fed": fed, "error": str(error)}))
