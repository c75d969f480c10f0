"""Build 10 million click rows with no kernel compiled, beside the next run."""

import operator
import os
import shutil
import sys
import tempfile

from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import build_command, sized, timed
from tests.benchmarks.measure import WORK, median
from tests.benchmarks.results import at_most

OUTPUT = WORK / "first-run-output"


def main():
    options, runs = sized(__doc__, rows=(500_000, 10_000_000)), {"first": [], "second": []}
    command = build_command(spec_of(clicks_folder(options.rows), OUTPUT))
    for turn in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, own in runs.items():
                own.append(timed(command, OUTPUT, env=os.environ | {"NUMBA_CACHE_DIR": cache}))
                print(f"round {turn + 1}  {name:8}{own[-1]}", flush=True)
    shutil.rmtree(OUTPUT)
    first, second = map(median, runs.values())
    return at_most(
        "A first run, which compiles", "the second", first, second, operator.sub, "{:.1f} s more", 5, options
    )


if __name__ == "__main__":
    sys.exit(not main())
