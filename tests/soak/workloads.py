"""Tiny sources that take each stage. A function adds the data of one night to its folder, and gives the spec."""

import json
from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tests.curation.dedup import document, edited
from tests.images.pictures import class_folders
from tests.sources.copied_kinds import add_sqlite
from tests.sources.lakes import add_delta, add_iceberg
from tests.tables import ROW, write

ROWS = 60
TABLE = ROW | {"x": {"type": "number", "column": "user"}, "kind": {"type": "category", "column": "kind"}}
SPLIT = {"fractions": {"train": 0.8, "validation": 0.2}}


def rows_of(first, count=ROWS):
    rows = range(first, first + count)
    return pa.table({"row": rows, "user": [n % 11 for n in rows], "kind": [f"k{n % (5 + n // ROWS)}" for n in rows]})


def timed(rows, step_hours=1):
    times = [datetime(2026, 1, 1) + timedelta(hours=step_hours * n) for n in rows["row"].to_pylist()]
    return rows.append_column("at", pa.array(times))


def pages(first):
    """Copies and near copies, also of earlier nights' pages, and some pages that are too short."""
    rows = range(first, first + ROWS)
    words = [edited(document(n * n % 83, 70), *[n % 70] * (n % 3))[: 70 if n % 13 else 9] for n in rows]
    urls = [f"u{n * 7 % 101}" for n in rows]
    return {"row": list(rows), "url": urls, "text": [" ".join(["the", "and", *own]) for own in words]}


def joins(folder, night):
    write(folder / "raw" / f"{night}.parquet", timed(rows_of(night * ROWS)))
    write(folder / "events" / f"{night}.parquet", timed(rows_of(night * ROWS // 2), 2))
    write(folder / "users.parquet", {"user": range(9 + night), "age": range(20, 29 + night)})
    write(folder / "kinds.parquet", {"kind": ["k0", "k1"], "price": [1, 2]})
    window = {"table": "events", "key": "user", "last": 3, "columns": {"seen": "list(row)"}}
    return {
        "source": {"path": str(folder / "raw"), "time": "at"},
        "tables": {
            "kinds": {"path": str(folder / "kinds.parquet")},
            "users": {"path": str(folder / "users.parquet")},
            "events": {"path": str(folder / "events"), "time": "at"},
        },
        "join": [{"table": "users", "key": "user"}, {"table": "kinds", "key": "kind"}],
        "aggregate": [window, {"table": "source", "key": "kind", "window": "1d", "columns": {"n": "count(*)"}}],
        "features": TABLE | {name: {"type": "copy", "column": name} for name in ("age", "price", "seen", "n")},
    }


def dedup(folder, night):
    write(folder / "raw" / f"{night}.parquet", pages(night * ROWS))
    return {
        "source": str(folder / "raw"),
        "dedup": [{"column": "url"}, {"column": "text", "near": 0.75}],
        "features": ROW,
    }


def dedup_keeping_last(folder, night):
    return dedup(folder, night) | {"dedup": {"column": "url", "keep": "last"}, "split": SPLIT}


def curation(folder, night):
    write(folder / "raw" / f"{night}.parquet", pages(night * ROWS))
    (folder / "exam").mkdir(exist_ok=True)
    if not night:
        (folder / "exam" / "0.jsonl").write_text(json.dumps({"question": " ".join(document(4, 70)[20:50])}))
    return {
        "source": str(folder / "raw"),
        "quality": {"column": "text", "rules": ["gopher"]},
        "decontaminate": {"column": "text", "against": {"path": str(folder / "exam"), "columns": ["question"]}},
        "features": ROW,
    }


def sources(folder, night):
    for number, name in enumerate("ab"):
        write(folder / name / f"{night}.parquet", rows_of((2 * night + number) * ROWS))
    blocks = {"a": {"path": str(folder / "a"), "weight": 3}, "b": {"path": str(folder / "b"), "weight": 1}}
    return {"sources": blocks, "features": TABLE}


def files(folder, night):
    write(folder / "raw" / f"{night}.parquet", rows_of(night * 20, 20))
    return {"source": str(folder / "raw"), "features": TABLE}


def sql(folder, night):
    return {"source": add_sqlite(folder, rows_of(night * ROWS)), "features": TABLE}


def sql_with_cursor(folder, night):
    return {"source": add_sqlite(folder, rows_of(night * ROWS), cursor="row"), "features": TABLE}


def frame(folder, night):
    return {"source": rows_of(0, (night + 1) * ROWS), "features": TABLE, "split": SPLIT}


def delta(folder, night):
    return {"source": add_delta(folder / "table", rows_of(night * ROWS)), "features": TABLE}


def iceberg(folder, night):
    return {"source": add_iceberg(folder / "lake", rows_of(night * ROWS)), "features": TABLE}


def images(folder, night):
    features = {"image": {"type": "image", "column": "image", "size": 8}, "y": {"type": "label", "column": "label"}}
    return {"source": str(class_folders(folder / "raw", 6, first=6 * night)), "features": features}


def graph_holdout(folder, night):
    edges = np.random.default_rng(0).integers(30, size=(100 + 20 * night, 2))
    (folder / "graph.txt").write_text("".join(f"n{a} n{b}\n" for a, b in edges))
    options = {"format": "edges", "walks": {"length": 5, "per_node": 2}, "holdout": {"validation": 0.1, "test": 0.1}}
    return {"source": {"path": str(folder / "graph.txt"), **options}, "features": {"walk": {"type": "walk"}}}


class Workload(NamedTuple):
    add: Callable
    earlier_builds: int = 1
    command: str = "build"
    steps: tuple[str, ...] = ()
    """Steps that a later build must take, so that the workload tests what it is named for."""
    has_first_builds: bool = True


WORKLOADS = {
    "joins": Workload(joins, steps=("join: match by user", "join: check keys")),
    "dedup": Workload(dedup, steps=("dedup: compare", "dedup: list new keys")),
    "dedup keeping last": Workload(dedup_keeping_last, steps=("dedup: compare",)),
    "quality and decontamination": Workload(curation),
    "several sources": Workload(sources),
    "compaction in a build": Workload(files, 8, steps=("compact",), has_first_builds=False),
    "etl compact": Workload(files, 3, "compact", ("compact",), has_first_builds=False),
    "sql": Workload(sql, steps=("fetch",)),
    "sql with a cursor": Workload(sql_with_cursor, steps=("fetch",)),
    "frame": Workload(frame, steps=("fetch",)),
    "delta": Workload(delta),
    "iceberg": Workload(iceberg),
    "images": Workload(images),
    "graph holdout": Workload(graph_holdout),
}
