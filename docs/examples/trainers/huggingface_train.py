"""Fine-tune a causal model with Hugging Face's Trainer. Run it again, on any number of processes, to resume.

    torchrun --nproc-per-node 8 huggingface_train.py DATASET MODEL FOLDER

DATASET has a `text` or `chat` feature `input_ids`, built with MODEL's tokenizer, and a validation split.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from etl.integrations.huggingface import Shards, ShardsTrainer

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("folder")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=2e-5)
options = parser.parse_args()

arguments = TrainingArguments(
    output_dir=options.folder,
    num_train_epochs=options.epochs,
    learning_rate=options.learning_rate,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_steps=100,
    use_cpu=not torch.cuda.is_available(),
)
trainer = ShardsTrainer(
    model=AutoModelForCausalLM.from_pretrained(options.model),
    processing_class=AutoTokenizer.from_pretrained(options.model),
    args=arguments,
    train_dataset=Shards(options.dataset, "train"),
    eval_dataset=Shards(options.dataset, "validation"),
)
trainer.train(resume_from_checkpoint=any(Path(options.folder).glob("checkpoint-*")))
trainer.save_state()
