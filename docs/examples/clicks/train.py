"""Train for one epoch, with checkpoints that hold the fitted state. Run it again, and it goes on from the last."""

import argparse
from pathlib import Path

import torch
from model import ClickModel

import etl
from etl.torch import Loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("checkpoints", type=Path)
parser.add_argument("--batch-size", type=int, default=8192)
parser.add_argument("--every", type=int, default=250, help="steps between checkpoints")
parser.add_argument("--stop", type=int, help="end after this step, as a preempted job would")
options = parser.parse_args()

latest = max(options.checkpoints.glob("step-*/training.pt"), default=None)
# A run stays with the version that it began on, though newer ones may have been built.
data = etl.Dataset(options.dataset, version=latest and etl.Preprocessor(latest.parent / "fitted").version)
torch.manual_seed(0)
model, loader = ClickModel(data.features), Loader(data, "train", batch_size=options.batch_size)
parts = {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.01), "loader": loader}
if latest:
    for name, state in torch.load(latest).items():
        parts[name].load_state_dict(state)
    print(f"Resuming at step {loader.step} of epoch {loader.epoch}.")

for batch in loader if loader.epoch == 0 else ():
    parts["optimizer"].zero_grad()
    torch.nn.functional.cross_entropy(model(batch), batch["label"]).backward()
    parts["optimizer"].step()
    step = batch.step + 1
    if step % options.every == 0 or step == len(loader):
        folder = options.checkpoints / f"step-{step:08}"
        data.save_fitted(folder / "fitted")
        torch.save({name: part.state_dict() for name, part in parts.items()}, folder / "training.tmp")
        (folder / "training.tmp").replace(folder / "training.pt")
    if step == options.stop:
        raise SystemExit(f"Stopped after step {step}.")

with torch.no_grad():
    batches = Loader(data, "validation", batch_size=options.batch_size)
    loss = sum(torch.nn.functional.cross_entropy(model(own), own["label"], reduction="sum") for own in batches)
shares = torch.tensor(data.frequencies("label") / data.rows("train"))
print(f"Trained on {data.rows('train'):,} rows.")
print(f"Validation loss {loss / data.rows('validation'):.4f}, baseline {-(shares * shares.log()).sum():.4f}")
