"""Runs in axolotl's environment: `python -m tests.trainers.axolotl_job CONFIG` trains on 1, 3 and 8 ranks, into the
folders of those names. It prints the first model's loss and trained tokens for each validation row.
"""

import json
import sys
from functools import partial
from pathlib import Path

import yaml
from axolotl.cli.train import do_cli
from transformers import AutoModelForCausalLM

from tests.trainers.forks import on_ranks
from tests.trainers.huggingface_job import row_losses


def train(config, folder):
    do_cli(config, output_dir=folder)


if __name__ == "__main__":
    for count in (1, 3, 8):
        failure = on_ranks(count, {"train": partial(train, sys.argv[1], str(count))})["train"][0]
        assert not failure, failure
    config = yaml.safe_load(Path(sys.argv[1]).read_text())
    model = AutoModelForCausalLM.from_pretrained(config["base_model"])
    print(json.dumps(row_losses(model, config["test_datasets"][0]["path"])))
