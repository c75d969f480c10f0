"""A synthetic shop over 60 days: impressions to label, users, price changes, and four events for each impression."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.benchmarks.measure import WORK

DENSE = ["age", "price", "buys_7d", "spend_7d"]
GROUP_ROWS, FILE_ROWS = 250_000, 500_000
_START_S, _HOURS = 1_767_225_600, 60 * 24


def spec_of(folder, output):
    return {
        "source": {"path": str(folder / "impressions"), "time": "at"},
        "output": str(output),
        "tables": {
            "users": {"path": str(folder / "users.parquet")},
            "prices": {"path": str(folder / "prices.parquet"), "time": "valid_from"},
            "events": {"path": str(folder / "events"), "time": "at"},
        },
        "join": [{"table": "users", "key": "user_id"}, {"table": "prices", "key": "item_id"}],
        "aggregate": [
            {
                "table": "events",
                "key": "user_id",
                "window": "7d",
                "where": "kind = 'buy'",
                "columns": {"buys_7d": "count(*)", "spend_7d": "sum(amount)"},
            },
            {"table": "events", "key": "user_id", "last": 20, "columns": {"history": "list(item_id)"}},
        ],
        "features": {
            "dense": {"type": "number", "columns": DENSE, "missing": 0, "transform": "log1p"},
            "country": {"type": "category", "column": "country"},
            "history": {"type": "copy", "column": "history"},
            "label": {"type": "label", "column": "clicked"},
            "row_id": {"type": "copy", "column": "row_id"},
        },
    }


def events_folder(rows, busy=False):
    """Written on first use. Users and items follow Zipf's law, and if `busy`, one user has a third of all rows."""
    folder, rng = WORK / f"events-{rows}{'-busy' * busy}", np.random.default_rng(rows)
    if (folder / "_complete").exists():
        return folder
    users, items, files = max(10, rows // 10), max(10, rows // 50), -(-rows // FILE_ROWS)

    def zipf(size, count):
        return ((size + 1.0) ** rng.random(count)).astype(np.int64) - 1

    def visits(count, part):
        """Rows of the part's share of the days, in order of time."""
        seconds = np.sort(rng.integers(part * _HOURS * 3600 // files, (part + 1) * _HOURS * 3600 // files, count))
        who = zipf(users, count) * (rng.random(count) >= busy * 0.3)
        return {"at": _times(seconds), "user_id": who, "item_id": zipf(items, count)}

    def amounts(count):
        return np.round(rng.lognormal(3, 1, count), 2)

    known = np.flatnonzero(rng.random(users) >= 0.02)
    countries = pa.array([f"c{number}" for number in range(50)]).take(zipf(50, len(known)))
    _write(folder / "users.parquet", user_id=known, country=countries, age=rng.integers(18, 80, len(known)))
    item, hour = np.divmod(np.unique(rng.integers(items * _HOURS, size=10 * items)), _HOURS)
    _write(folder / "prices.parquet", item_id=item, valid_from=_times(3600 * hour), price=amounts(len(item)))
    for part in range(files):
        ids, name = np.arange(part * FILE_ROWS, min(rows, (part + 1) * FILE_ROWS)), f"part-{part:05}.parquet"
        _write(folder / "impressions" / name, row_id=ids, **visits(len(ids), part), clicked=rng.random(len(ids)) < 0.1)
        kinds = pa.array(["view", "cart", "buy"]).take(rng.choice(3, 4 * len(ids), p=[0.6, 0.2, 0.2]))
        _write(folder / "events" / name, **visits(len(kinds), part), kind=kinds, amount=amounts(len(kinds)))
    (folder / "_complete").touch()
    return folder


def _times(seconds):
    return pa.array((_START_S + seconds) * 10**6, pa.timestamp("us"))


def _write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=GROUP_ROWS)
