"""Train with accelerate, and resume from its checkpoints.

    accelerate launch train_accelerate.py DATASET FOLDER

DATASET has a `number` feature `dense`, made with `columns`, a `label` feature `label`, and a validation split.
"""

import argparse
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

import etl
from etl.integrations.accelerate import ShardsAccelerator
from etl.torch import Loader

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=256, help="for each process")
args = parser.parse_args()

accelerator = ShardsAccelerator()
loader = Loader(args.dataset, "train", batch_size=args.batch_size)
validation = Loader(args.dataset, "validation", batch_size=args.batch_size, version=loader.version)
features = etl.Dataset(args.dataset, version=loader.version).features
model = torch.nn.Linear(features["dense"].shape[0], features["label"].cardinalities[0])
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

model, optimizer, loader, validation = accelerator.prepare(model, optimizer, loader, validation)
accelerator.register_for_checkpointing(loader)
if args.folder.exists():
    accelerator.load_state(args.folder)

for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        loss = cross_entropy(model(batch["dense"]), batch["label"])
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state(args.folder)
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}; {loader.stats}")

losses = []
with torch.no_grad():
    for batch in validation:
        own = cross_entropy(model(batch["dense"]), batch["label"], reduction="none")
        losses.append(accelerator.gather_for_metrics(own))
accelerator.print(f"validation loss: {torch.cat(losses).mean():.6f}")
accelerator.end_training()
