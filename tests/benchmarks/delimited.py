"""The clicks job from one CSV file, beside the same rows as Parquet."""

import argparse
import json
import shutil
import sys

import pyarrow.csv
import pyarrow.parquet as pq

import etl
from tests.benchmarks.clicks_data import FEATURES, clicks_table
from tests.benchmarks.measure import WORK, machine, measure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=3_000_000)
    table, folder = clicks_table(0, parser.parse_args().rows), WORK / "delimited"
    folder.mkdir(parents=True, exist_ok=True)
    try:
        pq.write_table(table, folder / "rows.parquet", row_group_size=250_000)
        pyarrow.csv.write_csv(table, folder / "rows.csv", pyarrow.csv.WriteOptions(quoting_style="none"))
        print(f"{len(table):,} rows, {(folder / 'rows.csv').stat().st_size / 1e6:.0f} MB as CSV; {machine()}")
        counts = []
        for kind in ("parquet", "csv"):
            (folder / "spec.yaml").write_text(
                json.dumps({"source": f"rows.{kind}", "output": kind, "features": FEATURES})
            )
            print(
                f"{kind:8}{measure([sys.executable, '-m', 'etl', 'build', folder / 'spec.yaml', '--memory', '2GiB'])}"
            )
            counts.append(etl.Dataset(folder / kind).frequencies("sparse", "C3").tolist())
        assert counts[0] == counts[1]
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
