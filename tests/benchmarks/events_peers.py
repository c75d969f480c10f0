"""The events job on a peer: `python events_peers.py {polars,duckdb} INPUT OUTPUT`.

A range join does not finish on the busiest users. So both take a window as the difference of two running totals,
which they find with as-of joins.
"""

import sys
from pathlib import Path

DENSE = ["age", "price", "buys_7d", "spend_7d"]


def with_polars(folder, output):
    import polars as pl

    events = pl.scan_parquet(folder / "events").sort("user_id", "at", maintain_order=True)
    purchases = events.filter(pl.col("kind") == "buy").select(
        "user_id", "at", buys=pl.col("at").cum_count().over("user_id"), spend=pl.col("amount").cum_sum().over("user_id")
    )
    log = events.select("user_id", "at", "item_id").with_row_index("end", offset=1).collect()
    ends = log.lazy().select("user_id", "at", "end", length=pl.col("at").cum_count().over("user_id").clip(0, 20))

    def latest_before(rows, table, time, suffix="_then"):
        options = {"by": "user_id", "allow_exact_matches": False, "check_sortedness": False, "suffix": suffix}
        return rows.join_asof(table, left_on=time, right_on="at", **options)

    def since_then(name):
        return pl.col(name).fill_null(0) - pl.col(f"{name}_then").fill_null(0)

    prices = pl.scan_parquet(folder / "prices.parquet").sort("valid_from")
    rows = pl.scan_parquet(folder / "impressions").sort("at").with_columns(week_ago=pl.col("at") - pl.duration(days=7))
    rows = rows.join_asof(prices, left_on="at", right_on="valid_from", by="item_id", check_sortedness=False)
    rows = latest_before(latest_before(latest_before(rows, purchases, "at"), purchases, "week_ago"), ends, "at")
    rows = (
        rows.join(pl.scan_parquet(folder / "users.parquet"), on="user_id", how="left")
        .with_columns(pl.col("end", "length").fill_null(0), buys_7d=since_then("buys"), spend_7d=since_then("spend"))
        .with_columns(pl.col(DENSE).fill_null(0).log1p())
        .sort(pl.col("row_id").hash(7))
        .select(
            "row_id",
            ((pl.col(DENSE) - pl.col(DENSE).mean()) / pl.col(DENSE).std(ddof=0)).cast(pl.Float32),
            label=pl.col("clicked").cast(pl.Int64),
            country=pl.col("country").cast(pl.Categorical).to_physical(),
            history=pl.int_ranges(pl.col("end") - pl.col("length"), "end", dtype=pl.UInt32),
        )
        .collect()
    )
    import pyarrow as pa

    places = rows["history"].rechunk().to_arrow()
    items = pa.LargeListArray.from_arrays(places.offsets, log["item_id"].rechunk().to_arrow().take(places.values))
    rows.with_columns(history=pl.Series(items)).write_ipc(output / "rows", compression="uncompressed")


def with_duckdb(folder, output):
    import duckdb

    db = duckdb.connect(config={"temp_directory": str(output / "spill"), "memory_limit": "8GB"})
    db.sql(f"""
        create view events as
        select user_id, "at" as t, item_id, kind, amount, (filename, file_row_number) as place
        from read_parquet('{folder}/events/*.parquet', filename = true, file_row_number = true);

        create table purchases as
        select distinct user_id, t, count(*) over past as buys, sum(amount) over past as spend
        from events where kind = 'buy' window past as (partition by user_id order by t);

        create table histories as
        select user_id, t, list(item_id) over (partition by user_id order by t, place rows 19 preceding) as history
        from events qualify t is distinct from lead(t) over (partition by user_id order by t, place);

        create table joined as
        select row_id, clicked::bigint as label, country, coalesce(history, []) as history,
            ln(1 + coalesce(age, 0)) as age, ln(1 + coalesce(price, 0)) as price,
            ln(1 + coalesce(latest.buys, 0) - coalesce(old.buys, 0)) as buys_7d,
            ln(1 + coalesce(latest.spend, 0) - coalesce(old.spend, 0)) as spend_7d
        from '{folder}/impressions/*.parquet' as shown
        left join '{folder}/users.parquet' as users on users.user_id = shown.user_id
        asof left join '{folder}/prices.parquet' as p on p.item_id = shown.item_id and p.valid_from <= shown."at"
        asof left join purchases as latest on latest.user_id = shown.user_id and latest.t < shown."at"
        asof left join purchases as old on old.user_id = shown.user_id and old.t < shown."at" - interval 7 day
        asof left join histories as h on h.user_id = shown.user_id and h.t < shown."at";

        create type countries as enum (select distinct country from joined where country is not null)
    """)
    moments = db.sql("select " + ", ".join(f"(avg({name}), stddev_pop({name}))" for name in DENSE) + " from joined")
    scaled = [
        f"(({n} - {mean}) / {std})::float as {n}" for n, (mean, std) in zip(DENSE, moments.fetchall()[0], strict=True)
    ]
    db.sql(f"""
        copy (
            select row_id, {", ".join(scaled)}, label, enum_code(country::countries) as country, history
            from joined order by hash(row_id)
        ) to '{output}/rows' (format parquet, compression uncompressed)
    """)


if __name__ == "__main__":
    {"polars": with_polars, "duckdb": with_duckdb}[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
