"""Building sources whose rows are numbered in `row`, and reading back which of them survive."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

WORDS = np.array([f"w{number}" for number in range(5000)])


def built(folder, files=None, features=ROW, options=None, **keys):
    """`files` has the columns of each file to write, by name, or None for one to remove."""
    for name, columns in (files or {}).items():
        path = Path(folder) / "raw" / f"{name}.parquet"
        path.unlink() if columns is None else write(path, columns)
    spec = spec_for(folder, features, **keys)
    result = build_inline(spec, **(options or {}))
    return etl.Dataset(spec["output"]), result


def kept(data):
    return sorted(row for split in data.splits for row in stored(data, split)["row"].to_pylist())


def survivors(data):
    """By the `row` of each duplicate, that of its survivor, as the lists and the source's files give them."""
    listed = [entry for path in data.duplicate_files() for entry in pq.read_table(path).to_pylist()]
    files = {name for entry in listed for name in (entry["file"], entry["survivor_file"])}
    rows = {name: pq.read_table(name)["row"].to_pylist() for name in files}
    return {rows[e["file"]][e["row"]]: rows[e["survivor_file"]][e["survivor_row"]] for e in listed}


def document(seed, words=120):
    return WORDS[np.random.default_rng(seed).integers(len(WORDS), size=words)].tolist()


def edited(words, *places):
    return [f"x{place}" if place in places else word for place, word in enumerate(words)]


def texts(first_row, *documents):
    return {"row": list(range(first_row, first_row + len(documents))), "text": [" ".join(d) for d in documents]}
