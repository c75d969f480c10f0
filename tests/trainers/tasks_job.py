"""Runs beside TRL: `python -m tests.trainers.tasks_job FOLDER [TASK ...]` writes FOLDER/results.json."""

import json
import sys
from functools import partial
from pathlib import Path

import torch

from etl.integrations.huggingface import Shards
from tests.trainers.forks import on_ranks
from tests.trainers.guards import GUARDS
from tests.trainers.tasks import ROWS, TASKS, write_raw

RANKS = (1, 3, 8)


def build(folder, names):
    write_raw(folder)
    for name in names:
        TASKS[name].build(folder, name)


def trained(trainer, dataset):
    metrics = trainer.evaluate(dataset)
    before = weights(trainer)
    trainer.train()
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    return {"metrics": metrics, "losses": losses, "update": (weights(trainer) - before).tolist()}


def weights(trainer):
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def against_the_stock_trainer(folder, name):
    """Two steps over all rows, in a batch with room for one more."""
    task = TASKS[name]
    shards = Shards(folder / name, shuffle=False, batch_size=ROWS + 1, **task.options)
    return {"ours": trained(task.trainer(folder, shards), shards), "theirs": trained(*task.reference(folder, name))}


def shared_among_ranks(folder, name):
    """An evaluation in batches of two, and on eight ranks a training step, for which there are too few rows."""
    task, steps = TASKS[name], []
    shards = Shards(folder / name, batch_size=1, **task.options)
    trainer = task.trainer(folder, shards, settings={"max_steps": -1, "num_train_epochs": 1})
    result = {"metrics": trainer.evaluate(Shards(folder / name, batch_size=2, **task.options))}
    if trainer.args.world_size == 8:
        step = trainer.training_step

        def watched(model, inputs, *rest):
            steps.append((inputs.filler, float(loss := step(model, inputs, *rest))))
            return loss

        trainer.training_step = watched
        trainer.train()
        result |= {"steps": steps, "finite": bool(weights(trainer).isfinite().all())}
    return result


def generated(folder):
    """T5's own texts, with the labels of their rows."""
    settings = {"predict_with_generate": True, "generation_max_length": 5, "label_smoothing_factor": 0.1}
    shards = Shards(folder / "T5", batch_size=2)
    found = TASKS["T5"].trainer(folder, shards, settings=settings).predict(shards)
    rows = zip(found.predictions.tolist(), found.label_ids.tolist(), strict=True)
    texts = sorted([[token for token in ids if token > 0] for ids in row] for row in rows)
    return {"rows": texts, "loss": found.metrics["test_loss"]}


def main(folder, *names):
    folder, names = Path(folder), names or list(TASKS)
    (failed,) = on_ranks(1, {"build": partial(build, folder, names)})["build"]
    assert not failed, failed["failure"]
    alone = {name: partial(against_the_stock_trainer, folder, name) for name in names}
    guards = {name: partial(guard, folder) for name, guard in GUARDS.items()}
    results = {"alone": {name: own for name, (own,) in on_ranks(1, alone | guards).items()}}
    jobs = {name: partial(shared_among_ranks, folder, name) for name in names}
    jobs |= {"generated": partial(generated, folder)} if "T5" in names else {}
    results |= {str(count): on_ranks(count, jobs) for count in RANKS}
    (folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
