"""Train with accelerate, and resume from its checkpoints.

    accelerate launch train_accelerate.py DATASET FOLDER

DATASET has a `number` feature `dense`, made with `columns`, and a `label` feature `label`.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy

import etl
from etl.torch import Loader

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("folder", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=256, help="for each process")
args = parser.parse_args()

accelerator = Accelerator()
# accelerate moves only the batches of a DataLoader, so the loader is told the device.
loader = Loader(args.dataset, "train", batch_size=args.batch_size, device=accelerator.device)
features = etl.Dataset(args.dataset, version=loader.version).features
model = torch.nn.Linear(features["dense"].shape[0], features["label"].cardinalities[0])
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)

# `prepare` hands the loader back as it is: it already gives each rank its own rows.
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
accelerator.register_for_checkpointing(loader)
if args.folder.exists():
    accelerator.load_state(args.folder)

for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        loss = cross_entropy(model(batch["dense"]), batch["label"])
        accelerator.backward(loss * (not batch.filler))
        optimizer.step()
        optimizer.zero_grad()
    accelerator.save_state(args.folder)
    accelerator.print(f"epoch {epoch}: loss {loss.item():.3f}; {loader.stats}")

accelerator.end_training()
