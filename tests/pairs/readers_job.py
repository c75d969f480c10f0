"""Read exports with webdataset and megatron-core. Requests and answers are pickles, on the standard streams."""

import os
import pickle
import sys
from contextlib import suppress


def tars(folder):
    from webdataset import WebDataset

    paths, rows = sorted(map(str, folder.glob("*.tar"))), []
    for sample in WebDataset(paths, shardshuffle=False).decode() if paths else ():
        members = {name.partition(".")[0]: own for name, own in sample.items() if "." in name}
        rows.append(
            sample["json"] | {name: own if isinstance(own, bytes) else own.tolist() for name, own in members.items()}
        )
    return rows


def megatron(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    data = IndexedDataset(str(prefix))
    return [data[number].tolist() for number in range(len(data))]


if __name__ == "__main__":
    answers, sys.stdout = os.fdopen(os.dup(1), "wb"), sys.stderr
    with suppress(EOFError):
        while True:
            name, path = pickle.load(sys.stdin.buffer)
            pickle.dump({"webdataset": tars, "megatron": megatron}[name](path), answers)
            answers.flush()
