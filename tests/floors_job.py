"""`python -m tests.floors_job JOB ARGUMENTS` prints, as JSON, what a function here gives for each list in ARGUMENTS."""

import hashlib
import json
import sys

import numpy as np

import etl
import tests.loopback  # noqa: F401
from etl.storage.store import Store
from tests.inline import build_inline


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


def building(spec):
    return build_inline(spec).version


def creating(uri, options):
    """Whether each of two creates of one file succeeded, and what the file then holds."""
    store = Store(uri, options)
    return [store.create("one", b"first"), store.create("one", b"second"), store.read("one").decode()]


if __name__ == "__main__":
    print(json.dumps([globals()[sys.argv[1]](*arguments) for arguments in json.loads(sys.argv[2])]))
