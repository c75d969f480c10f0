"""2 million click rows in 20,000 tiny Parquet files, beside our own run on the usual two."""

import operator
import sys

from tests.benchmarks.clicks import checker
from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import alternate, build_command, sized, timed
from tests.benchmarks.files_data import tiny_clicks_folder
from tests.benchmarks.measure import WORK
from tests.benchmarks.results import at_most

TINY, USUAL = "shard-etl, tiny files", "shard-etl, usual files"


def main():
    options, output = sized(__doc__, rows=(500_000, 2_000_000), rounds=(1, 5)), WORK / "tiny-files-output"
    tiny, usual = tiny_clicks_folder(options.rows), clicks_folder(options.rows)
    command = build_command(spec_of(usual, output))
    commands = {TINY: [*command, "--source", tiny], USUAL: command}
    for command in commands.values():
        timed(command, output)

    runs = alternate(commands, output, options.rounds, checker(options.rows, output), ("parquet", usual))
    job, wording = "2 million clicks in 20,000 files", "{:.2f} times the time"
    return at_most(job, "2 files", runs[TINY], runs[USUAL], operator.truediv, wording, 2, options)


if __name__ == "__main__":
    sys.exit(not main())
