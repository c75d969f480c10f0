"""A year of nightly builds of a 30-day window whose items keep changing, beside a fresh build every month.

All builds share two workers that are already running, so no time includes start-up. The year's days are small, so
that it ends soon, and a build's fixed costs weigh on them. The required share of a fresh build's time is that of a week
of larger days.
"""

import argparse
import shutil
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import etl
from etl.pipeline.build import run_build
from etl.pipeline.cluster.dask_executor import open_executor
from etl.spec.load import load_spec
from etl.spec.run_options import RunOptions
from tests.benchmarks.contest import folder_bytes, sized
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import verdict
from tests.tables import stored

HOME = WORK / "nights"
WINDOW_DAYS, MONTH_NIGHTS, BATCH_ROWS = 30, 30, 256
# An item is on offer for ten days. The vocabulary is full after about seven weeks.
NEW_ITEMS, OFFER_DAYS, MAX_ITEMS = 500, 10, 30_000
SPLITS = {
    "last": {"time": "at", "last": {"validation": "1d", "test": "1d"}, "gap": "1h"},
    "random": {"fractions": {"train": 0.9, "validation": 0.05, "test": 0.05}},
}
FEATURES = {
    "item": {"type": "category", "column": "item", "max_size": MAX_ITEMS},
    "context": {"type": "category", "columns": ["C*"]},
    "dense": {"type": "number", "columns": ["I*"], "transform": "log1p"},
    "clicked": {"type": "label", "column": "clicked"},
    "day": {"type": "copy", "column": "day"},
}


class Contents(NamedTuple):
    unknown: float
    """The share of all rows whose item has no id."""
    days: float
    """How many a training batch mixes."""
    rows: int


class Month(NamedTuple):
    night_s: float
    """The mean."""
    fresh_s: float
    size_bytes: int
    nightly: Contents
    fresh: Contents


def write_day(day, rows):
    random = np.random.default_rng(day)
    at = np.sort(random.integers(86_400_000, size=rows)) + day * 86_400_000
    # Log-uniform ranks follow Zipf's law.
    ranks = np.floor((NEW_ITEMS + 1.0) ** random.random(rows)).astype(np.int64) - 1
    items = (day + random.integers(OFFER_DAYS, size=rows)) * NEW_ITEMS + ranks
    table = {
        "at": np.datetime64("2025-01-01", "ms") + at,
        "day": np.full(rows, day, np.int16),
        "item": pa.array(items).cast(pa.string()),
        "clicked": random.random(rows) < 0.1,
        **{f"C{n}": pa.array(random.integers(4**n, size=rows)).cast(pa.string()) for n in range(1, 5)},
        **{f"I{n}": np.exp(random.normal(n, 1, rows)).astype(np.int32) for n in range(1, 5)},
    }
    pq.write_table(pa.table(table), HOME / "days" / f"{day:04}.parquet")


def build_s(executor, output, split):
    source = {"path": str(HOME / "days"), "time": "at"}
    spec = {"source": source, "output": str(output), "retain": f"{WINDOW_DAYS}d", "split": split, "features": FEATURES}
    began = time.perf_counter()
    run_build(load_spec(spec), executor)
    return time.perf_counter() - began


def contents(uri):
    data = etl.Dataset(uri)
    items = np.concatenate([stored(data, split)["item"].to_numpy() for split in data.splits])
    days = [len(np.unique(batch["day"])) for batch in data.batches(batch_size=BATCH_ROWS, columns=["day"])]
    return Contents(float(np.mean(items == 2)), statistics.mean(days), len(items))


def fresh_s(executor, split, day, rounds):
    """The fresh build is given only the files of the window, so it pays for no older one."""
    aside = HOME / "aside"
    (HOME / "days").rename(aside)
    (HOME / "days").mkdir()
    for path in sorted(aside.iterdir())[max(0, day - WINDOW_DAYS) :]:
        shutil.copy(path, HOME / "days")
    times = []
    for _ in range(rounds):
        shutil.rmtree(HOME / "fresh", ignore_errors=True)
        times.append(build_s(executor, HOME / "fresh", split))
    shutil.rmtree(HOME / "days")
    aside.rename(HOME / "days")
    return statistics.median(times)


