"""A made-up shop, with logs in Delta tables under lake/, and users and prices in the PostgreSQL database at SHOP_DB.

    python generate.py FIRST_DAY LAST_DAY

Each user likes one of four genres, which only their history shows. Every day brings new users and items.
"""

import os
import sys
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa
from adbc_driver_postgresql import dbapi
from deltalake import DeltaTable, write_deltalake

ROWS, GENRES, ON_OFFER, NEW_ITEMS, NEW_USERS = 1500, 4, 24, 3, 5


def midnight(day):
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)


def execute(statement, rows=None):
    with dbapi.connect(os.environ["SHOP_DB"], autocommit=True) as connection, connection.cursor() as cursor:
        cursor.executemany(statement, rows) if rows else cursor.execute(statement)


def add_day(day):
    chance = np.random.default_rng(day)
    users, items = np.arange(100 + NEW_USERS * day), np.arange(ON_OFFER) + NEW_ITEMS * day
    prices = chance.uniform(2, 40, ON_OFFER).round(2)

    if day == 0:
        execute("create table users (user_id integer primary key, country text)")
        execute("create table prices (item_id integer, valid_from timestamptz, price numeric(8, 2))")
    new_users = users[-NEW_USERS:] if day else users
    execute("insert into users values ($1, $2)", [(int(user), ("DE", "FR", "NO")[user % 3]) for user in new_users])
    offers = [(int(item), midnight(day), price) for item, price in zip(items, prices, strict=True)]
    execute("insert into prices values ($1, $2, $3)", offers)

    at = [midnight(day) + timedelta(minutes=int(minute)) for minute in np.sort(chance.integers(24 * 60, size=ROWS))]
    user, item = chance.choice(users, ROWS), chance.choice(items, ROWS)
    price = prices[item - items[0]]
    clicked = chance.random(ROWS) < np.where(user % GENRES == item % GENRES, 0.9, 0.1) * (1 - price / 100)
    shown = pa.table({"id": day * ROWS + np.arange(ROWS), "at": at, "user_id": user, "item_id": item})
    write_deltalake("lake/impressions", shown.append_column("clicked", [clicked]), mode="append")

    bought = chance.random(ROWS) < 0.3
    events = shown.append_column("kind", [np.where(bought, "buy", "view")])
    events = events.append_column("amount", pa.array(price, mask=~bought))
    write_deltalake("lake/events", events.filter(clicked), mode="append")


def correct_day(day):
    """What comes to light days later: a robot's impressions, purchases that fell through, and a wrong price."""
    that_day = f"id >= {day * ROWS} and id < {(day + 1) * ROWS}"
    DeltaTable("lake/impressions").delete(f"{that_day} and user_id = 7")
    DeltaTable("lake/events").update({"kind": "'view'", "amount": "null"}, predicate=f"{that_day} and user_id < 20")
    execute(
        "update prices set price = price / 2 where item_id = $1 and valid_from = $2", [(NEW_ITEMS * day, midnight(day))]
    )


if __name__ == "__main__":
    for day in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        add_day(day)
