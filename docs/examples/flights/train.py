"""Train a small delay model on the flights' shards, with the joined columns and without, and score both.

python train.py DATASET
"""

import sys

import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import etl
from etl.torch import Loader

EPOCHS, WIDTH = 2, 4
NUMBERS = {"timetable alone": ["numbers"], "with weather, planes and recent departures": ["numbers", "joined"]}


class DelayModel(nn.Module):
    def __init__(self, features, numbers):
        super().__init__()
        self.numbers = numbers
        self.embeddings = nn.ModuleList(nn.Embedding(size, WIDTH) for size in features["categories"].cardinalities)
        inputs = sum(len(features[name].columns) for name in numbers) + WIDTH * len(self.embeddings)
        self.layers = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, *features["late"].cardinalities))

    def forward(self, batch):
        embedded = [embedding(batch["categories"][:, i]) for i, embedding in enumerate(self.embeddings)]
        return self.layers(torch.cat([*(batch[name] for name in self.numbers), *embedded], dim=1))


def trained(numbers):
    torch.manual_seed(0)
    model = DelayModel(data.features, numbers).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    train = Loader(data, "train", batch_size=1024, device=device)
    for _ in range(EPOCHS):
        for batch in train:
            loss = nn.functional.cross_entropy(model(batch), batch["late"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return model


@torch.no_grad()
def score(model):
    batches = Loader(data, "validation", batch_size=8192, device=device)
    labels, chances = zip(*((batch["late"], model(batch).softmax(dim=1)[:, 1]) for batch in batches), strict=True)
    return roc_auc_score(torch.cat(labels).cpu(), torch.cat(chances).cpu())


device = "cuda" if torch.cuda.is_available() else "cpu"
data = etl.Dataset(sys.argv[1])
print(f"Area under the ROC curve on the last {data.rows('validation'):,} flights (0.5 is chance):")
for name, numbers in NUMBERS.items():
    print(f"  {score(trained(numbers)):.3f}  {name}")
