"""Template, mask, shuffle and pack 100,000 conversations, beside datasets and TRL."""

import argparse
import json
import os
import re
import shutil
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import etl
import tests.loopback  # noqa: F401
from tests.benchmarks.measure import WORK, machine, measure, median
from tests.text.peers import MODEL, VARIABLES, peer_python, trl_templates

LENGTH, FILES = 4096, 10
OURS, OURS_OLD, PEER = "shard-etl, tokenizers 1.0", "shard-etl, tokenizers 0.23", "datasets + TRL"


def write_chats(folder, rows):
    """One to four exchanges of log-normal length, cut from the English of Python's own reference."""
    if (folder / f"{FILES - 1}.parquet").exists():
        return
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


def contenders(source, output):
    spec = WORK / "chat.yaml"
    features = {"input_ids": {"type": "chat", "tokenizer": MODEL, "too_long": "truncate"}}
    pack = {"feature": "input_ids", "length": LENGTH}
    spec.write_text(json.dumps({"source": str(source), "output": str(output), "features": features, "pack": pack}))
    peer = [Path(__file__).with_name("chat_peer.py"), source, output, MODEL, trl_templates() / "smollm2_training.jinja"]
    return {
        OURS: [sys.executable, "-m", "etl", "build", spec],
        OURS_OLD: [peer_python(), "-m", "etl", "build", spec],
        PEER: [peer_python(), *peer],
    }


def work_done(name, output):
    """The packs' fill, and what must be the same for all: how often each id occurs, and how often it is trained."""
    if name == PEER:
        tables, mask = [pa.ipc.open_stream(path).read_all() for path in output.glob("packs/*.arrow")], "assistant_masks"
    else:
        tables, mask = [pa.ipc.open_file(path).read_all() for path in etl.Dataset(output).shards()], "input_ids_trained"
    table = pa.concat_tables(tables)
    ids, trained = (pc.list_flatten(table[key]).to_numpy() for key in ("input_ids", mask))
    return len(ids) / len(table) / LENGTH, [np.bincount(ids), np.bincount(ids[trained.astype(np.bool_)])]


def timed(command, output):
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    return measure(command, env=os.environ | VARIABLES)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--source", type=Path, help="a folder of ShareGPT Parquet files, in place of generated ones")
    options = parser.parse_args()
    source, warm, output = options.source or WORK / f"chat-{options.rows}", WORK / "chat-warm", WORK / "chat-output"
    if not options.source:
        write_chats(source, options.rows)
    write_chats(warm, 100)
    for command in contenders(warm, output).values():
        timed(command, output)

    runs, fills, expected = {}, {}, None
    for turn in range(options.rounds):
        for name, command in contenders(source.resolve(), output).items():
            runs.setdefault(name, []).append(timed(command, output))
            print(f"round {turn + 1}  {name:28}{runs[name][-1]}", flush=True)
            if turn == 0:
                fills[name], counts = work_done(name, output)
                expected = expected or counts
                np.testing.assert_equal(counts, expected, err_msg=name)
    shutil.rmtree(output)

    print(f"\n{expected[0].sum():,} tokens, medians of {options.rounds}; {machine()}")
    medians = {name: median(own) for name, own in runs.items()}
    for name, run in medians.items():
        print(f"{name:28}{run}  fill {fills[name]:.2%}  {medians[PEER].seconds / run.seconds:.2f} times the peer")


if __name__ == "__main__":
    main()
