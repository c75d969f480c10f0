"""Score one raw row from the last checkpoint, without the dataset: python predict.py CHECKPOINTS ROW_AS_JSON"""

import json
import sys
from pathlib import Path

import torch
from model import ClickModel

import etl

latest = max(Path(sys.argv[1]).glob("step-*/training.pt"))
fitted = etl.Preprocessor(latest.parent / "fitted")
model = ClickModel(fitted.features)
model.load_state_dict(torch.load(latest)["model"])

batch = {name: torch.from_numpy(values) for name, values in fitted.transform(json.loads(sys.argv[2])).items()}
chance, best = model(batch).softmax(dim=1).max(dim=1)
print(json.dumps({"clicked": fitted.decode("label", best)[0], "probability": round(chance.item(), 4)}))
