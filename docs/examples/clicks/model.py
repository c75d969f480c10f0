"""The model that train.py trains and predict.py loads."""

import torch


class ClickModel(torch.nn.Module):
    def __init__(self, features):
        """`features` are those of an `etl.Dataset` or of an `etl.Preprocessor`."""
        super().__init__()
        sparse = features["sparse"]
        widths = [min(8, width) for width in sparse.embedding_sizes]
        self.tables = torch.nn.ModuleList(map(torch.nn.Embedding, sparse.cardinalities, widths))
        for table in self.tables:
            torch.nn.init.normal_(table.weight, std=0.01)
        inputs, classes = sum(widths) + features["dense"].shape[0], features["label"].cardinalities[0]
        self.head = torch.nn.Sequential(torch.nn.Linear(inputs, 32), torch.nn.ReLU(), torch.nn.Linear(32, classes))

    def forward(self, batch):
        embedded = [table(batch["sparse"][:, column]) for column, table in enumerate(self.tables)]
        return self.head(torch.cat([batch["dense"], *embedded], dim=1))
