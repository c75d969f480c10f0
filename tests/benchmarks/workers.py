"""Two workers on two cores beside one on one, for 50 million click rows, and the start-up of a 1,000-row build.

The control is what the machine itself gains from its second core: two builds of one worker that share nothing, each of
half as many rows, run at once and in turn.
"""

import os
import shutil
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import build_command, sized, timed
from tests.benchmarks.measure import WORK, measure, median
from tests.benchmarks.results import verdict

CORES = sorted(os.sched_getaffinity(0))[:2]
OUTPUTS = [WORK / f"workers-output-{n}" for n in range(2)]


def pinned(rows, cores, output, *flags):
    command = build_command(spec_of(clicks_folder(rows), output), *flags)
    return ["taskset", "--cpu-list", ",".join(map(str, cores)), *command]


def build(rows, workers=None):
    flags = ["--workers", str(workers)] if workers else []
    measured = timed(pinned(rows, CORES[:workers], OUTPUTS[0], *flags), OUTPUTS[0])
    if rows > 1_000_000:
        print(f"--workers {workers}              {measured}  {measured.stages}", flush=True)
    return measured


def clear():
    for output in OUTPUTS:
        shutil.rmtree(output, ignore_errors=True)
    os.sync()


def control(rows):
    """The seconds that the two builds take in turn, and at once."""
    commands = [pinned(rows, [core], own, "--workers", "1") for core, own in zip(CORES, OUTPUTS, strict=True)]
    clear()
    in_turn = sum(measure(command).seconds for command in commands)
    clear()
    with ThreadPoolExecutor(2) as pool:
        at_once = max(run.seconds for run in pool.map(measure, commands))
    clear()
    print(f"control                  {in_turn:6.1f} s in turn, {at_once:.1f} s at once", flush=True)
    return in_turn, at_once


def main():
    options = sized(__doc__, rows=(2_000_000, 50_000_000))
    build(1_000_000, 2)
    little, started = (median([build(1000, workers) for _ in range(5)]) for workers in (None, 2))
    print(f"1,000 rows               {little}\n1,000 rows, --workers 2  {started}", flush=True)
    runs, controls = [], []
    for _ in range(options.rounds):
        runs.append([build(options.rows, workers) for workers in (1, 2)])
        controls.append(control(options.rows // 2))
    one, two = map(median, zip(*runs, strict=True))
    in_turn, at_once = map(statistics.median, zip(*controls, strict=True))
    print(f"one worker, one core     {one}\ntwo workers, two cores   {two}")
    print(f"builds that share nothing gain {in_turn / at_once:.2f} times from the second core")
    gain = one.seconds / two.seconds
    soon = verdict(f"1,000 rows in {little.seconds:.1f} s, under 3", little.seconds < 3)
    return verdict(f"two workers are {gain:.2f} times as fast, at least 1.7", gain >= 1.7) and soon


if __name__ == "__main__":
    sys.exit(not main())
