"""The click rows of `clicks_data` as one CSV file, and as tiny Parquet files. Each is written on first use."""

import pyarrow.csv
import pyarrow.parquet as pq

from tests.benchmarks.clicks_data import clicks_folder
from tests.benchmarks.measure import WORK

TINY_FILE_ROWS = 100


def clicks_csv(rows):
    if not (path := WORK / f"clicks-{rows}.csv").exists():
        files, hidden = sorted(clicks_folder(rows).glob("*.parquet")), path.with_suffix(".part")
        style = pyarrow.csv.WriteOptions(quoting_style="none")
        with pyarrow.csv.CSVWriter(hidden, pq.read_schema(files[0]), write_options=style) as writer:
            for file in files:
                writer.write(pq.read_table(file))
        hidden.rename(path)
    return path


def tiny_clicks_folder(rows):
    if not (folder := WORK / f"clicks-{rows}-tiny").exists():
        table, hidden = pq.read_table(clicks_folder(rows)), folder.with_suffix(".part")
        hidden.mkdir(exist_ok=True)
        for first in range(0, rows, TINY_FILE_ROWS):
            pq.write_table(table.slice(first, TINY_FILE_ROWS), hidden / f"{first // TINY_FILE_ROWS:05}.parquet")
        hidden.rename(folder)
    return folder