def first_window(executor, split, rows):
    """The time of the first build."""
    shutil.rmtree(HOME, ignore_errors=True)
    (HOME / "days").mkdir(parents=True)
    for day in range(WINDOW_DAYS):
        write_day(day, rows)
    return build_s(executor, HOME / "nightly", split)


def week_share(executor, split, rows):
    first_s, times = first_window(executor, split, rows), []
    for day in range(WINDOW_DAYS, WINDOW_DAYS + 7):
        write_day(day, rows)
        times.append(build_s(executor, HOME / "nightly", split))
    print(f"With {rows:,} rows a day, a night takes {statistics.mean(times):.2f} s, and a fresh build {first_s:.1f} s.")
    return statistics.mean(times) / first_s


def run_year(executor, options):
    split, nightly, times = SPLITS[options.split], HOME / "nightly", []
    first_window(executor, split, options.rows)
    print(f"With {options.rows:,} rows a day, nightly / fresh:")
    print(f"{'night':>5}{'mean s':>9}{'fresh s':>9}{'share':>7}{'MiB':>8}{'unknown':>18}{'days in a batch':>18}")
    for night in range(1, options.nights + 1):
        write_day(day := WINDOW_DAYS + night - 1, options.rows)
        times.append(build_s(executor, nightly, split))
        etl.clean(nightly, keep=1, grace=0)
        if (options.nights - night) % MONTH_NIGHTS == 0 and night >= min(MONTH_NIGHTS, options.nights):
            seconds = statistics.mean(times[-MONTH_NIGHTS:]), fresh_s(executor, split, day, options.rounds)
            yield (month := Month(*seconds, folder_bytes(nightly), contents(nightly), contents(HOME / "fresh")))
            assert month.nightly.rows == month.fresh.rows
            print(
                f"{night:5}{month.night_s:9.2f}{month.fresh_s:9.2f}{month.night_s / month.fresh_s:7.1%}"
                f"{month.size_bytes / 2**20:8.1f}{month.nightly.unknown:10.2%} / {month.fresh.unknown:.2%}"
                f"{month.nightly.days:11.1f} / {month.fresh.days:.1f}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--split", choices=SPLITS, default="last")
    options = sized(__doc__, parser, nights=(10, 365), rows=(5000, 50_000), large=(20_000, 1_000_000), rounds=(1, 1))
    with open_executor(RunOptions.checked(workers=2, memory="2GiB")) as executor:
        months = list(run_year(executor, options))
        share = week_share(executor, SPLITS[options.split], options.large)
    shutil.rmtree(HOME)
    if options.quick:
        return True
    early, late = months[:3], months[-3:]

    def growth(figure):
        return statistics.median(map(figure, late)) / statistics.median(map(figure, early))

    slower, larger = growth(lambda month: month.night_s / month.fresh_s), growth(lambda month: month.size_bytes)
    unknown = max(month.nightly.unknown - month.fresh.unknown for month in months)
    mix = min(month.nightly.days / month.fresh.days for month in months)
    met = [
        verdict(f"a night takes {share:.1%} of a fresh build's time, at most 15%", share <= 0.15),
        verdict(
            f"that share is {slower:.2f} times as large in the last quarter as in the first, at most 1.2", slower <= 1.2
        ),
        verdict(f"storage is {larger:.2f} times as large, at most 1.05", larger <= 1.05),
        verdict(f"unknown items exceed a fresh build's by {unknown:.2%} of the rows, at most 1%", unknown <= 0.01),
        verdict(f"a batch mixes {mix:.0%} as many days as a fresh build's, at least 80%", mix >= 0.8),
    ]
    return all(met)


if __name__ == "__main__":
    sys.exit(not main())
