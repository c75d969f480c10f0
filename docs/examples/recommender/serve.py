"""Rank the items on offer for a user, from the raw tables and without the dataset: python serve.py USER TIME"""

import os
import sys
from datetime import datetime, timedelta

import pyarrow as pa
import torch
from adbc_driver_postgresql import dbapi
from deltalake import DeltaTable
from model import Recommender

import etl


def query(sql):
    with dbapi.connect(os.environ["SHOP_DB"]) as connection, connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetch_arrow_table()


class Server:
    def __init__(self):
        checkpoint = torch.load("models/checkpoint.pt")
        self.model = Recommender()
        self.model.load_state_dict(checkpoint["model"])
        self.fitted = etl.Preprocessor(f"models/fitted-{checkpoint['version']}")
        self.prices = query("select * from prices")
        events = pa.table(DeltaTable("lake/events").scan())
        tables = {"users": query("select * from users"), "prices": self.prices, "events": events}
        self.tables = self.fitted.index_tables(tables)

    def rank(self, user, at):
        offers = [row for row in self.prices.to_pylist() if at - timedelta(days=1) < row["valid_from"] <= at]
        rows = [{"user_id": user, "item_id": offer["item_id"], "at": at} for offer in offers]
        batch = self.fitted.transform(rows, tables=self.tables)  # the joins and histories of the spec
        chances = self.model({name: torch.from_numpy(entry) for name, entry in batch.items()}).sigmoid().tolist()
        return sorted(zip(chances, (row["item_id"] for row in rows), strict=True), reverse=True)


if __name__ == "__main__":
    for chance, item in Server().rank(int(sys.argv[1]), datetime.fromisoformat(sys.argv[2]))[:5]:
        print(f"item {item}: {chance:.0%}")
