"""Fine-tune a Hugging Face causal model on packed conversations: python train.py DATASET. It needs transformers."""

import argparse

import torch
from transformers import AutoModelForCausalLM

from etl.torch import Loader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("dataset")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--learning-rate", type=float, default=2e-5)
parser.add_argument("--save", help="a folder for the trained model")
options = parser.parse_args()

device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=options.learning_rate)
loader = Loader(options.dataset, "train", batch_size=options.batch_size, device=device)

for epoch in range(options.epochs):
    total = 0.0
    for batch in loader:
        loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total += loss.item()
    print(f"epoch {epoch}: loss {total / len(loader):.4f}")

if options.save:
    model.save_pretrained(options.save)
