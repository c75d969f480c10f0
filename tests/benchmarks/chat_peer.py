"""The chat job on datasets and TRL, run in their environment: python chat_peer.py SOURCE OUTPUT MODEL TEMPLATE."""

import os
import sys
from pathlib import Path

from datasets import Dataset
from transformers import AutoTokenizer
from trl.data_utils import pack_dataset

source, output, model, template = sys.argv[1:]
tokenizer, marked = AutoTokenizer.from_pretrained(model), Path(template).read_text()
NAMES = {"human": "user", "gpt": "assistant"}


def tokenized(conversations):
    talks = [[{"role": NAMES[turn["from"]], "content": turn["value"]} for turn in talk] for talk in conversations]
    found = tokenizer.apply_chat_template(talks, chat_template=marked, return_assistant_tokens_mask=True)
    return {key: found[key] for key in ("input_ids", "assistant_masks")}


raw = Dataset.from_parquet(f"{source}/*.parquet", cache_dir=f"{output}/cache")
rows = raw.map(
    tokenized, batched=True, input_columns="conversations", remove_columns=raw.column_names, num_proc=os.cpu_count()
)
packs = pack_dataset(rows.shuffle(seed=0), 4096, strategy="bfd", map_kwargs={"num_proc": os.cpu_count()})
packs.save_to_disk(f"{output}/packs")
