"""`python -m tests.floors_job PLACES` prints a digest of what is read from each [URI, storage options] in PLACES."""

import hashlib
import json
import sys

import numpy as np

import etl


def digest(batches):
    """Of their keys, types, shapes and values."""
    total = hashlib.sha256()
    for batch in batches:
        for name, entry in batch.items():
            facts = (str(entry.dtype), entry.shape, entry.tobytes()) if isinstance(entry, np.ndarray) else entry
            total.update(repr((name, facts)).encode())
    return total.hexdigest()


def reading(uri, options):
    data = etl.Dataset(uri, storage_options=options)
    first, resumed = data.batches(batch_size=7), data.batches(batch_size=3, rank=1, world_size=2)
    next(iter(first))
    state = first.state_dict()
    resumed.load_state_dict(json.loads(json.dumps(state)))
    return {
        "rows": data.rows(),
        "state": state,
        "epoch": digest(first),
        "rest": digest(resumed),
        "vocabulary": [data.vocabulary(name) for name, own in data.features.items() if own.type in ("label", "chat")],
    }


if __name__ == "__main__":
    print(json.dumps([reading(*place) for place in json.loads(sys.argv[1])]))
