"""The clicks job on 3 million rows of one CSV file, beside Polars."""

import sys

from tests.benchmarks.clicks import checker, contenders
from tests.benchmarks.contest import OURS, alternate, sized, timed
from tests.benchmarks.files_data import clicks_csv
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import ahead


def main():
    options, output = sized(__doc__, rows=(500_000, 3_000_000)), WORK / "delimited-output"
    timed(contenders(clicks_csv(500_000), output)[OURS], output)

    commands = contenders(source := clicks_csv(options.rows), output)
    runs = alternate(
        {name: commands[name] for name in (OURS, "Polars")},
        output,
        options.rounds,
        checker(options.rows, output),
        ("csv", source),
    )
    return ahead("3 million clicks from CSV", "Polars", runs[OURS], runs["Polars"], 1, options)


if __name__ == "__main__":
    sys.exit(not main())
