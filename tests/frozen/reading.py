"""All that a dataset gives through the public API, as JSON data, and how two such readings are compared."""

import json
import os
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

FOLDER = Path(__file__).parent
RELEASES = sorted(FOLDER.glob("[0-9]*"))
# git keeps no times. The frozen source files had this one, and a test that builds on gives it back to its copies.
STAMP_NS = 1_700_000_000_000_000_000


def checked_out(folder, tmp_path, stamp_ns=STAMP_NS):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for path in (copy / "raw").rglob("*"):
        os.utime(path, ns=(stamp_ns, stamp_ns))
    return copy


def plain(batch):
    return {
        key: {"dtype": str(own.dtype), "values": own.tolist()} if isinstance(own, np.ndarray) else own
        for key, own in batch.items()
    }


def transformed(fitted, rows, folder):
    """With the tables of the spec in `folder`, where the rows' own paths start too."""
    blocks = json.loads((folder / "spec.json").read_text()).get("tables", {})
    tables = {name: pq.read_table(folder / block["path"]) for name, block in blocks.items()}
    with chdir(folder):
        return plain(fitted.transform(rows, tables=tables or None))


def vocabularies(data):
    return {
        f"{name}/{file.name}": [data.vocabulary(name, file.name), data.frequencies(name, file.name).tolist()]
        for name, feature in data.fitted_state.features.items()
        for file in feature.vocabularies
    }


def read_all(data):
    return {
        "version": data.version,
        "rows": {split: data.rows(split) for split in data.splits},
        "rejected": data.rejected,
        "filtered": data.filtered,
        "features": {
            name: [own.type, own.columns, own.dtype, list(own.shape), own.cardinalities]
            for name, own in data.features.items()
        },
        "vocabularies": vocabularies(data),
        "batches": {
            split: [plain(batch) for batch in data.batches(split, batch_size=16, shuffle=False)]
            for split in data.splits
        },
    }


def nearly(value):
    """Equal to `value` but for the last bits of its floats, which a logarithm on another CPU may change."""
    if isinstance(value, dict):
        return {key: nearly(own) for key, own in value.items()}
    if isinstance(value, list):
        return [nearly(own) for own in value]
    return pytest.approx(value, rel=1e-5, abs=1e-5) if isinstance(value, float) else value
