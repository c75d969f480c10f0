"""The fractions of a split by time are of the rows that curation leaves."""

import numpy as np
import pytest

from tests.curation.dedup import built
from tests.tables import ROW, stored

SPLIT = {"time": "at", "fractions": {"train": 0.8, "test": 0.2}}
FEATURES = ROW | {"kind": {"type": "category", "column": "kind"}}


def held_out(data):
    return stored(data, "test", by="row")["row"].to_pylist()


def night(number):
    rows = np.arange(200 * number, 200 * number + 200)
    return {"row": rows, "at": rows, "key": np.random.default_rng(number).integers(400, size=200), "kind": rows % 7}


@pytest.mark.parametrize(("keep", "stream"), [("last", False), ("first", False), ("last", True)])
def test_each_night_of_a_change_log_holds_out_its_share(tmp_path, keep, stream):
    rules, survivors = {"dedup": {"column": "key", "keep": keep}, "split": SPLIT}, {}
    for number in range(4):
        new = dict(zip(*(night(number)[name][:: 1 if keep == "last" else -1] for name in ("key", "row")), strict=True))
        survivors = survivors | new if keep == "last" else new | survivors
        data, _ = built(tmp_path, {str(number): night(number)}, FEATURES, {"stream": stream}, **rules)
        rows, test = sorted(survivors.values()), held_out(data)
        assert test == rows[-len(test) :]
        assert abs(len(test) - 0.2 * len(rows)) <= 1
        assert not (data.manifest.changes and data.manifest.changes.refitted)


def test_a_cutoff_that_goes_back_for_lost_rows_fits_afresh(tmp_path):
    rules = {"dedup": {"column": "key"}, "split": SPLIT, "options": {"allow_shrink": True}}
    built(tmp_path, {"0": night(0), "1": night(1)}, FEATURES, **rules)
    data, _ = built(tmp_path, {"1": None}, FEATURES, **rules)
    assert held_out(data) == held_out(built(tmp_path, None, FEATURES, output="fresh", **rules)[0])
    assert "cut-off" in data.manifest.changes.refitted["kind"]


def test_rows_that_quality_drops_do_not_count(tmp_path):
    prose = "The river and the miller have come to know that winter well. " * 8
    rows = {"row": range(100), "at": range(100), "text": [prose] * 50 + ["Buy now"] * 50}
    data, _ = built(tmp_path, {"a": rows}, quality={"column": "text", "rules": ["gopher"]}, split=SPLIT)
    assert held_out(data) == list(range(40, 50))
