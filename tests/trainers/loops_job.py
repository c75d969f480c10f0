"""`python -m tests.trainers.loops_job DATASET FOLDER` runs the examples for DDP, accelerate and Lightning on 1, 3 and
8 ranks, and writes FOLDER/results.json.
"""

import contextlib
import io
import json
import os
import runpy
import sys
from functools import partial
from pathlib import Path

import lightning
import torch
import torch._dynamo  # each rank's first optimizer would import it
from lightning.pytorch.plugins.environments import TorchElasticEnvironment

from etl.integrations.accelerate import ShardsAccelerator
from etl.integrations.lightning import ShardsCallback
from etl.torch import Loader
from tests.environments import ROOT
from tests.trainers.forks import KEPT, on_ranks

EXAMPLES = ROOT / "docs/examples"
BATCH = 2


def printed_loss(script, *arguments):
    """The validation loss of the model as it starts, which only the first rank prints."""
    torch.manual_seed(0)
    sys.argv = [script, *map(str, arguments), "--epochs=0", f"--batch-size={BATCH}"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        KEPT.append(runpy.run_path(str(EXAMPLES / script), run_name="__main__"))
    return [float(line.split()[-1]) for line in output.getvalue().splitlines()]


def with_lightning(data):
    ranks = int(os.environ["WORLD_SIZE"])
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    started = {"strategy": "ddp", "devices": ranks, "plugins": [TorchElasticEnvironment()], "accelerator": "cpu"}
    trainer = lightning.Trainer(callbacks=[ShardsCallback()], max_epochs=1, **quiet, **started)
    classifier = runpy.run_path(str(EXAMPLES / "train_lightning.py"))["Classifier"]

    class OneStep(classifier):
        def train_dataloader(self):
            return Loader(data, "validation", batch_size=8)

        def validation_step(self, batch):
            super().validation_step(batch)
            # As with tokens, a stand-in has no target, and the mean over none is NaN.
            loss = self.loss(batch | {"label": batch["label"].masked_fill(torch.tensor(batch.filler), -100)})
            self.log("weighted", loss, batch_size=len(batch["label"]), sync_dist=True)
            for reduction in ("sum", "min"):
                self.log(reduction, float(len(batch["label"])) + batch.real_rows, reduce_fx=reduction, sync_dist=True)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    torch.manual_seed(0)
    model = OneStep(data, BATCH * ranks)
    (metrics,) = trainer.validate(model, verbose=False)
    trainer.fit(model)
    KEPT.append(trainer)
    return metrics | {"bias": model.model.bias.tolist()}


def with_accelerate(data):
    accelerator = ShardsAccelerator(cpu=True, gradient_accumulation_steps=2)
    torch.manual_seed(0)
    model, loader = torch.nn.Linear(2, 2), Loader(data, batch_size=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    updates = -(-len(loader) // 2)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / updates))
    model, optimizer, schedule, loader = accelerator.prepare(model, optimizer, schedule, loader)
    result = {"rates": [], "ids": [], "objects": [], "stand-ins": []}
    for batch in loader:
        with accelerator.accumulate(model):
            scale = torch.ones((), requires_grad=True)
            accelerator.backward(scale * model(batch["dense"]).sum())
            result["stand-ins"] += [float(scale.grad)] * batch.filler
            result["rates"] += schedule.get_last_lr() * accelerator.sync_gradients
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    for batch in accelerator.prepare(Loader(data, batch_size=3, fixed_shape=True)):
        result["ids"] += accelerator.gather_for_metrics(batch["id"]).tolist()
        result["objects"] += accelerator.gather_for_metrics(batch["id"].tolist())
    return result | {"updates": updates}


def main(data, folder):
    # An example ends its process group, so it is the last job of its ranks.
    launches = [
        {"ddp": partial(printed_loss, "train_ddp.py", data, Path(folder, "none.pt"))},
        {"lightning": partial(with_lightning, data)},
        {
            "loop": partial(with_accelerate, data),
            "accelerate": partial(printed_loss, "train_accelerate.py", data, Path(folder, "none")),
        },
    ]
    results = {
        count: {name: own for jobs in launches for name, own in on_ranks(count, jobs).items()} for count in (1, 3, 8)
    }
    Path(folder, "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
