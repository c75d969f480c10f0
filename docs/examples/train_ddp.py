"""Train with DistributedDataParallel, and resume from a checkpoint on any number of processes.

    torchrun --standalone --nproc-per-node 2 train_ddp.py DATASET checkpoint.pt

DATASET has a `number` feature `dense`, made with `columns`, a `label` feature `label`, and a validation split.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

import etl
from etl.torch import Loader

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("checkpoint", type=Path)
parser.add_argument("--epochs", type=int, default=2)
parser.add_argument("--batch-size", type=int, default=256, help="for each process")
parser.add_argument("--save-every", type=int, default=100, help="steps")
args = parser.parse_args()

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
else:
    device = torch.device("cpu")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

loader = Loader(args.dataset, "train", batch_size=args.batch_size, device=device)
saved = torch.load(args.checkpoint, map_location=device) if args.checkpoint.exists() else None
if saved:
    loader.load_state_dict(saved["loader"])

# After the state is loaded, so that the model is sized for the version that the checkpoint was trained on.
features = etl.Dataset(args.dataset, version=loader.version).features
model = torch.nn.Linear(features["dense"].shape[0], features["label"].cardinalities[0]).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
if saved:
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
parallel = torch.nn.parallel.DistributedDataParallel(model)


def save():
    """The loader's state is the same on every rank, so one of them saves it."""
    if loader.rank == 0:
        draft = args.checkpoint.with_suffix(".draft")
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        torch.save({name: part.state_dict() for name, part in parts.items()}, draft)
        draft.replace(args.checkpoint)


for epoch in range(loader.epoch, args.epochs):
    for batch in loader:
        loss = cross_entropy(parallel(batch["dense"]), batch["label"])
        # A rank with a stand-in row still joins the step, and adds nothing to it.
        (loss * (not batch.filler)).backward()
        optimizer.step()
        optimizer.zero_grad()
        # The step goes back to 0 with an epoch's last batch, so this also saves after each epoch.
        if loader.step % args.save_every == 0:
            save()
    if loader.rank == 0:
        print(f"epoch {epoch}: loss {loss.item():.3f}; {loader.stats}")

# Ranks have different numbers of rows, so they add up their sums and counts, and do not average their means.
totals = torch.zeros(2, dtype=torch.float64, device=device)
validation = Loader(
    args.dataset, "validation", batch_size=args.batch_size, device=device, version=loader.version, mask_key="real"
)
with torch.no_grad():
    for batch in validation:
        losses = cross_entropy(model(batch["dense"]), batch["label"], reduction="none")
        totals += torch.stack([losses[batch["real"]].sum(), batch["real"].sum()])
dist.all_reduce(totals)
if loader.rank == 0:
    print(f"validation loss: {totals[0] / totals[1]:.6f}")

dist.barrier()
dist.destroy_process_group()
