"""Write a case's tables as files, build it, and read the joined columns back."""

from pathlib import Path

import etl
from etl.pipeline.build import run_build
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor
from tests.joins.oracle import joined_names
from tests.tables import stored, write

# So little memory that nothing is broadcast, and a key of a few rows is too busy.
CRAMPED = 4 << 10


def write_tables(folder, tables, files=1):
    for name, table in tables.items():
        size = -(-len(table) // files)
        for number in range(files):
            write(Path(folder) / name / f"part-{number:03}.parquet", table.slice(number * size, size))


def full_spec(folder, spec, output="out", names=None, **keys):
    """The case's spec with its paths, and with a `copy` feature for `row` and each joined column."""
    names = ["row", *(joined_names(spec) if names is None else names)]
    return {
        "features": {name: {"type": "copy", "column": name} for name in names},
        "source": {"path": str(Path(folder) / "source"), "time": "at"},
        "output": str(Path(folder) / output),
        "max_rejected": "100%",
        **spec,
        "tables": {name: {"path": str(Path(folder) / name), **own} for name, own in spec.get("tables", {}).items()},
        **keys,
    }


def build(spec, task_bytes=256 << 20, workers=2, **options):
    return run_build(load_spec(spec), PicklingExecutor(workers, task_bytes), **options)


def stored_rows(spec):
    """By `row`, the stored rows of all splits."""
    data = etl.Dataset(spec["output"])
    return {row["row"]: row for split in data.splits for row in stored(data, split).to_pylist()}
