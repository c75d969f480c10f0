"""Train on preferences with TRL's DPO trainer. Run it again, on any number of processes, to resume.

    torchrun --nproc-per-node 8 dpo_train.py DATASET MODEL FOLDER

DATASET has a paired `preference` feature, built with MODEL's tokenizer, and a validation split.
"""

import argparse
from pathlib import Path

import torch
from trl import DPOConfig

from etl.integrations.trl import Shards, ShardsDPOTrainer

parser = argparse.ArgumentParser()
parser.add_argument("dataset")
parser.add_argument("model")
parser.add_argument("folder")
options = parser.parse_args()

gpu = torch.cuda.is_available()
trainer = ShardsDPOTrainer(
    model=options.model,
    args=DPOConfig(options.folder, max_length=None, eval_strategy="epoch", use_cpu=not gpu, bf16=gpu),
    train_dataset=Shards(options.dataset, "train"),
    eval_dataset=Shards(options.dataset, "validation"),
)
trainer.train(resume_from_checkpoint=any(Path(options.folder).glob("checkpoint-*")))
trainer.save_state()
