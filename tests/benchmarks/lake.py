"""A Delta and an Iceberg table beside the same rows as Parquet files, whole and filtered to one partition in eight."""

import argparse
import json
import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq

import tests.loopback  # noqa: F401
from tests.benchmarks.giant_row_group import FEATURES, write_giant
from tests.benchmarks.measure import WORK, machine, measure
from tests.sources.lakes import add_delta, iceberg_table

_DAYS, _MEMORY_BYTES = 8, 1 << 30


def write_tables(folder, size_bytes):
    """The three sources, by name, and the rows of each."""
    write_giant(folder / "day.parquet", size_bytes // _DAYS)
    day = pq.read_table(folder / "day.parquet")
    iceberg = iceberg_table(folder / "iceberg", day.schema.append(pa.field("day", pa.int64())))
    iceberg.update_spec().add_identity("day").commit()
    for number in range(_DAYS):
        rows = day.append_column("day", pa.repeat(number, len(day)))
        pq.write_to_dataset(rows, folder / "parquet", ["day"], compression="snappy")
        add_delta(folder / "delta", rows, partition_by=["day"])
        iceberg.append(rows)
    sources = {"parquet": str(folder / "parquet"), "delta": str(folder / "delta"), "iceberg": iceberg.location()}
    return sources, _DAYS * len(day)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    (folder := WORK / "lake").mkdir(parents=True, exist_ok=True)
    try:
        sources, rows = write_tables(folder, int(parser.parse_args().gigabytes * 1e9))
        print(f"{rows:,} rows, two workers, --memory 1GiB; {machine()}")
        for filters, wanted in (([], rows), (["day = 0"], rows // _DAYS)):
            for name, source in sources.items():
                spec = {"source": source, "output": str(folder / "out"), "features": FEATURES, "filter": filters}
                (folder / "spec.yaml").write_text(json.dumps(spec))
                command = ["build", folder / "spec.yaml", "--workers", "2", "--memory", str(_MEMORY_BYTES), "--json"]
                run = measure([sys.executable, "-m", "etl", *command])
                shutil.rmtree(folder / "out")
                if json.loads(run.output)["splits"]["train"]["rows"] != wanted:
                    sys.exit(f"{name}: the build did not store {wanted:,} rows")
                print(f"{name:8}{''.join(filters):8} {run}: {run.peak_bytes / _MEMORY_BYTES:.0%} of the budget")
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    main()
