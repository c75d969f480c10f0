"""Pre-train models/new on the mixture. Run it again, with the same weights or others, and it resumes."""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback, TrainingArguments

from etl.integrations.huggingface import Shards, ShardsTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--weights", nargs="+", default=[], metavar="SOURCE=SHARE", help="by default, the spec's")
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--stop", type=int, help="end after this step, as a preempted job would")
parser.add_argument("--folder", type=Path, default="models/pretrained")
options = parser.parse_args()
weights = {source: float(share) for source, share in (weight.split("=") for weight in options.weights)}


class Stop(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == options.stop:
            control.should_save = control.should_training_stop = True


trainer = ShardsTrainer(
    model=AutoModelForCausalLM.from_pretrained("models/new"),
    processing_class=AutoTokenizer.from_pretrained("models/new"),
    args=TrainingArguments(
        options.folder, max_steps=options.steps, learning_rate=5e-3, use_cpu=not torch.cuda.is_available()
    ),
    train_dataset=Shards("datasets/corpus", "train", weights=weights or None),
    eval_dataset={source: Shards("datasets/corpus", "validation", source=source) for source in ("web", "books")},
    callbacks=[Stop()],
)
trainer.train(resume_from_checkpoint=any(options.folder.glob("checkpoint-*")))
trainer.save_model()
trainer.save_metrics("eval", trainer.evaluate())
