"""A PostgreSQL table under `--memory 1GiB`, beside an export by the driver and its build; then 1% more rows."""

import argparse
import json
import os
import shutil
import sys

import etl
from tests.benchmarks.measure import WORK, machine, measure
from tests.postgres import connect, fresh_database, postgres_server

FEATURES = {
    "dense": {"type": "number", "columns": ["amount", "score"]},
    "town": {"type": "category", "column": "town"},
    "at": {"type": "date", "column": "at"},
    "note": {"type": "copy", "column": "note"},
}
TABLE = """
create table orders (id bigint primary key, at timestamptz, amount numeric(12, 2), score float8, town text, note text)
"""
INSERT = """
insert into orders select n, '2024-01-01'::timestamptz + n * interval '1 s', n % 9973 / 7.0, sin(n), 't' || n % 5000,
repeat(md5(n::text), 6) from generate_series({}, {}) n
"""
EXPORT = """
import os, sys, pyarrow.parquet as pq
from adbc_driver_postgresql import dbapi
with dbapi.connect(os.environ["SHOP_DB"]) as connection, connection.cursor() as cursor:
    cursor.execute("select id, at, amount::float8, score, town, note from orders")
    reader = cursor.fetch_record_batch()
    with pq.ParquetWriter(sys.argv[1], reader.schema) as writer:
        for rows in reader:
            writer.write(rows)
"""


def insert(first, last, *before):
    with connect(os.environ["SHOP_DB"]) as connection, connection.cursor() as cursor:
        for statement in (*before, INSERT.format(first, last), "vacuum analyze orders"):
            cursor.execute(statement)


def build(folder, name, source):
    (spec := folder / f"{name}.yaml").write_text(json.dumps({"source": source, "output": name, "features": FEATURES}))
    return measure([sys.executable, "-m", "etl", "build", spec, "--memory", "1GiB"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    rows, folder = 500_000 if parser.parse_args().quick else 10_000_000, WORK / "sql"
    folder.mkdir(parents=True, exist_ok=True)
    query = {"sql": "select * from orders", "connection": "${SHOP_DB}", "cursor": "id"}
    try:
        with postgres_server() as port:
            os.environ["SHOP_DB"] = fresh_database(port)
            insert(1, rows, TABLE)
            build(folder, "compiling", query | {"sql": "select * from orders where id <= 100000"})
            export = measure([sys.executable, "-c", EXPORT, folder / "orders.parquet"])
            exported, first = build(folder, "exported", "orders.parquet"), build(folder, "direct", query)
            insert(rows + 1, rows + rows // 100)
            later = build(folder, "direct", query)
        fetched = etl.Dataset(folder / "direct").manifest.snapshots["source"]["fetched"]
    finally:
        shutil.rmtree(folder)
    print(f"{rows:,} rows; {machine()}. CPU and memory leave the server out.")
    for name, run in {"export": export, "its build": exported, "query": first, "1% more": later}.items():
        print(f"{name:10}{run}  {run.stages}")
    print(f"The query takes {first.seconds / (export.seconds + exported.seconds):.2f} times the export and its build.")
    print(f"The later build fetched {fetched:,} rows, in {later.seconds / first.seconds:.0%} of the first one's time.")
    if first.peak_bytes > 1 << 30 or fetched != rows // 100:
        sys.exit("Over the budget, or not only the new rows were fetched.")


if __name__ == "__main__":
    main()
