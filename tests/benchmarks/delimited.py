"""The clicks job on 3 million rows of one CSV file, beside Polars."""

import sys

import numpy as np

from tests.benchmarks.clicks import contenders, work_done
from tests.benchmarks.contest import OURS, ahead, alternate, sized, timed
from tests.benchmarks.files_data import clicks_csv
from tests.benchmarks.measure import WORK


def main():
    options, output, expected = sized(__doc__, rows=(500_000, 3_000_000)), WORK / "delimited-output", {}
    timed(contenders(clicks_csv(500_000), output)[OURS], output)

    def check(name):
        found = work_done(name, output)
        for key, values in (found | {"every row once": options.rows, "shuffled": True}).items():
            np.testing.assert_allclose(
                found[key], expected.setdefault(key, values), atol=1e-5, rtol=0, err_msg=f"{name}: {key}"
            )

    commands = contenders(source := clicks_csv(options.rows), output)
    runs = alternate(
        {name: commands[name] for name in (OURS, "Polars")}, output, options.rounds, check, ("csv", source)
    )
    return ahead("Build clicks from CSV", "Polars", runs["Polars"].seconds / runs[OURS].seconds, 1, options)


if __name__ == "__main__":
    sys.exit(not main())
