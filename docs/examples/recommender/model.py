"""The model that train.py trains and serve.py loads."""

import torch
from torch import nn

RESERVED, WIDTH = 3, 16


class Recommender(nn.Module):
    """Compares the item with those in the user's history. It has room for the `max_size` of each vocabulary."""

    def __init__(self, items=60, countries=10, numbers=3):
        super().__init__()
        self.items = nn.Embedding(RESERVED + items, WIDTH, padding_idx=0)
        self.countries = nn.Embedding(RESERVED + countries, 1)
        self.numbers = nn.Linear(numbers, 1)
        self.forget(list(range(1, RESERVED + items)))

    @torch.no_grad()
    def forget(self, ids):
        self.items.weight[ids] = 0.1 * torch.randn(len(ids), WIDTH)

    def forward(self, batch):
        taste = self.items(batch["history"]).sum(1) / batch["history_length"].clamp(min=1)[:, None]
        context = self.countries(batch["country"]) + self.numbers(batch["numbers"])
        return (taste * self.items(batch["item"])).sum(1) + context[:, 0]
