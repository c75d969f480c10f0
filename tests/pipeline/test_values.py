"""One table of values, in every table format, through the rules, the encoders and `transform`. Python is the oracle."""

import csv
import json
import math
from datetime import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

NAN, INF = math.nan, math.inf


def limits(name):
    return pa.type_for_alias(name), [None, np.iinfo(name).min, np.iinfo(name).max, 0, 1, 7]


def decimals(*texts):
    return [None, *map(Decimal, texts)]


# By column: its type in a typed format, and the value that each row stands for.
NUMBERS = {
    **{name: limits(name) for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")},
    "float16": (pa.float16(), [None, NAN, 65504.0, -0.1, 0.7, 0.35]),
    "float32": (pa.float32(), [None, NAN, 3.4028235e38, -999.9, 0.7, 0.35]),
    "float64": (pa.float64(), [None, NAN, 1.7976931348623157e308, 5e-324, 0.7, 0.35]),
    "infinite": (pa.float64(), [None, NAN, INF, -INF, 0.7, -0.0]),
    "decimal": (pa.decimal128(12, 2), decimals("-9999999999.99", "0.57", "0.00", "0.70", "0.35")),
    "money": (pa.decimal128(8, 2), decimals("3.17", "-1200.00", "1000.50", "0.70", "0.35")),
    "percent": (pa.float64(), [None, 0.12, -0.055, 1.0, 0.7, 0.35]),
}
# How a spreadsheet writes those columns in CSV.
SPELLED = {
    "money": ["", "$3.17", "($1,200.00)", "$1,000.50", "$0.70", "$0.35"],
    "percent": ["", "12%", "-5.5%", "100%", "70%", "35%"],
}
TIMES = [None, datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59), *(datetime(y, 2, 3) for y in (1600, 1969, 2024))]
EDGES = [0.35, 0.57, 0.7]
# By name: an expression, its result for a number, and its result for a missing value.
RULES = {
    "missing": ("{} is null", lambda x: False, True),
    "above": ("{} >= 0.7", lambda x: x >= Decimal("0.7"), None),
    "signed": ("{} > -1", lambda x: x > -1, None),
    "listed": ("{} in (0.35, 7)", lambda x: x in (Decimal("0.35"), 7), None),
    "between": ("{} between 0.35 and 1", lambda x: Decimal("0.35") <= x <= 1, None),
    "ratio": ("{0} / {0} > 0", lambda x: True if x and x.is_finite() else None, None),
    "filled": ("coalesce({}, 1) = 1", lambda x: x == 1, True),
}


def write_table(folder, kind):
    """Gives the rows as a caller would have them who has read the file."""
    values = {"row": list(range(6)), "time": TIMES} | {name: column for name, (_, column) in NUMBERS.items()}
    folder.mkdir()
    if kind in ("parquet", "large parquet", "arrow"):
        table = pa.table(values | {name: pa.array(column, type_) for name, (type_, column) in NUMBERS.items()})
        if kind == "arrow":
            pyarrow.feather.write_feather(table, folder / "a.arrow")
        else:
            # Polars decodes a part of a large row group. The rows that fill it up are filtered out.
            filler = table.take(np.zeros((kind == "large parquet") << 15, int))
            write(
                folder / "a.parquet", pa.concat_tables([table, filler.set_column(0, "row", pa.repeat(-1, len(filler)))])
            )
        return table
    values["time"] = [time and time.isoformat() for time in TIMES]
    values |= SPELLED if kind == "csv" else {}
    rows = [dict(zip(values, row, strict=True)) for row in zip(*values.values(), strict=True)]
    if kind == "csv":
        with (folder / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([values, *(row.values() for row in rows)])
        return list(csv.DictReader((folder / "a.csv").read_text().splitlines()))
    lines = [json.dumps(row, default=float) for row in rows]
    (folder / f"a.{kind}").write_text("\n".join(lines) if kind == "jsonl" else f"[{','.join(lines)}]")
    return list(map(json.loads, lines))


def built(folder, kind, features, **keys):
    spec = spec_for(folder, features, **keys)
    if kind == "csv":
        # Over 18 digits are taken for an id, and stay text unless a type is given.
        spec["source"]["types"] = {"int64": "float", "uint64": "float"}
    return etl.Dataset(build_inline(spec).uri)


def exact(name):
    return [None if value is None or value != value else Decimal(str(value)) for value in NUMBERS[name][1]]


@pytest.mark.parametrize("kind", ["parquet", "large parquet", "arrow", "csv", "jsonl", "json"])
def test_a_value_means_the_same_everywhere(tmp_path, kind):
    given, names = write_table(tmp_path / "raw", kind), list(NUMBERS)
    derive = {f"{name}_{rule}": text.format(f'"{name}"') for name in names for rule, (text, *_) in RULES.items()}
    features = ROW | {name: {"type": "copy", "column": name} for name in derive}
    features |= {
        "numbers": {"type": "number", "columns": names, "scale": "none", "missing": -5, "clip": [-1e19, 1e20]},
        "bins": {"type": "bins", "columns": names, "edges": EDGES},
        "ids": {"type": "category", "columns": [name for name in names if name not in (*SPELLED, "decimal")]},
        "year": {"type": "date", "column": "time", "parts": ["year"], "encoding": "number", "scale": "none"},
    }
    data = built(tmp_path, kind, features, derive=derive, filter="row >= 0")
    found = stored(data, by="row").to_pydict()
    assert found["row"] == list(range(6))
    assert found["year"][1:] == [[time.year] for time in TIMES[1:]]
    for j, name in enumerate(names):
        values = exact(name)
        for rule, (_, of_number, of_missing) in RULES.items():
            assert found[f"{name}_{rule}"] == [of_missing if x is None else of_number(x) for x in values], (name, rule)
        numbers = [-5 if x is None else min(max(float(x), -1e19), 1e20) for x in values]
        tolerance = 1e-3 if name == "float16" else 1e-7
        assert [row[j] for row in found["numbers"]] == pytest.approx(numbers, tolerance), name
        bins = [2 + sum(x >= Decimal(str(e)) for e in EDGES) if x is not None and x.is_finite() else 1 for x in values]
        assert [row[j] for row in found["bins"]] == bins, name
    for j, name in enumerate(features["ids"]["columns"]):
        ids, values = [row[j] for row in found["ids"]], exact(name)
        assert [(id_ == 1, ids.index(id_)) for id_ in ids] == [(x is None, values.index(x)) for x in values], name
    for name, values in data.transform(given).items():
        is_flag = not isinstance(values, list) and values.dtype == bool
        expected = [bool(value) for value in found[name]] if is_flag else found[name]
        assert (values if isinstance(values, list) else values.tolist()) == expected, name


@pytest.mark.parametrize("kind", ["parquet", "arrow", "csv", "jsonl", "json"])
def test_rows_are_chosen_by_the_same_values_everywhere(tmp_path, kind):
    write_table(tmp_path / "raw", kind)
    keys = {
        "map": {"float32": {-999.9: None}, "decimal": {0.57: None}, "uint64": {2**64 - 1: 3}},
        "filter": "float32 is null or (decimal is null and uint64 = 3) or money = 0.35",
        "downsample": {"where": "float64 > 1", "keep": 1e-9},
        "split": {"column": "int8", "values": {"train": [-128, 127, 0], "test": 7}},
    }
    data = built(tmp_path, kind, ROW, **keys)
    assert [stored(data, split, "row")["row"].to_pylist() for split in ("train", "test")] == [[1, 3], [5]]
    assert data.filtered["downsampled"] == 1
