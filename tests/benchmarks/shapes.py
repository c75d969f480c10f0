"""Awkward inputs, each beside an ordinary one with as many values."""

import argparse
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import FEATURES, clicks_table
from tests.benchmarks.contest import build_command, sized, timed
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import verdict

SOURCE, OUTPUT = WORK / "shapes", WORK / "shapes-output"


def many_columns(awkward):
    """200 million values in 2,000 columns, or in 40. A quarter of them are categories."""
    rng, count = np.random.default_rng(0), 2000 if awkward else 40
    rows, words = 200_000_000 // count, pa.array([f"word {n}" for n in range(1000)])
    columns = {f"I{n}": rng.random(rows, np.float32) for n in range(count * 3 // 4)}
    columns |= {f"C{n}": words.take(rng.zipf(1.5, rows) % len(words)) for n in range(count // 4)}
    return [pa.table(columns)], {"features": {name: FEATURES[name] for name in ("dense", "sparse")}}


def hot_key(awkward):
    """5 million click rows split by a user, who has 90% of them, or who has few."""
    rng, table = np.random.default_rng(0), clicks_table(0, 5_000_000)
    users = rng.integers(1, 500_000, len(table)) * (rng.random(len(table)) >= 0.9 * awkward)
    features = FEATURES | {"user": {"type": "category", "column": "user"}}
    split = {"fractions": {"train": 0.9, "validation": 0.1}, "by": "user"}
    return [table.append_column("user", pa.array(users))], {"features": features, "split": split}


def giant_row(awkward):
    """20,000 bucketed lists with a median of 8,000 items, one of which has 8 million, or none."""
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(np.log(8000), 0.5, 20_000).astype(np.int32)
    lengths[7777] = 8_000_000 if awkward else 8000
    items = pa.array(rng.integers(0, 30_000, lengths.sum(), np.int32))
    lists = pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)).astype(np.int32), items)
    features = {"ids": {"type": "copy", "column": "ids"}}
    return [pa.table({"ids": lists})], {"features": features, "bucket": {"feature": "ids", "count": 30}}


def run(shape, awkward):
    shutil.rmtree(SOURCE, ignore_errors=True)
    SOURCE.mkdir(parents=True)
    tables, keys = shape(awkward)
    for number, table in enumerate(tables):
        group_rows = min(250_000, max(1, (64 << 20) * len(table) // table.nbytes))
        pq.write_table(table, SOURCE / f"{number:05}.parquet", row_group_size=group_rows)
    measured = timed(build_command({"source": str(SOURCE), "output": str(OUTPUT), **keys}), OUTPUT)
    data = etl.Dataset(OUTPUT)
    assert sum(map(data.rows, data.splits)) == sum(map(len, tables))
    print(f"{shape.__name__:14}{'awkward' if awkward else 'ordinary':9}{measured}  {measured.stages}", flush=True)
    return measured


def main():
    shapes = {shape.__name__: shape for shape in (many_columns, hot_key, giant_row)}
    parser = argparse.ArgumentParser()
    parser.add_argument("shapes", nargs="*", help=f"of {', '.join(shapes)}; by default, all")
    chosen = sized(__doc__, parser).shapes or shapes
    peak = max(run(shapes[name], awkward).peak_bytes for name in chosen for awkward in (False, True))
    for folder in (SOURCE, OUTPUT):
        shutil.rmtree(folder)
    return verdict(f"a peak of {peak / 2**30:.2f} GiB, at most 2", peak <= 2 << 30)


if __name__ == "__main__":
    sys.exit(not main())
