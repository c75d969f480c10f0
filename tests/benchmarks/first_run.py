"""Build 10 million click rows with no kernel compiled, beside the next run."""

import os
import shutil
import sys
import tempfile

from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import ahead, build_command, sized, timed
from tests.benchmarks.measure import WORK, median

OUTPUT, MOST_S = WORK / "first-run-output", 5


def main():
    options, runs = sized(__doc__, rows=(500_000, 10_000_000)), {"first": [], "second": []}
    command = build_command(spec_of(clicks_folder(options.rows), OUTPUT))
    for turn in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            for name, own in runs.items():
                own.append(timed(command, OUTPUT, env=os.environ | {"NUMBA_CACHE_DIR": cache}))
                print(f"round {turn + 1}  {name:8}{own[-1]}", flush=True)
    shutil.rmtree(OUTPUT)
    first, second = (median(own).seconds for own in runs.values())
    print(f"A first run takes {first - second:.1f} s more than the second's {second:.1f} s.")
    return ahead("A first run", f"our second run and {MOST_S} s", (second + MOST_S) / first, 1, options)


if __name__ == "__main__":
    sys.exit(not main())
