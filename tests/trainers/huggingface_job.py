"""Runs in the trainer's environment: `python -m tests.trainers.huggingface_job JOBS`, a JSON file of a list of jobs.

For each job, a rank writes `<out>.<rank>.json` with the rows of every batch that it trained on, and what came of it.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

from etl.errors import EtlError
from etl.integrations.huggingface import Shards, ShardsTrainer


class Watched(ShardsTrainer):
    def training_step(self, model, inputs, *args, **kwargs):
        self.seen.append([] if getattr(inputs, "filler", False) else inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *args, **kwargs)


class Signal(transformers.TrainerCallback):
    def __init__(self, path):
        self.path = Path(path)

    def on_step_end(self, *_, **__):
        self.path.touch()


def count_labels(prediction):
    return {"rows": len(prediction.predictions), "labels": int((prediction.label_ids != -100).sum())}


def run(out, model, data, arguments, shards=None, resume=None, kind="CausalLM", config=None, odd=None, signal=None):
    transformers.set_seed(0)
    model_class = getattr(transformers, f"AutoModelFor{kind}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    rows = Shards(data, "train", **(shards or {}))
    if odd == "list":
        rows = [{"input_ids": [5, 6, n], "labels": [5, 6, n]} for n in range(8, 16)]
    usual = {"output_dir": out, "use_cpu": True, "logging_steps": 1, "disable_tqdm": True, "learning_rate": 0.01}
    trainer = Watched(
        model=model_class.from_pretrained(model, **(config or {})),
        args=transformers.TrainingArguments(**(usual | arguments)),
        processing_class=tokenizer,
        train_dataset=rows,
        data_collator=(lambda rows: rows) if odd == "collator" else None,
        compute_metrics=count_labels,
        callbacks=[Signal(signal)] if signal else None,
    )
    trainer.seen = []
    try:
        trainer.train(resume_from_checkpoint=resume)
        result = {"log": trainer.state.log_history[:], "steps": trainer.state.global_step}
        result["weights"] = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).tolist()
        if odd == "evaluate":
            result["metrics"] = trainer.evaluate(Shards(data, "validation"))
            result["row_losses"] = row_losses(trainer.model, data)
    except EtlError as error:
        result = {"error": str(error)}
    Path(f"{out}.{trainer.args.process_index}.json").write_text(json.dumps(result | {"seen": trainer.seen}))
    trainer.accelerator.wait_for_everyone()


@torch.no_grad()
def row_losses(model, data):
    from etl.torch import Loader

    rows = Loader(data, "validation", batch_size=1, rank=0, world_size=1)
    return [(model(**row).loss.item(), int((row["labels"] != -100).sum())) for row in rows]


if __name__ == "__main__":
    for job in json.loads(Path(sys.argv[1]).read_text()):
        run(**job)
