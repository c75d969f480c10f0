"""Learn spoken digits from a folder of clips: `python spoken_digits.py RECORDINGS OUTPUT`.

RECORDINGS holds files named like `7_jackson_12.wav`, as the Free Spoken Digit Dataset does.
"""

import argparse

import torch
from torch import nn

import etl
from etl.torch import Loader


def spec(recordings, output):
    return {
        "source": {"path": recordings, "name_pattern": r"(?P<digit>\d)_"},
        "output": output,
        "split": {"fractions": {"train": 0.8, "validation": 0.2}},
        "features": {
            "frames": {"type": "audio", "column": "audio", "sample_rate": 8000, "log_mel": {"n_mels": 32}},
            "digit": {"type": "label", "column": "digit"},
        },
        "bucket": {"feature": "frames", "count": 4},
    }


class Listener(nn.Module):
    def __init__(self, bins, classes, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(bins, width, 5, padding=2),
            nn.ReLU(),
            nn.Conv1d(width, width, 5, padding=4, dilation=2),
            nn.ReLU(),
        )
        self.head = nn.Linear(width, classes)

    def forward(self, batch):
        heard = self.layers(batch["frames"].transpose(1, 2))
        real = torch.arange(heard.shape[2]) < batch["frames_length"][:, None]
        return self.head((heard * real[:, None]).amax(2))


def train(data, epochs):
    """Returns the accuracy on the validation split."""
    torch.manual_seed(0)
    model = Listener(data.features["frames"].shape[0], data.features["digit"].cardinalities[0])
    loader = Loader(data, "train", max_seconds=12)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(loader))
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(batch), batch["digit"]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        held_out = Loader(data, "validation", max_seconds=60)
        right = sum(int((model(batch).argmax(1) == batch["digit"]).sum()) for batch in held_out)
    return right / data.rows("validation")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings")
    parser.add_argument("output")
    parser.add_argument("--epochs", type=int, default=12)
    arguments = parser.parse_args()
    etl.build(spec(arguments.recordings, arguments.output))
    print(f"validation accuracy: {train(etl.Dataset(arguments.output), arguments.epochs):.1%}")
