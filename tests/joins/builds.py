"""Write a case's tables as files, build it, and read the joined columns back."""

import random
from pathlib import Path

import etl
from etl.pipeline.build import run_build
from etl.spec.load import load_spec
from tests.inline import PicklingExecutor
from tests.joins.oracle import CALLS, joined_names, random_log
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


def busy_case(rows, events):
    """One user has a third of the rows. Every function runs over all the past, over a window and over the last few."""
    rng, calls = random.Random(0), [text for text in CALLS if text != "list(n)"]
    source, key = random_log(rng, rows, hours=range(60), keys=8), {"user": "user"}

    def aggregate(name, texts, table="events", **options):
        columns = {f"{name}{number}": text for number, text in enumerate(texts)}
        return {"table": table, "key": key, "columns": columns, **options}

    case = {
        "tables": {"events": {"time": "at"}, "facts": {"static": True}},
        "join": [{"table": "events", "key": key, "columns": ["n"], "prefix": "latest_"}],
        "aggregate": [
            aggregate("all", calls),
            aggregate("day", calls, window="1d", where="n % 3 > 0"),
            aggregate("few", ["list(n)", "sum(x)"], last=20),
            aggregate("fact", ["count(*)", "max(n)"], "facts"),
        ],
    }
    log = random_log(rng, events, hours=range(60), keys=8)
    return case, {"source": source.append_column("row", source["n"]), "events": log, "facts": log}
