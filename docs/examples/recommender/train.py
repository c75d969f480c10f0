"""Train the last model for an epoch on the newest version. After an interruption, end that epoch instead."""

import argparse
from pathlib import Path

import torch
from model import Recommender
from torch.nn.functional import binary_cross_entropy_with_logits as log_loss

import etl
from etl.torch import Loader

DATASET = "datasets/recommender"


def train(folder=Path("models"), stop=None):
    torch.manual_seed(0)
    model = Recommender()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    last = torch.load(folder / "checkpoint.pt") if (folder / "checkpoint.pt").exists() else None
    interrupted = last and last["loader"]
    data = etl.Dataset(DATASET, version=last["version"] if interrupted else None)
    loader = Loader(data, "train", batch_size=256)
    if last:
        model.load_state_dict(last["model"])
        optimizer.load_state_dict(last["optimizer"])
        model.forget(list(data.retired("item", since=last["version"])))  # these ids now mean other items
    if interrupted:
        loader.load_state_dict(last["loader"])
    etl.pin(DATASET, version=data.version, name="training")  # so that no clean-up removes it
    data.save_fitted(folder / f"fitted-{data.version}")

    for batch in loader:
        optimizer.zero_grad()
        log_loss(model(batch), batch["clicked"].float()).backward()
        optimizer.step()
        step, ended = batch.step + 1, batch.step + 1 == len(loader)
        if step % 10 == 0 or ended:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "version": data.version}
            torch.save(state | {"loader": None if ended else loader.state_dict()}, folder / "checkpoint.tmp")
            (folder / "checkpoint.tmp").replace(folder / "checkpoint.pt")
        if step == stop:
            raise SystemExit(f"Stopped after step {step}.")

    with torch.no_grad():
        batches = Loader(data, "validation", batch_size=4096)
        loss = sum(log_loss(model(batch), batch["clicked"].float(), reduction="sum") for batch in batches)
    shares = torch.tensor(data.frequencies("clicked") / data.rows("train"))
    print(f"Version {data.version}: loss {loss / data.rows('validation'):.3f}, baseline {-shares @ shares.log():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default="models")
    parser.add_argument("--stop", type=int, help="end after this step, as a preempted job would")
    train(**vars(parser.parse_args()))
