import numpy as np
import pyarrow as pa
import pytest

import etl
from tests.tables import build, snapshot, spec_for, write

FEATURES = {
    "n": {"type": "number", "columns": ["price"]},
    "c": {"type": "category", "columns": ["city"], "min_count": 5},
    "y": {"type": "label", "column": "y"},
}
CHECKS = {
    "rows": [100, 250],
    "records": [50, None],
    "rejected": "2%",
    "missing": {"*": "5%", "price": 0.1},
    "unknown": "5%",
    "label_rate": {"y": {1: ["10%", "30%"]}},
    "drift": {"price": 1, "c*": 0.2},
}


def night(rows=100, **changes):
    columns = {
        "price": [9.0, 11.0] * (rows // 2),
        "city": ["Oslo", "Rome"] * (rows // 2),
        "y": np.arange(rows) % 5 // 4,
    }
    return {name: [*changes.get(name, ()), *values[len(changes.get(name, ())) :]] for name, values in columns.items()}


@pytest.mark.parametrize(
    ("tonight", "message"),
    [
        (night(160), "rows: the version would have 260, and the most is 250."),
        (night(40), "records: the build read 40, and the least is 50."),
        (night(y=[None] * 3), "rejected: 3% (3 missing label), and the most is 2%."),
        (night(price=[None] * 6 + [np.nan] * 6), "missing: 12% of `price` is missing, and the most is 10%."),
        (night(city=list("abcdef")), "unknown: 6% of `city` has no id, and the most is 5%."),
        (night(y=[1] * 25), "label_rate: `y` is 1 in 40% of the rows, and the most is 30%."),
        (
            night(price=[13.0] * 100),
            "drift: the mean of `price` in `n` went from 10 to 13, 3 deviations. The most is 1.",
        ),
        (
            night(city=["Lima"] * 30),
            "drift: the values of `city` moved by 0.3, and the most is 0.2. The share of `Lima` went from 0% to 30%.",
        ),
    ],
)
def test_a_failed_check_says_what_moved_and_publishes_nothing(tmp_path, tonight, message):
    build(tmp_path, FEATURES, night(), checks=CHECKS)
    write(tmp_path / "raw" / "tonight", pa.table(tonight))
    before = snapshot(tmp_path)
    with pytest.raises(etl.CheckError) as caught:
        build(tmp_path, FEATURES, checks=CHECKS)
    assert str(caught.value) == f"The data fails 1 check of the spec:\n  {message}"
    assert snapshot(tmp_path) == before
    write(tmp_path / "raw" / "tonight", night())
    assert build(tmp_path, FEATURES, checks=CHECKS).version == 2


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ({"unknown": {"price": 0.1}}, "no column that it can check matches `price`"),
        ({"label_rate": {"z": {1: [0, 1]}}}, "there is no label `z`"),
        ({"label_rate": {"y": {"yes": [0, 1]}}}, "`yes` is not that"),
        ({"rejected": 5}, "`5` is not a share"),
    ],
)
def test_a_check_that_could_never_fail_is_an_error_in_the_spec(tmp_path, checks, message):
    write(tmp_path / "raw" / "a", night())
    with pytest.raises(etl.SpecError, match=message):
        etl.build(spec_for(tmp_path, FEATURES, checks=checks))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_label_rate_finds_a_label_that_its_type_cannot_hold_exactly(tmp_path, dtype):
    features, rows = {"y": FEATURES["y"]}, {"y": np.array([0.7, 0.1, 0.1, 0.1], dtype)}
    with pytest.raises(etl.CheckError, match=r"`y` is 0\.7 in 25% of the rows, and the most is 10%"):
        build(tmp_path, features, rows, checks={"label_rate": {"y": {0.7: [0, "10%"]}}})
    assert build(tmp_path, features, checks={"label_rate": {"y": {0.7: ["20%", "30%"]}}}).rows("train") == 4
