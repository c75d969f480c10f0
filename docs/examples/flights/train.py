"""Train a small delay model on the flights' shards, and compare it with always guessing the commonest class.

python train.py DATASET
"""

import sys

import torch
from torch import nn

import etl
from etl.torch import Loader

EPOCHS, WIDTH = 3, 8


class DelayModel(nn.Module):
    def __init__(self, features):
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(size, WIDTH) for size in features["categories"].cardinalities)
        inputs = len(features["numbers"].columns) + WIDTH * len(self.embeddings)
        self.layers = nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, *features["late"].cardinalities))

    def forward(self, batch):
        embedded = [embedding(batch["categories"][:, i]) for i, embedding in enumerate(self.embeddings)]
        return self.layers(torch.cat([batch["numbers"], *embedded], dim=1))


torch.manual_seed(0)
device = "cuda" if torch.cuda.is_available() else "cpu"
data = etl.Dataset(sys.argv[1])
model = DelayModel(data.features).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)

train = Loader(data, "train", batch_size=1024, device=device)
for epoch in range(EPOCHS):
    total, classes = 0.0, 0
    for batch in train:
        loss = nn.functional.cross_entropy(model(batch), batch["late"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
        classes += torch.bincount(batch["late"], minlength=2)
    print(f"epoch {epoch + 1}: loss {total / len(train):.4f}")

right = majority = 0
with torch.no_grad():
    for batch in Loader(data, "validation", batch_size=8192, device=device):
        right += (model(batch).argmax(dim=1) == batch["late"]).sum().item()
        majority += (batch["late"] == classes.argmax()).sum().item()
rows = data.rows("validation")
print(f"validation accuracy {right / rows:.1%}, majority baseline {majority / rows:.1%} ({rows:,} flights)")
