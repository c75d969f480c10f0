"""Joins as a nested loop over Python values, and seeded random tables and specs to try them on."""

import math
import random
import statistics
import unicodedata
from datetime import UTC, datetime, timedelta
from fractions import Fraction

import pyarrow as pa

START = datetime(2024, 3, 31, tzinfo=UTC)  # the day on which Berlin's clocks jump
HOURS = {"0": 0, "1h": 1, "2h": 2, "3 hours": 3, "1d": 24}


def is_missing(value):
    return value is None or value != value


def _of_present(function, fewest=1):
    def call(values):
        present = [value for value in values if not is_missing(value)]
        return function(present) if len(present) >= fewest else None

    return call


def _exact_sum(values):
    return sum(map(Fraction, values))


def _column(name):
    return lambda row: row[name]


CALLS = {
    "count(*)": (len, _column("x")),
    "count(x)": (_of_present(len, 0), _column("x")),
    "count(distinct tag)": (_of_present(lambda values: len(set(values)), 0), _column("tag")),
    "COUNT(DISTINCT x)": (_of_present(lambda values: len(set(values)), 0), _column("x")),
    "sum(x)": (_of_present(lambda values: float(_exact_sum(values))), _column("x")),
    "sum(n * 2)": (_of_present(sum), lambda row: 2 * row["n"]),
    "avg(x)": (_of_present(lambda values: float(_exact_sum(values) / len(values))), _column("x")),
    "stddev(x)": (_of_present(statistics.stdev, 2), _column("x")),
    "min(x)": (_of_present(min), _column("x")),
    "max(n)": (_of_present(max), _column("n")),
    "max(tag)": (_of_present(max), _column("tag")),
    "first(n)": (lambda values: values[0] if values else None, _column("n")),
    "last(tag)": (lambda values: values[-1] if values else None, _column("tag")),
    "list(n)": (list, _column("n")),
}
WHERE = {"tag = 'a'": lambda row: row["tag"] == "a", "n % 3 > 0": lambda row: row["n"] % 3 > 0}


def _key(row, names):
    values = [row[name] for name in names]
    if any(map(is_missing, values)):
        return None
    return [unicodedata.normalize("NFC", value) if isinstance(value, str) else value for value in values]


def _hours(length):
    return timedelta(hours=HOURS[length])


def _visible(row, entry, options, rows, window, inclusive):
    """The table's rows that `row` sees, from old to new."""
    key, time, seen = _key(row, entry["key"]), options.get("time"), []
    for other in rows:
        if key is None or _key(other, entry["key"].values()) != key:
            continue
        if time is None:
            seen.append((0, other))
        elif other[time] is not None:
            known = other[time].astimezone(UTC) + _hours(options.get("delay", "0"))
            now = row["at"].astimezone(UTC)
            if (known <= now if inclusive else known < now) and (window is None or known >= now - _hours(window)):
                seen.append((known, other))
    return [other for _, other in sorted(seen, key=lambda pair: pair[0])]


def expected_rows(spec, tables):
    """By `row`: the joined columns of each source row that has a time."""
    plain, rows = {name: table.to_pylist() for name, table in tables.items()}, tables["source"].to_pylist()
    rows = plain["source"] = [row for row in rows if row["at"] is not None]
    added = {row["row"]: {} for row in rows}
    for entry in spec.get("join", ()):
        for row in rows:
            options = spec["tables"][entry["table"]]
            seen = _visible(row, entry, options, plain[entry["table"]], entry.get("max_age"), True)
            new = {entry.get("prefix", "") + name: seen[-1][name] if seen else None for name in entry["columns"]}
            row |= new
            added[row["row"]] |= new
    for entry in spec.get("aggregate", ()):
        options = {"time": "at"} if entry["table"] == "source" else spec["tables"][entry["table"]]
        for row in rows:
            seen = _visible(row, entry, options, plain[entry["table"]], entry.get("window"), False)
            seen = list(filter(WHERE.get(entry.get("where")), seen))[-entry.get("last", 10**9) :]
            for name, text in entry["columns"].items():
                added[row["row"]][name] = CALLS[text][0](list(map(CALLS[text][1], seen)))
    return added


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for number, columns in expected.items():
        for name, value in columns.items():
            ours = found[number][name]
            close = isinstance(value, float) and ours is not None and math.isclose(ours, value, rel_tol=1e-14)
            assert close or ours == value or (is_missing(ours) and is_missing(value)), (number, name, ours, value)


