"""Lists that Python, NumPy or JSON printed into a cell give the items that were printed."""

import json
import random

import numpy as np
import pandas as pd
import pytest

import etl
from tests.inline import build_inline
from tests.revisions import as_revision_1
from tests.tables import ROW, rejected, spec_for, stored


def built(folder, cells, **feature):
    pd.DataFrame({"row": range(len(cells)), "v": cells}).to_csv(folder / "a.csv", index=False)
    features = ROW | {"v": {"type": "category", "column": "v"} | feature}
    return etl.Dataset(build_inline(spec_for(folder, features, "a.csv", max_rejected="100%")).uri)


def items(data):
    return [data.decode("v", np.array(ids, int)) for ids in stored(data, by="row")["v"].to_pylist()]


@pytest.mark.parametrize("separator", [",", " ", "|"])
def test_any_text_survives_any_printer(tmp_path, separator):
    draw = random.Random(0)
    word = lambda: "".join(draw.choices("ab ,|'\"\\[](){}.\né\U0001f600", k=draw.randint(1, 5)))  # noqa: E731
    lists = [["Drama", "Action, Adventure"], ["None", "...", "1.0"], list("abcdefghij" * 4)]
    lists += [[word() for _ in range(draw.randint(0, 4))] for _ in range(100)]
    printers = [
        str,
        json.dumps,
        lambda own: str(tuple(own)),
        lambda own: str(np.array(own)),
        lambda own: repr(np.array(own)),
        lambda own: str(list(np.array(own))),
    ]
    cells = [printer(own) for printer in printers for own in lists]
    data = built(tmp_path, cells, separator=separator)
    assert items(data) == lists * len(printers)
    assert data.transform({"v": cells[0]})["v"][0].tolist() == stored(data, by="row")["v"][0].as_py()


def test_sets_missing_items_and_plain_words(tmp_path):
    cases = {
        "{'a, b'}": ["a, b"],
        "set()": [],
        "['a', None, nan]": ["a", None, None],
        "[ 1.  2. nan]": ["1", "2", None],
        "[1, 2]": ["1", "2"],
        '{TV,"Cable, TV"}': ["TV", "Cable, TV"],
        "[Children's, Film Noir]": ["Children's", "Film Noir"],
        "(no genres listed)": ["(no genres listed)"],
        "(a),(b)": ["(a)", "(b)"],
        "x, None": ["x", "None"],
    }
    assert items(built(tmp_path, list(cases), separator=",")) == list(cases.values())


@pytest.mark.parametrize("separator", [",", " "])
def test_abbreviated_nested_and_cut_lists_are_rejected(tmp_path, separator):
    cells = [
        "[1]",
        str(np.arange(2000)),
        str(np.array(["a"] * 2000)),
        "[[1], [2]]",
        "{'a': 1}",
        "['a', 'b",
        "('a', ('b',))",
    ]
    found = rejected(built(tmp_path, cells, separator=separator))
    assert [row["reason"] for row in found] == ["malformed list"] * 6
    assert "abbreviated" in found[0]["detail"]


def test_vectors(tmp_path):
    vector = np.random.default_rng(0).normal(size=20).round(4)
    cells = [str(vector), repr(vector), repr(vector.astype("f4")), str(list(vector)), str(tuple(vector.tolist()))]
    data = built(tmp_path, [*cells, "[" + "1 " * 10 + "..." + " 1" * 9 + "]"], type="vector", size=20)
    np.testing.assert_allclose(stored(data)["v"].to_pylist(), [vector] * 5, rtol=1e-6)


@pytest.mark.parametrize(
    ("printer", "expected"),
    [
        (lambda n: str(np.array(["a", f"b, {n % 3}"])), {"type": "category", "separator": ","}),
        (lambda n: str(("a]", f"b{n % 3}")), {"type": "category", "separator": ","}),
        (lambda n: str(np.arange(30) / (n + 2)), {"type": "vector", "size": 30}),
    ],
)
def test_init_sees_lists(tmp_path, printer, expected):
    pd.DataFrame({"row": range(20), "v": list(map(printer, range(20)))}).to_csv(tmp_path / "a.csv", index=False)
    assert etl.init(tmp_path / "a.csv", tmp_path / "a.yaml").features["v"] == expected | {"column": "v"}


def test_revision_1_cuts_at_the_separator(tmp_path):
    data = built(tmp_path, ["None", "a"], separator=",")
    old = as_revision_1(data, tmp_path / "fitted")
    assert old.decode("v", old.transform({"v": "['a', None]"})["v"][0]) == ["a", "None"]
    assert data.decode("v", data.transform({"v": "['a', None]"})["v"][0]) == ["a", None]
