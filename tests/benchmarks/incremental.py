"""Add 1% to 10 million click rows, beside the full build. Also time `transform` on one of the rows."""

import json
import os
import shutil
import statistics
import sys
import time

import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import FEATURES, clicks_folder, clicks_table
from tests.benchmarks.contest import sized
from tests.benchmarks.measure import WORK, measure, median
from tests.benchmarks.results import at_most

HOME = WORK / "incremental"


def build(source, output, *, afresh=False):
    if afresh:
        shutil.rmtree(output, ignore_errors=True)
    (HOME / "spec.yaml").write_text(json.dumps({"source": str(source), "output": str(output), "features": FEATURES}))
    os.sync()
    return measure(
        [sys.executable, "-m", "etl", "build", HOME / "spec.yaml", "--memory", "2GiB", "--workers", "2", "--json"]
    )


def one_row_ms(data, rows):
    data.transform(rows[0])
    times = []
    for row in rows:
        started = time.perf_counter()
        data.transform(row)
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times), statistics.quantiles(times, n=100)[-1]


def main():
    options = sized(__doc__, rows=(500_000, 10_000_000))
    rows, source, output = options.rows, HOME / "raw", HOME / "out"
    HOME.mkdir(parents=True, exist_ok=True)
    tonight, runs = clicks_table(rows, rows + rows // 100), {"1,000 rows": [], "full": [], "1% more": []}
    # The first runs compile.
    for few in (1000, 500_000):
        build(clicks_folder(few), output, afresh=True)
    for _ in range(options.rounds):
        shutil.rmtree(source, ignore_errors=True)
        shutil.copytree(clicks_folder(rows), source, copy_function=os.link)
        runs["1,000 rows"].append(build(clicks_folder(1000), output, afresh=True))
        runs["full"].append(build(source, output, afresh=True))
        pq.write_table(tonight, source / "tonight.parquet")
        runs["1% more"].append(build(source, output))
        assert json.loads(runs["1% more"][-1].output)["records_read"] == len(tonight)

    print(f"{rows:,} rows, medians of {options.rounds}")
    tiny, full, more = medians = [median(own) for own in runs.values()]
    for name, run in zip(runs, medians, strict=True):
        print(f"{name:12}{run}")
    print(f"With the cost of starting, the addition takes {more.seconds / full.seconds:.1%} of the full build's time.")
    typical, slowest = one_row_ms(etl.Dataset(output), tonight[:2000].to_pylist())
    print(f"One row is transformed in {typical:.2f} ms, and 99 in 100 within {slowest:.2f} ms.")
    shutil.rmtree(HOME)

    def share(added, whole):
        """The 1,000-row build is the cost of starting, and is taken off both."""
        return (added - tiny.seconds) / (whole - tiny.seconds)

    return at_most("1% more clicks", "the full build", more, full, share, "{:.1%} of the time", 0.1, options)


if __name__ == "__main__":
    sys.exit(not main())
