"""A small night's build that takes every stage, for the tests that break it."""

import shutil
from pathlib import Path

import numpy as np

import etl
from etl.report.inspect.verify import verify
from tests.inline import build_inline
from tests.tables import ROW, shard_bytes, spec_for, write

FEATURES = ROW | {
    "x": {"type": "number", "column": "c"},
    "c": {"type": "category", "column": "c"},
    "y": {"type": "label", "column": "y"},
    "items": {"type": "copy", "column": "items"},
}


class Night:
    """Version 1, and further files that are yet to be built."""

    def __init__(self, folder, files, rows, **keys):
        self.folder, self._keys = Path(folder), keys
        self._add(0, rows)
        build_inline(self.spec("first"))
        for number in range(1, files + 1):
            self._add(number, rows)
        self.rows = [row for row in range((files + 1) * rows) if row % 50]
        self.expected = shard_bytes(etl.Dataset(build_inline(self.fresh("reference")).uri))

    def spec(self, output):
        return spec_for(self.folder, FEATURES, output=output, bucket={"feature": "items", "count": 2}, **self._keys)

    def fresh(self, output="out"):
        shutil.rmtree(self.folder / output, ignore_errors=True)
        shutil.copytree(self.folder / "first", self.folder / output)
        return self.spec(output)

    def whole_version(self):
        """The newest version's number, having checked that it is all there and that each row is in it once."""
        data = etl.Dataset(self.folder / "out")
        assert verify(data).ok
        if data.version > 1:
            assert (data.version, shard_bytes(data)) == (2, self.expected)
            assert (
                sorted(row for batch in data.batches(batch_size=1 << 20) for row in batch["row"].tolist()) == self.rows
            )
        return data.version

    def _add(self, number, count):
        rows = np.arange(count) + number * count
        labels = [row % 3 if row % 50 else None for row in rows.tolist()]
        columns = {
            "row": rows,
            "c": rows % (7 + number),
            "y": labels,
            "items": [[1] * (row % 4) for row in rows.tolist()],
        }
        write(self.folder / "raw" / f"{number:02}", columns)
