"""The chat workload: ShareGPT conversations, packed."""

import re
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.measure import WORK
from tests.text.peers import MODEL

LENGTH, FILES = 4096, 10


def spec_of(source, output):
    features = {"input_ids": {"type": "chat", "tokenizer": MODEL, "too_long": "truncate"}}
    pack = {"feature": "input_ids", "length": LENGTH}
    return {"source": str(source), "output": str(output), "features": features, "pack": pack}


def chats_folder(rows):
    """One to four exchanges of log-normal length, cut from the English of Python's own reference."""
    folder = WORK / f"chat-{rows}"
    if (folder / f"{FILES - 1}.parquet").exists():
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    words, chance = re.sub(r"[-=*+]{4,}", "", " ".join(topics.values())).split(), np.random.default_rng(0)

    def turn(name, median_words):
        count = 1 + min(1000, int(median_words * np.exp(0.9 * chance.normal())))
        first = chance.integers(len(words) - count)
        return {"from": name, "value": " ".join(words[first : first + count])}

    for number in range(FILES):
        exchanges = chance.integers(1, 5, rows // FILES)
        talks = [[turn(*kind) for kind in [("human", 22), ("gpt", 60)] * count] for count in exchanges.tolist()]
        pq.write_table(pa.table({"conversations": talks}), folder / f"{number}.parquet", row_group_size=5000)
    return folder
