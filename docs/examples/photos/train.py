"""Train the classifier, and save it in models/ with the fitted state: python train.py [EPOCHS]"""

import sys

import torch
from model import Classifier

import etl
from etl.augment import CropAndFlip
from etl.torch import Loader

device = "cuda" if torch.cuda.is_available() else "cpu"
data = etl.Dataset("datasets/photos")
torch.manual_seed(0)
model = Classifier(data.features).to(device)
optimizer = torch.optim.Adam(model.head.parameters(), lr=0.01)
train = Loader(data, "train", batch_size=16, transform=CropAndFlip(area=(0.5, 1)), device=device)

for _ in range(int(sys.argv[1]) if sys.argv[1:] else 5):
    for batch in train:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch), batch["labels"]).backward()
        optimizer.step()

model.eval()
validation = Loader(data, "validation", batch_size=16, device=device)
right = sum((model(batch).argmax(1) == batch["labels"]).sum().item() for batch in validation)
print(f"Right for {right / data.rows('validation'):.0%} of the photos of other products.")
data.save_fitted("models/fitted")
torch.save(model.head.state_dict(), "models/head.pt")
