"""Tables for the tabular trainers: real flights, and made-up sales whose rule is known."""

import subprocess
import sys

import numpy as np

import etl
from tests.environments import ROOT
from tests.tables import build

FLIGHTS = ROOT / "docs" / "examples" / "flights"
FLIGHT = {"distance": 1400, "sched_dep_time": 900, "sched_arr_time": 1200, "month": 6, "day": 3, "origin": "EWR"}
# One long delayed, and one early with a carrier that the build never saw.
TWO_FLIGHTS = [FLIGHT | {"dep_delay": 120, "carrier": "UA"}, FLIGHT | {"dep_delay": -8, "carrier": "new"}]
AT_TAKE_OFF = {
    "numbers": {"type": "number", "columns": ["dep_delay", "distance", "sched_*_time"], "scale": "robust"},
    "categories": {
        "type": "category",
        "columns": ["month", "day", "carrier", "origin", "dest", "tailnum"],
        "min_count": 20,
    },
    "late": {"type": "label", "column": "late"},
}
INPUTS = {
    "dense": {"type": "number", "columns": ["serial", "size.m2"], "indicator": True},
    "sparse": {"type": "category", "columns": ["town", "floor"]},
}
LABEL, PRICE = {"label": {"type": "label", "column": "kind"}}, {"price": {"type": "target", "column": "price"}}


def build_flights(folder):
    subprocess.run([sys.executable, FLIGHTS / "to_parquet.py", folder / "raw"], check=True)
    split = {"fractions": {"train": 0.9, "validation": 0.1}}
    source, output = str(folder / "raw/flights"), str(folder / "data")
    etl.build({"source": source, "output": output, "split": split, "features": AT_TAKE_OFF})
    return etl.Dataset(folder / "data")


def price_of(size, town):
    return 1000 * size + 20_000 * (town == "north")


def build_sales(folder, targets):
    chance, rows = np.random.default_rng(0), 1500
    size, town = chance.uniform(20, 120, rows), chance.choice(["north", "south", " south"], rows)
    price = price_of(size, town)
    columns = {"serial": np.arange(rows), "size.m2": size, "town": town, "floor": chance.integers(0, 9, rows)}
    columns |= {"price": price, "kind": np.where(price > 80_000, "dear", "cheap")}
    return build(folder, INPUTS | targets, columns, split={"fractions": {"train": 0.8, "validation": 0.2}})


def sale(size, town):
    return {"serial": 700, "size.m2": size, "town": town, "floor": 2}


def chance_loss(data, label):
    """The cross-entropy of a model that knows only how common each class is."""
    shares = data.frequencies(label) / data.frequencies(label).sum()
    return float(-(shares * np.log(shares)).sum())
