"""A row of a CSV file gives what the shards hold, whichever tool has read it."""

import csv
import io

import pandas as pd
import polars as pl
import pytest

import etl
from tests.inline import build_inline
from tests.tables import ROW, spec_for

FEATURES = ROW | {
    "n": {"type": "number", "column": "price", "scale": "none"},
    "c": {"type": "category", "column": "site"},
}
READERS = {
    "texts": lambda text: list(csv.DictReader(io.StringIO(text))),
    "numbers": lambda text: pd.read_csv(io.StringIO(text)).to_dict("records"),
    "pandas": lambda text: pd.read_csv(io.StringIO(text)),
    "polars": lambda text: pl.read_csv(io.StringIO(text)),
}


def built(folder, text, name="a.csv", **options):
    (folder / "raw").mkdir(exist_ok=True)
    (folder / "raw" / name).write_text(text)
    spec = spec_for(folder, FEATURES)
    spec["source"] |= options
    return etl.Dataset(build_inline(spec).uri)


@pytest.mark.parametrize(
    ("text", "options", "ids"),
    [
        ("row,Price,SITE\n0,1,a\n1,3,b\n2,2,a\n", {}, [3, 4, 3]),
        ("row, price, site\n0,1, a\n1,3, b\n2,2, ?\n", {}, [3, 4, 1]),
        ('row,price,site\n0,1," a"\n1,3,a\n2,2," a"\n', {}, [3, 4, 3]),
        ("row,price,site\n0,1,7\n1,3,8\n2,-999,-999\n", {"missing": ["-999"]}, [3, 4, 1]),
    ],
)
def test_transform_equals_the_shards(tmp_path, text, options, ids):
    data = built(tmp_path, text, **options)
    for name, reader in READERS.items():
        rows = reader(text)
        batch = data.transform(rows)
        assert (batch["n"].tolist(), batch["c"].tolist()) == ([1, 3, 2], ids), name
        for row, number, own in zip(rows if isinstance(rows, list) else (), [1, 3, 2], ids, strict=False):
            batch = data.transform({key: value for key, value in row.items() if key != "row"})
            assert (batch["n"].tolist(), batch["c"].tolist()) == ([number], [own]), name
    [batch] = data.batches(batch_size=3)
    order = batch["row"].argsort()
    assert (batch["n"][order].tolist(), batch["c"][order].tolist()) == ([1, 3, 2], ids)


def test_what_could_be_read_in_two_ways_is_refused_in_later_versions_too(tmp_path):
    built(tmp_path, "row;price;site\n0;1.234;a\n1;2.345,5;b\n")
    data = built(tmp_path, "row,price,site\n2,1.5,a\n", "b.csv")
    for rows in ({"price": "1.234"}, pl.DataFrame({"price": ["1.234"]})):
        with pytest.raises(etl.InputError, match=r"decimal comma, so `1\.234` could be either"):
            data.transform(rows)
    assert data.transform({"price": "1.25"})["n"].tolist() == [1.25]
    with pytest.raises(etl.InputError, match="could be the column `price`"):
        data.transform({"Price": 1, "PRICE": 2})
