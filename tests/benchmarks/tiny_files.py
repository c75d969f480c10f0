"""2 million click rows in 20,000 tiny Parquet files, beside our own run on the usual two."""

import sys

import numpy as np

from tests.benchmarks.clicks import work_done
from tests.benchmarks.clicks_data import clicks_folder, spec_of
from tests.benchmarks.contest import OURS, ahead, alternate, build_command, sized, timed
from tests.benchmarks.files_data import tiny_clicks_folder
from tests.benchmarks.measure import WORK

TINY, USUAL = "shard-etl, tiny files", "shard-etl, usual files"


def main():
    options, output = sized(__doc__, rows=(500_000, 2_000_000), rounds=(1, 5)), WORK / "tiny-files-output"
    tiny, usual, expected = tiny_clicks_folder(options.rows), clicks_folder(options.rows), {}
    command = build_command(spec_of(usual, output))
    commands = {TINY: [*command, "--source", tiny], USUAL: command}
    for command in commands.values():
        timed(command, output)

    def check(name):
        found = work_done(OURS, output)
        for key, values in (found | {"every row once": options.rows, "shuffled": True}).items():
            np.testing.assert_allclose(
                found[key], expected.setdefault(key, values), atol=1e-5, rtol=0, err_msg=f"{name}: {key}"
            )

    runs = alternate(commands, output, options.rounds, check, ("tiny", tiny))
    return ahead("Build from tiny files", "our usual run", runs[USUAL].seconds / runs[TINY].seconds, 0.5, options)


if __name__ == "__main__":
    sys.exit(not main())
