"""The model that train.py trains and predict.py loads: a pre-trained ResNet, left as it is, under a small head."""

import os

import torch
from torch import nn
from transformers import AutoModel


class Classifier(nn.Module):
    def __init__(self, features):
        """`features` are those of an `etl.Dataset` or of an `etl.Preprocessor`."""
        super().__init__()
        self.backbone = AutoModel.from_pretrained(os.environ.get("MODEL", "microsoft/resnet-50")).requires_grad_(False)
        seen, classes = self.backbone.config.hidden_sizes[-1], features["labels"].cardinalities[0]
        listed = features["numbers"].shape[0] + features["origin"].shape[0]
        # The photo is cut down to 8 numbers, or its thousands would drown the table's few.
        photo = nn.Sequential(nn.BatchNorm1d(seen), nn.Linear(seen, 8), nn.BatchNorm1d(8))
        both = nn.Sequential(nn.Linear(8 + listed, 64), nn.ReLU(), nn.Linear(64, classes))
        self.head = nn.ModuleDict({"photo": photo, "both": both})

    def forward(self, batch):
        seen = self.head.photo(self.backbone(batch["pixel_values"]).pooler_output.flatten(1))
        return self.head.both(torch.cat([seen, batch["numbers"], batch["origin"]], dim=1))