def random_log(rng, count, first=0, hours=range(12), keys=4):
    """Events with many ties, a busy key, and missing keys, times and values."""

    def sometimes(values, missing=0.1):
        return [None if rng.random() < missing else rng.choice(values) for _ in range(count)]

    times = [START + timedelta(hours=hour, seconds=second) for hour in hours for second in (0, 0, 0, 1)]
    return pa.table(
        {
            "user": pa.array(sometimes([0] * (keys // 2) + list(range(keys))), pa.int64()),
            "shop": pa.array(sometimes(["\u00e9", "e\u0301", "", "ab"]), pa.string()),
            "at": pa.array(sometimes(times, 0.03), pa.timestamp("us", "UTC")),
            "n": pa.array(range(first, first + count), pa.int64()),
            "x": pa.array(sometimes([0.1, 0.1, -2.5, 1e17, -1e17, 3e-9, 1e6 + 0.1, 7.0, math.nan]), pa.float64()),
            "tag": pa.array(sometimes(["a", "a", "b", "c"]), pa.string()),
        }
    )


def in_other_types(rng, table):
    """The same keys and instants, as another program would have stored them."""
    kinds = {
        "user": rng.choice([pa.int64(), pa.int32(), pa.float64(), pa.uint64(), pa.decimal128(22, 2)]),
        "at": pa.timestamp(rng.choice(["ms", "us", "ns"]), rng.choice(["UTC", "Europe/Berlin", "Asia/Kolkata"])),
    }
    return table.cast(pa.schema((field.name, kinds.get(field.name, field.type)) for field in table.schema))


def random_case(seed, rows=30, events=60, keys=4):
    """A spec without paths and features, and its tables."""
    rng = random.Random(seed)
    source = random_log(rng, rows, keys=keys)
    users = rng.sample(range(keys), keys - 1)
    tables = {
        "source": source.append_column("row", source["n"]),
        "users": pa.table(
            {"user": [*users, None, None], "home": [rng.choice(["ab", "\u00e9"]) for _ in range(keys + 1)]}
        ),
        "prices": random_log(rng, events, 1000, keys=keys),
        "events": random_log(rng, rng.choice([0, events, events, events]), 2000, keys=keys),
        "facts": random_log(rng, events // 3, 3000, keys=keys),
    }

    def maybe(**options):
        return {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.5}

    def key():
        return rng.choice(
            [{"user": "user"}] * 3 + [{"user": "user", "shop": "shop"}, {"shop": "shop"}, {"home": "shop"}]
        )

    def aggregate(number, table):
        calls = {f"a{number}_{place}": text for place, text in enumerate(rng.sample(list(CALLS), 5))}
        window = {} if table == "facts" else maybe(window=list(HOURS))
        pairs = {"home": "home"} if table == "source" and rng.random() < 0.3 else key()
        return {"table": table, "key": pairs, "columns": calls, **window, **maybe(last=[1, 3, 20], where=list(WHERE))}

    as_of = {"table": "prices", "key": key(), "columns": ["n", "x"], "prefix": "p_", **maybe(max_age=["3 hours", "1d"])}
    spec = {
        "tables": {
            "users": {},
            "prices": {"time": "at", **maybe(delay=["1h"])},
            "events": {"time": "at", **maybe(delay=["0", "2h"])},
            "facts": {"static": True},
        },
        "join": [{"table": "users", "key": {"user": "user"}, "columns": ["home"]}, as_of],
        "aggregate": [aggregate(*pair) for pair in enumerate(["events", "events", "facts", "source"])],
    }
    return spec, {name: in_other_types(rng, table) for name, table in tables.items()}


def joined_names(spec):
    joined = [entry.get("prefix", "") + name for entry in spec.get("join", ()) for name in entry["columns"]]
    return joined + [name for entry in spec.get("aggregate", ()) for name in entry["columns"]]
