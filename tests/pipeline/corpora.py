"""Two small sources in different formats, with different names for their columns."""

import json

import pyarrow as pa
import pyarrow.csv

import etl
from tests.inline import build_inline
from tests.tables import ROW, stored, write

FRACTIONS = {"train": 0.7, "validation": 0.3}
FEATURES = ROW | {
    "x": {"type": "number", "column": "x"},
    "source": {"type": "category", "column": "source"},
}
# The first `row` of each source.
FIRSTS = {"web": 0, "books": 1000, "news": 2000}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_csv(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.csv.write_csv(pa.Table.from_pylist(rows), path)
    return str(path)


def web_rows(first=0, stop=200):
    return [{"id": n, "row": n, "x": n / 10, "source": "crawl"} for n in range(first, stop)]


def book_rows(first=0, stop=100):
    return [{"id": n, "number": 1000 + n, "cents": 10 * n} for n in range(first, stop)]


def two_sources(folder, **keys):
    write(folder / "web" / "part-0.parquet", pa.Table.from_pylist(web_rows()))
    write_csv(folder / "books" / "part-0.csv", book_rows())
    sources = {
        "web": {"path": str(folder / "web")},
        "books": {"path": str(folder / "books"), "derive": {"row": "number", "x": "cents / 100"}},
    }
    return {"sources": sources, "output": str(folder / "out"), "features": FEATURES, **keys}


def changed(spec, **entries):
    """The spec with further keys in some entries of `sources`. None removes one."""
    sources = spec["sources"] | {name: keys and spec["sources"].get(name, {}) | keys for name, keys in entries.items()}
    return spec | {"sources": {name: entry for name, entry in sources.items() if entry}}


def built(spec, **options):
    return etl.Dataset(build_inline(spec, **options).uri)


def rows_of(data, split="train"):
    return sorted(stored(data, split)["row"].to_pylist())


def shards_by_source(data):
    found = {}
    for segment in data.manifest.segments:
        found.setdefault(segment.source, []).extend(shard.path for shard in segment.shards)
    return found


def source_of(row):
    return max((first, name) for name, first in FIRSTS.items() if first <= row)[1]
