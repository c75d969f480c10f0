"""Teach a model to chat, and then which replies are better: python tune.py [MODEL]"""

import sys

import torch
from trl import DPOConfig, SFTConfig

from etl.integrations.trl import Shards, ShardsDPOTrainer, ShardsSFTTrainer

gpu = torch.cuda.is_available()
common = {"max_length": None, "use_cpu": not gpu, "bf16": gpu, "activation_checkpointing": False, "save_strategy": "no"}


def tune(kind, model, arguments, dataset):
    trainer = kind(
        model=model,
        args=arguments,
        train_dataset=Shards(dataset, "train"),
        eval_dataset=Shards(dataset, "validation"),
    )
    trainer.train()
    trainer.save_model()
    trainer.save_metrics("eval", trainer.evaluate())


chat = SFTConfig("models/chat", learning_rate=5e-3, num_train_epochs=5, per_device_train_batch_size=2, **common)
tune(ShardsSFTTrainer, sys.argv[1] if sys.argv[1:] else "models/pretrained", chat, "datasets/chats")
preferences = DPOConfig("models/final", learning_rate=5e-4, max_steps=12, **common)
tune(ShardsDPOTrainer, "models/chat", preferences, "datasets/preferences")
