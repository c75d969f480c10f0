"""Fine-tune Whisper, and save it in models/whisper. Run it again, and it resumes."""

import argparse
from pathlib import Path

import torch
from transformers import Seq2SeqTrainingArguments, WhisperForConditionalGeneration, WhisperProcessor

import etl
from etl.augment import Augment
from etl.integrations.huggingface import Shards, ShardsSeq2SeqTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="openai/whisper-tiny")
parser.add_argument("--epochs", type=float, default=2)
parser.add_argument("--learning-rate", type=float, default=1e-4)
options = parser.parse_args()

data, folder = etl.Dataset("datasets/speech"), Path("models/whisper")
trainer = ShardsSeq2SeqTrainer(
    model=WhisperForConditionalGeneration.from_pretrained(options.model),
    processing_class=WhisperProcessor.from_pretrained(options.model),
    args=Seq2SeqTrainingArguments(
        folder,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        per_device_train_batch_size=4,
        eval_strategy="epoch",
        eval_on_start=True,
        save_strategy="epoch",
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=Shards(data, "train", transform=Augment(spec_augment=True)),
    eval_dataset=Shards(data, "validation"),
)
trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
trainer.save_model()
trainer.save_state()
data.save_fitted(folder / "fitted")
