"""Two workers on two cores beside one on one, for 50 million click rows, and the start-up of a 1,000-row build."""

import os
import shutil
import sys

from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import build_command, sized, timed, verdict
from tests.benchmarks.measure import WORK, median

OUTPUT = WORK / "workers-output"


def build(rows, workers=None):
    command = build_command(spec_of(clicks_folder(rows), OUTPUT), *(["--workers", str(workers)] if workers else []))
    cores = sorted(os.sched_getaffinity(0))[:workers]
    measured = timed(["taskset", "--cpu-list", ",".join(map(str, cores)), *command], OUTPUT)
    if rows > 1_000_000:
        print(f"--workers {workers}              {measured}  {measured.stages}", flush=True)
    return measured


def main():
    options = sized(__doc__, rows=(2_000_000, 50_000_000))
    build(1_000_000, 2)
    little, started = (median([build(1000, workers) for _ in range(5)]) for workers in (None, 2))
    print(f"1,000 rows               {little}\n1,000 rows, --workers 2  {started}", flush=True)
    runs = [[build(options.rows, workers) for workers in (1, 2)] for _ in range(options.rounds)]
    one, two = map(median, zip(*runs, strict=True))
    print(f"one worker, one core     {one}\ntwo workers, two cores   {two}")
    shutil.rmtree(OUTPUT)
    gain = one.seconds / two.seconds
    soon = verdict(f"1,000 rows in {little.seconds:.1f} s, under 3", little.seconds < 3)
    return verdict(f"two workers are {gain:.2f} times as fast, at least 1.7", gain >= 1.7) and soon


if __name__ == "__main__":
    sys.exit(not main())
