"""The clicks job in DuckDB and in Polars, run in their own environment: `python clicks_peers.py PEER SOURCE OUTPUT`.

Each writes one file of shuffled rows, with ids from 1 by falling count, and 0 for a missing or rare value.
"""

import sys

COUNTS = [f"I{n}" for n in range(1, 14)]
STRINGS = [f"C{n}" for n in range(1, 27)]
MIN_COUNT = 5


def with_duckdb(source, output):
    import duckdb

    database = duckdb.connect(config={"temp_directory": f"{output}/spill", "preserve_insertion_order": True})
    database.read_parquet(f"{source}/*.parquet").create_view("clicks")
    logs = {name: f"ln(coalesce({name}, 0) + 1)" for name in COUNTS}
    moments = ", ".join(f"[avg({log}), stddev_pop({log})]" for log in logs.values())
    columns, tables = ["row_id", "label"], ["clicks"]
    for name, (mean, std) in zip(COUNTS, database.sql(f"SELECT {moments} FROM clicks").fetchall()[0], strict=True):
        columns.append(f"CAST(({logs[name]} - {mean!r}) / {std!r} AS FLOAT) AS {name}")
    for name in STRINGS:
        counted = f"SELECT {name} AS value, count({name}) AS n FROM clicks GROUP BY ALL HAVING n >= {MIN_COUNT}"
        ranked = f"SELECT value, CAST(row_number() OVER (ORDER BY n DESC) AS INTEGER) AS id FROM ({counted})"
        database.sql(f"CREATE TEMP TABLE ids_{name} AS {ranked}")
        columns.append(f"ifnull(ids_{name}.id, 0) AS {name}")
        tables.append(f"ids_{name} ON ids_{name}.value = clicks.{name}")
    rows = database.sql(f"SELECT {', '.join(columns)} FROM {' LEFT JOIN '.join(tables)} ORDER BY hash(row_id)")
    rows.write_parquet(f"{output}/rows", compression="uncompressed")


def with_polars(source, output):
    import polars as pl

    if source.endswith(".csv"):
        # Parsing is costly, so it is done once, into memory.
        clicks = pl.read_csv(source, schema_overrides=dict.fromkeys(STRINGS, pl.String) | {"label": pl.Int8}).lazy()
    else:
        clicks = pl.scan_parquet(f"{source}/*.parquet")
    logs = {name: pl.col(name).fill_null(0).log1p() for name in COUNTS}
    moments = clicks.select(
        pl.struct(mean=log.mean(), std=log.std(ddof=0)).alias(name) for name, log in logs.items()
    ).collect(engine="streaming")
    columns = {
        name: ((log - moments[name][0]["mean"]) / moments[name][0]["std"]).cast(pl.Float32)
        for name, log in logs.items()
    }
    for name in STRINGS:
        counted = clicks.group_by(name).agg(n=pl.len()).filter(pl.col("n") >= MIN_COUNT, pl.col(name).is_not_null())
        vocabulary = pl.Enum(counted.collect(engine="streaming").sort("n", descending=True)[name])
        columns[name] = (pl.col(name).cast(vocabulary, strict=False).to_physical().cast(pl.Int32) + 1).fill_null(0)
    shuffled = clicks.select("row_id", "label", **columns).sort(pl.col("row_id").hash())
    shuffled.sink_ipc(f"{output}/rows", compression="uncompressed")


if __name__ == "__main__":
    {"duckdb": with_duckdb, "polars": with_polars}[sys.argv[1]](*sys.argv[2:])
