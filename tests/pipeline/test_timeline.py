"""Cut-offs and `retain` follow the newest row, and a build reads only the segments that they cross."""

import numpy as np
import pyarrow as pa
import pytest

import etl
from etl.report.terminal.changes import plan_text
from etl.report.terminal.text import build_text
from tests.inline import build_inline
from tests.tables import ROW, spec_for, stored, write

FEATURES = ROW | {"day": {"type": "category", "column": "day"}}
LAST = {"time": "at", "last": {"validation": "1d", "test": "1d"}}


def add_days(folder, days):
    """A row for each hour, numbered from the first day's."""
    for day in days:
        hours = np.arange(24) + 24 * day
        at = np.datetime64("2024-01-01", "s") + hours * 3600
        write(folder / "raw" / f"{day:02}", {"row": hours, "at": at, "day": [f"d{day}"] * 24})


def spans(data):
    found = {split: stored(data, split, "row")["row"].to_pylist() for split in data.splits}
    assert all(rows == [*range(rows[0], rows[-1] + 1)] for rows in found.values())
    return [(rows[0], rows[-1]) for rows in found.values()]


def test_the_last_days_move_towards_train_and_keep_their_ids(tmp_path):
    spec = spec_for(tmp_path, FEATURES, split=LAST | {"gap": "2h"})
    add_days(tmp_path, range(10))
    first = etl.Dataset(build_inline(spec).uri)
    assert spans(first) == [(0, 189), (192, 213), (216, 239)]
    for day in (10, 11):
        add_days(tmp_path, [day])
        result = build_inline(spec)
    data = etl.Dataset(result.uri)
    assert spans(data) == [(0, 237), (240, 261), (264, 287)]
    assert (result.records_read, result.changes.rows_in, result.changes.rows_out) == (4 * 24, 24 + 2, 2)
    assert data.vocabulary("day") == [*first.vocabulary("day"), "d8", "d9"]
    assert "`validation` after 2024-01-10 23:00:00, `test` after 2024-01-11 23:00:00" in build_text(result)


@pytest.mark.parametrize("keys", [{"split": LAST}, {"split": LAST, "retain": "5d"}, {"retain": "5d"}])
def test_a_time_far_ahead_stops_the_build_and_costs_no_id(tmp_path, keys):
    spec = spec_for(tmp_path, FEATURES, **keys)
    spec["source"]["time"] = "at"
    add_days(tmp_path, range(4))
    first = etl.Dataset(build_inline(spec).uri)
    write(tmp_path / "raw" / "stray", {"row": [-1], "at": np.array(["9999-12-31"], "datetime64[s]"), "day": ["d4"]})
    with pytest.raises(etl.InputError, match=r"newest row is in .*stray, and has `at` 9999-12-31"):
        build_inline(spec)
    (tmp_path / "raw" / "stray").unlink()
    add_days(tmp_path, range(4, 9))
    result = build_inline(spec)
    assert (result.version, result.changes.refitted) == (2, {})
    assert set(first.vocabulary("day")) < set(etl.Dataset(result.uri).vocabulary("day"))


def test_a_cutoff_that_is_given_anew_keeps_ids_unless_it_goes_back(tmp_path):
    add_days(tmp_path, [9, 10, 11, 12])

    def vocabulary(cutoff):
        spec = spec_for(tmp_path, FEATURES, split={"time": "at", "cutoffs": {"test": cutoff}})
        return etl.Dataset(build_inline(spec).uri).vocabulary("day")[3:]

    found = [vocabulary(f"2024-01-{day}") for day in (11, 13, 12)]
    assert found == [["d9"], ["d9", "d10", "d11"], ["d10", "d9"]]


def test_losing_the_newest_day_takes_the_cutoffs_back_and_fits_afresh(tmp_path):
    spec = spec_for(tmp_path, FEATURES, split=LAST)
    add_days(tmp_path, range(6))
    build_inline(spec)
    (tmp_path / "raw" / "05").unlink()
    result = build_inline(spec)
    assert spans(etl.Dataset(result.uri)) == [(0, 71), (72, 95), (96, 119)]
    assert etl.Dataset(result.uri).vocabulary("day")[3:] == ["d0", "d1", "d2"]
    for text in (build_text(result), plan_text(etl.plan(spec))):
        assert "afresh, since a cut-off has moved across rows that were trained on" in text


def test_a_day_leaves_without_the_others_being_read(tmp_path):
    spec = spec_for(tmp_path, FEATURES, retain="4d")
    spec["source"]["time"] = "at"
    add_days(tmp_path, range(7))
    assert spans(etl.Dataset(build_inline(spec).uri)) == [(71, 167)]
    add_days(tmp_path, [7])
    assert "skip 3 of 8 files: older than 4d" in plan_text(etl.plan(spec))
    result = build_inline(spec)
    assert (spans(etl.Dataset(result.uri)), result.records_read) == ([(95, 191)], 2 * 24)
    assert "Since version 1: 24 rows in, 24 out.\n  day: 1 id added, 0 retired" in build_text(result)
    assert "Since version 1: 24 rows in, 24 out." in plan_text(etl.plan(spec))
    (tmp_path / "raw" / "00").unlink()
    assert not build_inline(spec).built
    # The window follows the newest row back, too.
    (tmp_path / "raw" / "07").unlink()
    assert spans(etl.Dataset(build_inline(spec).uri)) == [(71, 167)]


def test_a_row_without_a_time_is_rejected_and_a_spec_without_one_is_refused(tmp_path):
    write(tmp_path / "raw" / "a", {"row": range(3), "at": pa.array([1, None, 9])})
    spec = spec_for(tmp_path, ROW, retain=5, max_rejected="50%")
    with pytest.raises(etl.InputError, match="`retain`"):
        build_inline(spec)
    spec["source"]["time"] = "at"
    data = etl.Dataset(build_inline(spec).uri)
    assert (stored(data)["row"].to_pylist(), data.rejected, data.filtered) == (
        [2],
        {"missing time": 1},
        {"older than 5": 1},
    )
