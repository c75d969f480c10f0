"""A random split follows a row's identity, and no row that was trained on is held out."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest

import etl
from etl.pipeline.prepare.identity import content_hashes
from etl.storage.splits import Identity
from tests.inline import build_inline
from tests.pipeline.histories import splits_of
from tests.tables import ROW, spec_for, stored, write

SHARES = {"fractions": {"train": 0.8, "test": 0.2}}
FITTED = ROW | {"x": {"type": "number", "column": "x"}, "c": {"type": "category", "column": "c"}}


def built(folder, features=ROW, **keys):
    return etl.Dataset(build_inline(spec_for(folder, features, **keys), allow_shrink=True).uri)


def test_an_id_decides_whatever_else_is_corrected(tmp_path):
    rows = np.arange(500)
    write(tmp_path / "raw" / "a", {"order_id": rows * 7, "row": rows, "city": rows % 3})
    first = built(tmp_path, split=SHARES)
    (tmp_path / "raw" / "a").unlink()
    write(tmp_path / "raw" / "b", {"city": rows[:0:-1] % 5, "order_id": rows[:0:-1] * 7, "row": rows[:0:-1]})
    assert first.manifest.identity.columns == ("order_id",)
    assert splits_of(built(tmp_path, split=SHARES)).items() < splits_of(first).items()


def test_a_question_keeps_its_split_when_its_answer_is_corrected(tmp_path):
    rows, found = range(200), []
    for answer in ("wrong", "right"):
        questions = [f"How many apples are left if Ann has {n} and eats one?" for n in rows]
        write(tmp_path / "raw" / "a", {"topic": ["sums"] * 200, "q": questions, "a": [answer] * 200, "row": rows})
        found.append(splits_of(built(tmp_path, split=SHARES)))
    assert (found[0], set(found[0].values())) == (found[1], {"train", "test"})


def test_one_table_has_one_split_as_parquet_and_as_csv_with_any_features(tmp_path):
    rows = np.arange(400)
    table = pa.table({"day": np.datetime64("2024-01-01") + rows % 40, "shop": rows // 40, "row": rows + 0.5})
    write(tmp_path / "raw" / "a", table)
    pyarrow.csv.write_csv(table.append_column("label", [rows % 2]), tmp_path / "b.csv")
    features = ROW | {"day": {"type": "date", "column": "day"}, "y": {"type": "label", "column": "label"}}
    found = splits_of(built(tmp_path, split=SHARES))
    assert 50 < Counter(found.values())["test"] < 110
    for number, own in enumerate((ROW, features)):
        assert splits_of(built(tmp_path, own, source="b.csv", output=f"csv-{number}", split=SHARES)) == found


@pytest.mark.parametrize("stray_first", [False, True])
def test_a_stray_word_in_a_column_moves_no_row(tmp_path, stray_first):
    def add(name, rows):
        (tmp_path / "raw" / f"{name}.csv").write_text("\n".join(["paid,member,age,price,day,row", *rows]))

    def add_plain(name, rows):
        cells = ("True,yes,NA,1.50,1/13/2024", "False,no,30,2.0,1/14/2024", "True,no,41,1e-05,1/15/2024")
        add(name, [f"{cells[row % 3]},{row}.5" for row in rows])

    (tmp_path / "raw").mkdir()
    stray = ["maybe,maybe,old,free,unknown,-1.5"]
    add_plain("a", range(60))
    if stray_first:
        add("b", stray)
    built(tmp_path, split=SHARES)
    add_plain("c", range(60, 120))
    before = built(tmp_path, split=SHARES)
    add("b", stray)
    after = built(tmp_path, split=SHARES, filter="row > -9")
    assert len(after.manifest.identity.columns) == 6
    assert splits_of(before).items() <= splits_of(after).items()


@pytest.mark.parametrize("split", [SHARES, SHARES | {"stratify": "y"}, {"time": "at", "last": {"test": 1}}])
def test_a_csv_file_may_lack_the_columns_that_decide_the_split(tmp_path, split):
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "a.csv").write_text("id,at,y,row\n" + "".join(f"{n},{n},{n % 2},{n}.5\n" for n in range(50)))
    (tmp_path / "raw" / "b.csv").write_text("row,other\n50.5,1.5\n")
    data = built(tmp_path, split=split)
    assert (len(splits_of(data)), data.rejected) == ((50, {"missing time": 1}) if "time" in split else (51, {}))


def test_the_shares_hold_among_few_distinct_rows(tmp_path):
    for name in "abc":
        write(tmp_path / "raw" / name, {"row": [0, 1, 1, 1] * 500})
    counts = Counter(stored(built(tmp_path, split=SHARES), "test")["row"].to_pylist())
    assert counts == {0: pytest.approx(300, abs=9), 1: pytest.approx(900, abs=9)}


def test_copies_of_a_row_share_its_split(tmp_path):
    write(tmp_path / "raw" / "a", {"row": np.arange(1200) % 1000 / 2})
    data = built(tmp_path, split=SHARES)
    assert set(stored(data, "test")["row"].to_pylist()).isdisjoint(stored(data)["row"].to_pylist())


def test_a_rare_class_keeps_its_shares_over_the_nights(tmp_path):
    split, before = {"fractions": {"train": 0.9, "test": 0.1}, "stratify": "y"}, {}
    for night in range(10):
        write(tmp_path / "raw" / f"{night}", {"row": range(20 * night, 20 * night + 20), "y": [1] * 3 + [0] * 17})
        found = splits_of(built(tmp_path, split=split))
        assert before.items() < (before := found).items()
    assert Counter(own for row, own in found.items() if row % 20 < 3) == {"train": 27, "test": 3}


def test_rows_that_a_filter_dropped_return_to_their_stratified_splits(tmp_path):
    split, rows = SHARES | {"stratify": "y"}, np.arange(400)
    write(tmp_path / "raw" / "a", {"row": rows[:200], "y": rows[:200] % 2})
    before = splits_of(built(tmp_path, split=split))
    write(tmp_path / "raw" / "b", {"row": rows[200:], "y": rows[200:] % 2})
    trained = ", ".join(str(row) for row, own in before.items() if own == "train")
    built(tmp_path, split=split, filter=f"row not in ({trained})")
    assert before.items() < splits_of(built(tmp_path, split=split)).items()


def test_six_speakers_leave_no_split_empty(tmp_path):
    write(tmp_path / "raw" / "a", {"row": np.arange(600) % 6})
    split = {"fractions": {"train": 0.8, "validation": 0.1, "test": 0.1}, "by": "row"}
    for seed in range(4):
        data = built(tmp_path, split=split, seed=seed, output=f"out-{seed}")
        speakers = [set(stored(data, name)["row"].to_pylist()) for name in data.splits]
        assert (sum(map(len, speakers)), all(speakers)) == (6, True)


def test_groups_are_stratified_as_far_as_they_allow(tmp_path):
    rows = np.arange(3000)
    write(tmp_path / "raw" / "a", {"row": rows, "site": rows % 2, "patient": rows // 30, "ill": rows < 300})
    found = splits_of(built(tmp_path, split=SHARES | {"by": ["site", "patient"], "stratify": "ill"}))
    assert len({(row % 2, row // 30, own) for row, own in found.items()}) == 200
    assert Counter(row < 300 for row, own in found.items() if own == "test") == {True: 60, False: 540}


@pytest.mark.parametrize("keys", [{}, {"stratify": "c"}])
def test_folds_hold_out_each_row_once_and_are_fitted_without_it(tmp_path, keys):
    rows, held, tests = np.arange(300), [], []
    write(tmp_path / "raw" / "a", {"row": rows, "x": rows**2, "c": rows % 5})
    for fold in range(3):
        data = built(tmp_path, FITTED, split=SHARES | {"folds": 3, "fold": fold} | keys)
        held += stored(data, "validation")["row"].to_pylist()
        tests.append(stored(data, "test", "row")["row"].to_pylist())
        assert data.features["x"].statistics["mean"] == [pytest.approx((stored(data)["row"].to_numpy() ** 2).mean())]
    assert (sorted(held + tests[0]), tests[1:]) == (rows.tolist(), tests[:2])


def by_value(held):
    split = {"column": "held", "values": {"train": 0, "validation": 1}}
    return {"derive": {"held": f"case when k = {held} then 1 else 0 end"}, "split": split}


def part(k, rows):
    return {"row": rows, "k": [k] * len(rows), "x": [float(row) for row in rows], "c": [f"c{row}" for row in rows]}


def another_rule(folder):
    return by_value(0)


def another_value(folder):
    write(folder / "train" / "a", part(2, [0, 1]))


def a_file_moves(folder):
    (folder / "train" / "a").rename(folder / "test" / "a")


def a_row_moves(folder):
    write(folder / "train" / "a", part(0, [1]))
    write(folder / "test" / "other", part(0, [0]))


def a_row_leaves_and_returns(folder):
    write(folder / "train" / "a", part(0, [1]))
    built(folder, FITTED, source={name: str(folder / name) for name in ("train", "test")}, **by_value(2))
    write(folder / "test" / "other", part(0, [0]))


@pytest.mark.parametrize("change", [another_rule, another_value, a_file_moves, a_row_moves, a_row_leaves_and_returns])
def test_a_training_row_that_is_held_out_has_all_fitted_afresh(tmp_path, change):
    write(tmp_path / "train" / "a", part(0, [0, 1]))
    write(tmp_path / "train" / "b", part(1, [2, 3, 4, 5]))
    write(tmp_path / "test" / "c", part(2, [6]))
    keys = {"source": {name: str(tmp_path / name) for name in ("train", "test")}} | by_value(2)
    built(tmp_path, FITTED, **keys)
    keys |= change(tmp_path) or {}
    with pytest.raises(etl.InputError, match="`update: freeze` would keep it"):
        built(tmp_path, FITTED, update="freeze", **keys)
    data, fresh = built(tmp_path, FITTED, **keys), built(tmp_path, FITTED, output="fresh", **keys)
    assert set(data.manifest.changes.refitted) == {"x", "c"}
    assert (data.vocabulary("c"), data.features["x"]) == (fresh.vocabulary("c"), fresh.features["x"])
    assert "c0" not in data.vocabulary("c")


def test_the_hashes_that_stored_splits_follow_never_change():
    columns = {
        "number": pa.array([7, None]),
        "text": pa.array(["é", "1.50"]),
        "at": pa.array(np.array(["2024-03-01T10:00", "NaT"], "datetime64[s]")),
        "nested": pa.array([[{"role": "user", "weight": 0.5}], []]),
    }
    identity = Identity(kind="content", columns=tuple(columns), times=("at",))
    assert content_hashes(identity, columns, 2).tolist() == [9135081315911804965, 7160880412126093813]
